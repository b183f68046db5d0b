"""Gradient clipping, loss scaling and weight averaging, against PyTorch."""

import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import distnn
from distnn.core.placement import SHARDS, Split

SHAPES = [(7, 5), (), (3, 2, 4), (1_100_003,)]


def with_gradients(T, shapes=SHAPES, dtype="float32"):
    """The first gradient is strided, and one more parameter has none."""
    rng, dtype = np.random.default_rng(0), getattr(T, dtype)
    params = [T.nn.Parameter(T.zeros(shape, dtype=dtype)) for shape in shapes]
    for param in params:
        param.grad = T.tensor(rng.standard_normal(tuple(param.shape)), dtype=dtype)
    params[0].grad = params[0].grad.t().contiguous().t()
    return [*params, T.nn.Parameter(T.zeros(2, dtype=dtype))]


def assert_same(run, tolerance=1e-5):
    for ours, theirs in zip(run(distnn), run(torch), strict=True):
        assert str(ours.dtype).partition(".")[2] == str(theirs.dtype).partition(".")[2]
        ours, theirs = (x.detach().double().numpy() for x in (ours, theirs))
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance / 10, strict=True)


@pytest.mark.parametrize("max_norm", [0.5, 1e9])
@pytest.mark.parametrize("order", [2, 1, 3.5, "inf", -math.inf, 0])
def test_clip_grad_norm(order, max_norm):
    def run(T):
        params = with_gradients(T, dtype="float64")
        return [T.nn.utils.clip_grad_norm_(iter(params), max_norm, order), *(param.grad for param in params[:-1])]

    assert_same(run)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 2e-2)])
def test_clipping_mixed_dtypes(dtype, tolerance):
    def run(T):
        params = with_gradients(T, SHAPES[:3], dtype)[:-1] + with_gradients(T, SHAPES[:1], "float32")[:-1]
        norm = T.nn.utils.clip_grad_norm_(params, 3)
        T.nn.utils.clip_grad_value_(params, 0.3)
        return [norm, *(param.grad for param in params)]

    assert_same(run, tolerance)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 9000), st.integers(1, 2)), min_size=1, max_size=5))
def test_any_sizes_and_strides_stay_in_bounds(layouts):
    blocks = [distnn.full((size * step + 2,), 3.0) for size, step in layouts]
    params = [distnn.zeros(size) for size, _ in layouts]
    for param, block, (_, step) in zip(params, blocks, layouts):
        param.grad = block[1:-1:step]
    assert distnn.nn.utils.clip_grad_norm_(params, 0) == pytest.approx(3 * math.sqrt(sum(map(len, params))))
    for param, block in zip(params, blocks):
        assert not param.grad.any() and block.sum() == 3 * (len(block) - len(param))


@pytest.mark.parametrize("T", [distnn, torch])
def test_clipping_edge_cases(T):
    params = with_gradients(T, SHAPES[:2])
    assert T.nn.utils.clip_grad_norm_(params[-1], 1) == 0
    with pytest.warns(UserWarning, match="empty generator"):
        T.nn.utils.clip_grad_norm_(T.nn.ReLU().parameters(), 1)
    params[1].grad.fill_(math.nan)
    with pytest.raises(RuntimeError, match="non-finite"):
        T.nn.utils.clip_grad_norm_(params, 1, error_if_nonfinite=True)
    assert T.nn.utils.clip_grad_norm_(params, 1, "inf").isnan() and params[0].grad.isnan().all()


def sharded(other_ranks_figure):
    """A parameter with gradient [3], whose other part is on an imagined rank."""
    param = distnn.nn.Parameter(distnn.zeros(1))
    param.grad = distnn.tensor([3.0])
    combine = {"sum": sum, "max": max}
    param.placement = (Split(SHARDS, None, lambda own, op, _: combine[op]([own, other_ranks_figure])),)
    return param


def test_a_spread_model_is_measured_over_ranks():
    assert distnn.nn.utils.clip_grad_norm_(sharded(16), 1) == 5
    assert distnn.nn.utils.clip_grad_norm_(sharded(16), 1, "inf") == 16
    scaler, param = distnn.amp.GradScaler("cpu", 4), sharded(math.inf)
    scaler.step(distnn.optim.SGD([param]))
    scaler.update()
    assert param == 0 and scaler.get_scale() == 2


def test_parameters_as_a_vector():
    def run(T):
        T.manual_seed(0)
        model = T.nn.Linear(3, 2)
        vector = T.nn.utils.parameters_to_vector(model.parameters())
        T.nn.utils.vector_to_parameters(vector.detach() * 2, model.parameters())
        return [vector, *model.parameters()]

    assert_same(run)


def test_grad_scaler_skips_backs_off_grows_and_resumes():
    def run(T):
        weights = [T.nn.Parameter(T.ones(3)) for _ in range(2)]
        optimizers = [T.optim.SGD([weight], lr=0.1, momentum=0.5) for weight in weights]
        scaler, seen = T.amp.GradScaler("cpu", 1000.0, 1.7, 0.3, 3), []
        for step in range(16):
            losses = [(weights[0] ** 2).sum() * {4: math.inf, 5: 1e36}.get(step, 1), weights[1].sum()]
            sum(scaler.scale(losses)).backward()
            scaler.unscale_(optimizers[1])
            for optimizer in optimizers:
                scaler.step(optimizer)
                optimizer.zero_grad()
            scaler.update(64.0 if step == 12 else None)
            seen += [T.tensor(scaler.get_scale()), T.cat(weights)]
            if step == 7:
                state, scaler = scaler.state_dict(), T.amp.GradScaler("cpu")
                scaler.load_state_dict(state)
                scaler = pickle.loads(pickle.dumps(scaler))
        assert scaler.state_dict().keys() == torch.amp.GradScaler("cpu").state_dict().keys()
        return [*seen, scaler.scale(T.ones((), dtype=T.float16))]

    assert_same(run)


def test_grad_scaler_for_a_missing_device_changes_nothing():
    with pytest.warns(UserWarning, match="not available"):
        scaler = distnn.amp.GradScaler("xpu")
    weight = distnn.nn.Parameter(distnn.ones(()))
    scaler.scale(weight * 2).backward()
    scaler.step(distnn.optim.SGD([weight], lr=1))
    scaler.update()
    assert (weight.item(), scaler.get_scale(), scaler.is_enabled(), scaler.state_dict()) == (-1, 1, False, {})


@pytest.mark.parametrize("T", [distnn, torch])
@pytest.mark.parametrize(
    ("error", "dtype", "calls"),
    [
        (AssertionError, "float32", "step"),
        (AssertionError, "float32", "scale update"),
        (RuntimeError, "float32", "scale unscale_ unscale_"),
        (RuntimeError, "float32", "scale step unscale_"),
        (RuntimeError, "float32", "scale step step"),
        (ValueError, "float16", "scale step"),
    ],
)
def test_grad_scaler_misuse(T, error, dtype, calls):
    scaler, optimizer = T.amp.GradScaler("cpu"), T.optim.SGD(with_gradients(T, SHAPES[:1], dtype))
    arguments = {"scale": [T.ones(())], "update": []}
    *fine, wrong = calls.split()
    for name in fine:
        getattr(scaler, name)(*arguments.get(name, [optimizer]))
    with pytest.raises(error):
        getattr(scaler, wrong)(*arguments.get(wrong, [optimizer]))


@pytest.mark.parametrize(
    "options",
    [
        lambda swa: {},
        lambda swa: {"use_buffers": True},
        lambda swa: {"avg_fn": swa.get_ema_avg_fn(0.75)},
        lambda swa: {"multi_avg_fn": swa.get_ema_multi_avg_fn(0.75), "use_buffers": True},
        lambda swa: {"avg_fn": lambda average, newest, count: average + count * newest},
    ],
)
def test_averaged_model_and_update_bn(options):
    def run(T):
        T.manual_seed(0)
        model, batches = T.nn.Sequential(T.nn.Linear(3, 4), T.nn.BatchNorm1d(4)), T.randn(6, 8, 3)
        averaged = T.optim.swa_utils.AveragedModel(model, **options(T.optim.swa_utils)).eval()
        for batch in batches:
            model(batch)
            T.nn.init.normal_(model[0].weight)
            averaged.update_parameters(model)
        before = [value.clone() for value in averaged.state_dict().values()]
        T.optim.swa_utils.update_bn([(batch, None) for batch in batches], averaged)
        assert not averaged.training and averaged.module[1].momentum == 0.1
        return [*before, *averaged.state_dict().values(), averaged(batches[0])]

    assert_same(run, 1e-4)
