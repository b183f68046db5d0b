"""Quantized tensors, observers and converted models, against PyTorch and against their float originals."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch

import distnn
from distnn import nn
from distnn import quantization as tools
from distnn.nn import functional as F

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|reduce_range)")


def floats(T, *shape, seed=0):
    return T.tensor(np.random.default_rng(seed).standard_normal(shape, np.float32))


def coded(T, *shape):
    return T.quantize_per_tensor(floats(T, *shape), 0.02, 100, T.quint8)


def same(ours, theirs, **tolerance):
    np.testing.assert_allclose(ours.detach().numpy(), theirs.detach().numpy(), **{"rtol": 1e-6} | tolerance)
    assert tuple(ours.shape) == tuple(theirs.shape)


def relative_error(result, expected):
    return ((result - expected).norm() / expected.norm()).item()


def calibrated(T, model, x, qconfig=None):
    model.eval().qconfig = qconfig or T.ao.quantization.default_per_channel_qconfig
    prepared = T.ao.quantization.prepare(model)
    prepared(x)
    return T.ao.quantization.convert(prepared)


@pytest.mark.parametrize("dtype", ["quint8", "qint8"])
def test_codes_match_pytorch(dtype):
    def build(T):
        x = T.cat([floats(T, 3, 500), T.arange(300.0).view(3, 100) * 0.005], 1)  # half of these lie between codes
        by_row = T.tensor([0.01, 0.02, 0.5]), T.tensor([0, 3, 100]), 0, getattr(T, dtype)
        return T.quantize_per_tensor(x, 0.01, 10, getattr(T, dtype)), T.quantize_per_channel(floats(T, 3, 50), *by_row)

    (ours, by_row), (theirs, their_rows) = build(distnn), build(torch)
    for one, other in [(ours, theirs), (by_row, their_rows)]:
        same(one.int_repr(), other.int_repr())
        same(one.dequantize(), other.dequantize())
        assert (one.dtype, one.is_quantized, one.element_size()) == (getattr(distnn, dtype), True, 1)
    assert (ours.q_scale(), ours.q_zero_point(), ours.qscheme()) == (0.01, 10, distnn.per_tensor_affine)
    assert (by_row.q_per_channel_axis(), by_row.qscheme()) == (0, distnn.per_channel_affine)
    same(by_row.t()[3].relu(), their_rows.dequantize().t()[3].relu())


@pytest.mark.parametrize(
    "function",
    [
        lambda T, x: x.relu(),
        lambda T, x: T.nn.ReLU()(x),
        lambda T, x: T.nn.ReLU(inplace=True)(x),
        lambda T, x: T.nn.MaxPool2d(3, 2, 1)(x),
        lambda T, x: T.nn.functional.max_pool2d(x[0], 2, ceil_mode=True),
        lambda T, x: T.flatten(x, 1),
        lambda T, x: T.nn.Flatten()(T.nn.Dropout().eval()(x)),
        lambda T, x: x.view(x.size(0), -1)[:, 3:].unsqueeze(0),
        lambda T, x: x.permute(0, 2, 3, 1).reshape(-1, 5).clone().detach(),
    ],
)
def test_ops_that_stay_quantized(function):
    ours, theirs = (function(T, coded(T, 2, 5, 7, 7)) for T in (distnn, torch))
    assert (ours.q_scale(), ours.q_zero_point()) == (0.02, 100)
    same(ours.int_repr(), theirs.int_repr())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x + 1,
        lambda x: x.mean((2, 3)),
        lambda x: distnn.cat([x, x.dequantize()], 1),
        lambda x: F.avg_pool2d(x, 2),
        lambda x: F.pad(x, (1, 1)),
        lambda x: F.relu6(x, inplace=True),
        lambda x: F.max_pool2d(x, 2, return_indices=True)[0],
        lambda x: nn.BatchNorm2d(5).eval()(x),
        lambda x: x.flatten(1).log_softmax(1),
        lambda x: x.to(x.dtype) * distnn.full_like(x, 0.5),
    ],
)
def test_other_ops_see_the_dequantized_values(function):
    result = function(coded(distnn, 2, 5, 4, 4))
    assert result.dtype is distnn.float32
    same(result, function(coded(distnn, 2, 5, 4, 4).dequantize()))


def test_writes_reach_every_view():
    def written(x):
        early, row = x.view(-1), x[1]
        before = x + 0
        row.relu_()
        between = x + 0
        row.data.mul_(3)
        return distnn.stack([before, between, early.dequantize().view(2, 6), x.dequantize(), copy.deepcopy(x)])

    x = coded(distnn, 2, 6)
    same(written(x), written(coded(distnn, 2, 6).dequantize()))
    assert (x.is_quantized, x.dtype) == (False, distnn.float32)


def test_quantized_tensors_copy_and_print():
    x = coded(distnn, 3)
    for twin in (copy.copy(x), copy.deepcopy(x), pickle.loads(pickle.dumps(x))):
        assert repr(twin) == repr(x)
    assert "dtype=distnn.quint8" in repr(x) and "scale=0.02, zero_point=100" in repr(x)


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda x: distnn.quantize_per_tensor(x, 0.0, 0, distnn.quint8), RuntimeError, "positive"),
        (lambda x: distnn.quantize_per_tensor(x, 1.0, 128, distnn.qint8), RuntimeError, "128 is outside"),
        (lambda x: distnn.quantize_per_tensor(x, 1.0, 0, distnn.uint8), RuntimeError, "quint8"),
        (lambda x: distnn.quantize_per_tensor(x.long(), 1.0, 0, distnn.quint8), RuntimeError, "int64"),
        (lambda x: x.int_repr(), NotImplementedError, "needs a quantized tensor"),
        (lambda x: coded(distnn, 4).numpy(), TypeError, "dequantize"),
        (lambda x: coded(distnn, 4).view(distnn.float32), RuntimeError, "int_repr"),
        (lambda x: coded(distnn, 4).unsqueeze_(0), RuntimeError, "in place"),
        (lambda x: tools.HistogramObserver()(x / 0), RuntimeError, "inf"),
        (lambda x: tools.QConfig(tools.MinMaxObserver(), None), ValueError, "with_args"),
        (lambda x: tools.get_default_qconfig("gpu"), AssertionError, "gpu"),
        (lambda x: tools.quantize_dynamic(nn.Linear(3, 2))(x), RuntimeError, r"\(\*, 3\)"),
        (lambda x: tools.quantize_dynamic(nn.Linear(4, 2))(x / 0), RuntimeError, "infinity"),
        (lambda x: tools.quantize_dynamic(nn.Linear(4, 2))(x.long()), RuntimeError, "int64"),
        (lambda x: calibrated(distnn, nn.Conv1d(2, 2, 1), x)(x[:1]), RuntimeError, "2 channels"),
        (lambda x: tools.fuse_modules(nn.Sequential(nn.ReLU(), nn.ReLU()), ["0", "1"]), AssertionError, "cannot fuse"),
        (
            lambda x: calibrated(distnn, nn.Linear(4, 2), x, tools.QConfig(*[tools.MinMaxObserver] * 2)),
            NotImplementedError,
            "per_tensor_symmetric",
        ),
    ],
)
def test_errors(action, error, message):
    with pytest.raises(error, match=message):
        action(floats(distnn, 2, 4))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("MinMaxObserver", lambda T: {}),
        ("MinMaxObserver", lambda T: {"reduce_range": True}),
        ("MinMaxObserver", lambda T: {"qscheme": T.per_tensor_symmetric}),
        ("MinMaxObserver", lambda T: {"dtype": T.qint8, "quant_min": -100, "quant_max": 100}),
        ("MovingAverageMinMaxObserver", lambda T: {"averaging_constant": 0.3}),
        ("PerChannelMinMaxObserver", lambda T: {"ch_axis": 1}),
        ("PerChannelMinMaxObserver", lambda T: {"dtype": T.qint8, "qscheme": T.per_channel_symmetric}),
        ("MovingAveragePerChannelMinMaxObserver", lambda T: {"ch_axis": 1}),
    ],
)
def test_observers_match_pytorch(name, options):
    def observe(T):
        make = getattr(T.ao.quantization, name).with_args(**options(T))
        observer, twin = make(), make()
        for seed in range(3):
            observer(floats(T, 4, 5, 6, seed=seed) + seed)
        twin.load_state_dict(observer.state_dict())
        return twin.calculate_qparams()

    for ours, theirs in zip(observe(distnn), observe(torch)):
        same(ours, theirs)


@pytest.mark.parametrize("shape", [lambda x: x**3, lambda x: x.relu(), lambda x: x * 0, lambda x: x - 9])
def test_the_histogram_is_as_accurate_as_pytorchs(shape):
    def error(T):
        observer, batches = (
            T.ao.quantization.HistogramObserver(),
            [shape(floats(T, 9000, seed=i) * i) for i in range(4)],
        )
        for batch in batches:
            observer(batch)
        scale, zero_point = observer.calculate_qparams()
        x = T.cat(batches)
        return (T.quantize_per_tensor(x, scale.item(), zero_point.item(), T.quint8).dequantize() - x).norm().item()

    assert error(distnn) <= 1.03 * error(torch)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda nn: nn.Linear(37, 21), (3, 5, 37)),
        (lambda nn: nn.Conv1d(4, 6, 3, 2, 1, groups=2, bias=False), (2, 4, 77)),
        (lambda nn: nn.Conv2d(3, 20, (3, 2), padding=2, dilation=2), (2, 3, 9, 8)),
        (lambda nn: nn.Conv2d(8, 8, 3, padding=1, groups=8), (2, 8, 6, 6)),
        (lambda nn: nn.Conv3d(2, 5, 2, padding=1), (1, 2, 4, 5, 6)),
    ],
)
@pytest.mark.parametrize("with_relu", [False, True])
def test_layers_are_within_one_code_of_pytorch(make, shape, with_relu):
    def run(T):
        T.manual_seed(0)
        model, x = T.nn.Sequential(T.ao.quantization.QuantStub(), make(T.nn), T.nn.ReLU()).eval(), floats(T, *shape)
        model = calibrated(T, T.ao.quantization.fuse_modules(model, ["1", "2"]) if with_relu else model, x)
        return model[1].weight().int_repr(), model(x)

    (weight, ours), (their_weight, theirs) = run(distnn), run(torch)
    same(weight, their_weight)
    assert ours.q_scale() == pytest.approx(theirs.q_scale(), 1e-5)
    differences = ours.int_repr().numpy().astype(int) - theirs.int_repr().numpy()
    assert abs(differences).max() <= 1 and differences.astype(bool).mean() < 0.01


@pytest.mark.parametrize("mode", ["zeros", "reflect", "circular"])
def test_unbatched_convolution_with_same_padding(mode):
    layer, x = nn.Conv2d(3, 4, (2, 3), padding="same", padding_mode=mode), floats(distnn, 3, 6, 7)
    assert relative_error(calibrated(distnn, layer, x)(x), layer(x)) < 0.04


def test_dynamic_quantization_matches_pytorch():
    def run(T):
        T.manual_seed(0)
        model = T.nn.Sequential(T.nn.Linear(77, 37), T.nn.Tanh(), T.nn.Linear(37, 5))
        model = T.ao.quantization.quantize_dynamic(model, {"0"}, dtype=T.qint8)
        assert type(model[2]) is T.nn.Linear and "DynamicQuantizedLinear" in repr(model[0])
        return T.cat([model(x) for x in (floats(T, 500, 77), floats(T, 77, 3).T * 9, T.zeros(1, 77))])

    same(run(distnn), run(torch), atol=1e-5)


def test_dynamic_quantization_of_a_transformer_and_an_lstm():
    layer, x = nn.TransformerEncoderLayer(32, 4, 64).eval(), floats(distnn, 7, 2, 32)
    assert 0 < relative_error(tools.quantize_dynamic(layer)(x), layer(x)) < 0.02
    with pytest.warns(UserWarning, match="LSTM"):
        tools.quantize_dynamic(nn.Sequential(nn.LSTM(2, 2)), {nn.LSTM, nn.Linear})


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())
        self.conv, self.norm = nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16)
        self.join, self.stack = nn.quantized.FloatFunctional(), distnn.ao.nn.quantized.FloatFunctional()
        self.head = nn.Linear(32 * 4 * 4, 200)
        self.stem[1].running_mean += 0.3

    def forward(self, x):
        x = self.stem(x)
        joined = self.join.add_relu(self.conv(x), x)
        branch = self.norm(self.conv(x))
        branch += x
        x = F.max_pool2d(self.stack.cat([joined, branch], 1), 2)
        return {"scores": self.head(x.view(x.size(0), -1))}


@pytest.fixture
def fused():
    distnn.manual_seed(0)
    model, x = Residual().eval(), floats(distnn, 6, 3, 8, 8)
    fused = tools.fuse_modules(model, [["stem.0", "stem.1", "stem.2"]])
    same(fused(x)["scores"], model(x)["scores"], atol=1e-5)
    return fused, x


@pytest.mark.parametrize("engine", distnn.backends.quantized.supported_engines)
def test_a_model_without_stubs_takes_and_returns_floats(fused, engine):
    model, x = fused
    converted = calibrated(distnn, model, x, tools.get_default_qconfig(engine))
    scores = converted(x)["scores"]
    assert type(scores) is distnn.Tensor and scores.dtype is distnn.float32
    assert 0 < relative_error(scores, model(x)["scores"]) < 0.04
    assert converted.stem(x).is_quantized and converted.stem(x[:0]).shape == (0, 16, 8, 8)
    assert not any(isinstance(each, tools.ObserverBase) for each in [*converted.modules(), *model.modules()])


def test_a_layer_can_be_left_in_float_and_hooks_survive(fused):
    (model, x), seen = fused, []
    model.head.qconfig = None
    model.conv.register_forward_hook(lambda module, args, output: seen.append(output.dtype))
    converted = calibrated(distnn, model, x)
    assert type(converted.head) is nn.Linear
    scores = converted(x)["scores"]
    assert seen[-1] is distnn.quint8 and relative_error(scores, model(x)["scores"]) < 0.04


def saved(thing):
    stream = io.BytesIO()
    distnn.save(thing, stream)
    return io.BytesIO(stream.getvalue())


def test_a_converted_state_is_small_and_loads_again(fused):
    model, x = fused
    converted = calibrated(distnn, model, x)
    small, large = (sum(t.numel() * t.element_size() for t in m.state_dict().values()) for m in (converted, model))
    assert small < 0.26 * large
    blank = tools.fuse_modules(Residual().eval(), ["stem.0", "stem.1", "stem.2"])
    blank.qconfig = tools.get_default_qconfig()
    with pytest.raises(RuntimeError, match="prepare"):
        tools.convert(blank)
    with pytest.warns(UserWarning, match="must run observer"):
        blank = tools.convert(tools.prepare(blank))
    blank(x)  # which packs the weights that are about to be replaced
    blank.load_state_dict(distnn.load(saved(converted.state_dict())))
    for twin in (blank, pickle.loads(pickle.dumps(converted)), copy.deepcopy(converted)):
        assert distnn.equal(twin(x)["scores"], converted(x)["scores"])
    with pytest.raises(RuntimeError, match=r"head\.scale is out of range"):
        blank.load_state_dict(converted.state_dict() | {"head.scale": distnn.tensor(0.0)})
