import numpy as np
import pytest
import torch

import distnn
from distnn import nn
from distnn.nn import functional as F
from oracle import on_both

LAYERS = [
    ("CELU", 2.0, True), ("ELU",), ("ELU", 0.5, True), ("GELU",), ("GELU", "tanh"), ("GLU", 1), ("SELU", True),
    ("Hardshrink", 0.3), ("Hardsigmoid", True), ("Hardswish", True), ("Hardtanh", -2, 0.5, True), ("LeakyReLU",),
    ("LeakyReLU", 0.2, True), ("LogSigmoid",), ("LogSoftmax", 0), ("Mish", True), ("PReLU", 4, 0.1), ("RReLU",),
    ("ReLU",), ("ReLU", True), ("ReLU6", True), ("SiLU", True), ("Sigmoid",), ("Softmax", 1), ("Softmax2d",),
    ("Softmin", -1), ("Softplus", 2, 3), ("Softshrink",), ("Softsign",), ("Tanh",), ("Tanhshrink",),
    ("Threshold", 0.1, 20), ("Dropout", 0.2), ("Dropout1d",), ("Dropout2d", 0.1, True), ("Dropout3d",),
    ("AlphaDropout",), ("FeatureAlphaDropout", 0.3),
]  # fmt: skip


@pytest.mark.filterwarnings("ignore:dropout")
@pytest.mark.parametrize("recipe", LAYERS, ids=str)
def test_layers_in_evaluation(recipe):
    def run(T):
        layer = getattr(T.nn, recipe[0])(*recipe[1:]).eval()
        x = T.linspace(-7, 7, 24).view(2, 4, 3)
        return repr(layer), dict(layer.state_dict()), layer(x), x

    on_both(run)


def test_gelu_is_as_exact_as_float32_allows(threads):
    threads(3)
    points = np.linspace(-12, 12, 200_001, dtype=np.float32)
    ours, exact = distnn.tensor(points, requires_grad=True), torch.tensor(points).double().requires_grad_()
    results = F.gelu(ours), torch.nn.functional.gelu(exact)
    for result in results:
        result.sum().backward()
    errors = np.abs(results[0].detach().numpy() - results[1].detach().numpy())
    assert (errors <= 5e-7 * np.abs(points)).all()
    np.testing.assert_allclose(ours.grad.numpy(), exact.grad.numpy(), 0, 5e-7)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("shape", [(300, 77), (3, 21, 1001), (5, 700, 3)])
def test_softmax_on_threads(name, shape, threads):
    def run(T):
        random = np.random.default_rng(0)
        x, upstream = (T.tensor(random.standard_normal(shape, np.float32), requires_grad=True) for _ in range(2))
        result = getattr(x, name)(1)
        return result, T.autograd.grad(result, x, upstream)

    threads(3)
    on_both(run, tolerance=1e-4)


@pytest.mark.parametrize(("shape", "dim"), [((2, 3, 4), 0), ((3, 4), 1)])
def test_softmax_without_a_dim_warns(shape, dim):
    x = distnn.randn(shape)
    with pytest.warns(UserWarning, match="Implicit dimension"):
        assert F.softmax(x).equal(x.softmax(dim))


def test_result_dtypes_under_autocast():
    def run(T):
        layers = [
            T.nn.PReLU(4),
            T.nn.GELU(),
            T.nn.Softmax(1),
            T.nn.LayerNorm(3),
            T.nn.BatchNorm1d(4),
            T.nn.GroupNorm(2, 4),
        ]
        x = T.randn(2, 4, 3)
        with T.amp.autocast("cpu"):
            return [str(layer(input).dtype).split(".")[1] for layer in layers for input in (x, x.bfloat16())]

    on_both(run)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(
    ("function", "shape", "mask_axes"),
    [
        (F.dropout, (50, 80), 2),
        (F.dropout1d, (50, 80, 3), 2),
        (F.dropout1d, (4000, 3), 1),
        (F.dropout2d, (50, 80, 2, 3), 2),
        (F.dropout3d, (50, 80, 2, 1, 3), 2),
        (F.dropout3d, (4000, 2, 1, 3), 1),
    ],
)
def test_dropout_masks(function, shape, mask_axes, inplace):
    x = distnn.ones(shape, requires_grad=True)
    inner = x * 1
    result = function(inner, 0.2, inplace=inplace)
    result.sum().backward()
    draws = result.detach().numpy().reshape(*shape[:mask_axes], -1)
    assert (result is inner) == inplace
    assert set(draws.flat) == {0, 1.25}
    assert (draws == draws[..., :1]).all()
    assert (draws == 0).mean() == pytest.approx(0.2, abs=0.025)
    assert x.grad.equal(result)


def test_a_channel_mask_follows_the_seed_and_not_the_layout():
    images = nn.Conv2d(3, 8, 1)(distnn.randn(4, 3, 5, 5))
    results = []
    for input in (images, distnn.tensor(images.tolist())):
        distnn.manual_seed(1)
        results.append(F.dropout2d(input))
    assert results[0].equal(results[1])
    assert not results[0].equal(F.dropout2d(images))


@pytest.mark.parametrize("name", ["alpha_dropout", "feature_alpha_dropout"])
@pytest.mark.parametrize("p", [0.0, 0.3, 1.0])
def test_alpha_dropout_has_the_two_values_and_slopes_of_pytorch(name, p):
    def run(T):
        x = T.full((30, 20, 2), 0.7, requires_grad=True)
        result = getattr(T.nn.functional, name)(x, p, training=True)
        result.sum().backward()
        return result.detach().unique(), x.grad.unique()

    on_both(run)


def test_alpha_dropout_keeps_the_mean_and_the_variance():
    result = nn.AlphaDropout(0.2)(distnn.randn(100_000))
    assert (result.mean().item(), result.std().item()) == pytest.approx((0, 1), abs=0.02)


def test_feature_alpha_dropout_drops_whole_channels():
    result = nn.FeatureAlphaDropout()(distnn.ones(6, 7, 8))
    assert (result == result[..., :1]).all()
