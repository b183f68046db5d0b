"""Weight norm, spectral norm and `parametrize` train as PyTorch's do, under the same names."""

import copy
import pickle

import numpy as np
import pytest
import torch

import distnn

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")

LAYERS = {
    "linear": (lambda nn: nn.Linear(4, 3), "weight", (5, 4)),
    "bias": (lambda nn: nn.Linear(4, 3), "bias", (5, 4)),
    "conv": (lambda nn: nn.Conv2d(2, 3, 3), "weight", (2, 2, 5, 5)),
    "transposed": (lambda nn: nn.ConvTranspose1d(2, 3, 3), "weight", (2, 2, 5)),
    "recurrent": (lambda nn: nn.GRU(4, 3), "weight_hh_l0", (5, 2, 4)),
}
METHODS = {
    "weight_norm": (lambda U: U.weight_norm, lambda U: U.remove_weight_norm),
    "spectral_norm": (lambda U: U.spectral_norm, lambda U: U.remove_spectral_norm),
    "new weight_norm": (lambda U: U.parametrizations.weight_norm, lambda U: U.parametrize.remove_parametrizations),
    "new spectral_norm": (lambda U: U.parametrizations.spectral_norm, lambda U: U.parametrize.remove_parametrizations),
}


def snapshot(module):
    return repr(module), {key: value.numpy().copy() for key, value in module.state_dict().items()}


def assert_same(run):
    for (our_text, ours), (their_text, theirs) in zip(run(distnn), run(torch), strict=True):
        assert (our_text, list(ours)) == (their_text, list(theirs))
        for key in ours:
            np.testing.assert_allclose(ours[key], theirs[key], rtol=1e-4, atol=1e-5, strict=True, err_msg=str(key))


def train(T, module, shape):
    """Each step has two forward passes before its backward, as a GAN's discriminator does."""
    optimizer = T.optim.SGD(module.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        outputs = [module(T.randn(shape)) for _ in range(2)]
        sum((x[0] if isinstance(x, tuple) else x).sin().mean() for x in outputs).backward()
        optimizer.step()
    return snapshot(module)


CASES = [(layer, {}, method) for layer in LAYERS for method in METHODS]
CASES += [("conv", {"dim": dim}, method) for dim in (1, 3, None) for method in METHODS]
# PyTorch's recurrent layers read a weight several times in one call, and each read is a power iteration.
CASES.remove(("recurrent", {}, "new spectral_norm"))


@pytest.mark.parametrize(("layer", "options", "method"), CASES)
def test_trains_and_is_removed(layer, options, method):
    def run(T):
        (make, name, shape), (add, remove) = LAYERS[layer], (find(T.nn.utils) for find in METHODS[method])
        T.manual_seed(0)
        module = add(make(T.nn), name, **options)
        seen = [snapshot(module), train(T, module, shape), train(T, module.eval(), shape)]
        return [*seen, snapshot(remove(module, name)), train(T, module, shape)]

    assert_same(run)


@pytest.mark.parametrize("method", ["weight_norm", "spectral_norm"])
def test_large_weights_to_the_second_derivative(method):
    def run(T):
        T.manual_seed(0)
        layer = getattr(T.nn.utils.parametrizations, method)(T.nn.Linear(2101, 37, bias=False, dtype=T.float64))
        params, weight = list(layer.parameters()), layer.weight
        if T is torch and method == "weight_norm":  # its own op's second derivative takes the norms for constants
            weight = params[0] * params[1] / params[1].norm(dim=1, keepdim=True)
        loss = (weight @ T.randn(2101, 3, dtype=T.float64)).sin().sum()
        plain = T.autograd.grad(loss, params, retain_graph=True)
        penalty = sum((grad**2).sum() for grad in T.autograd.grad(loss, params, create_graph=True))
        return [(method, dict(enumerate(x.numpy() for x in (*plain, *T.autograd.grad(penalty, params)))))]

    assert_same(run)


@pytest.mark.parametrize("layer", ["linear", "conv", "transposed"])
def test_a_folded_batch_norm_changes_no_output(layer):
    nn, (make, _, shape) = distnn.nn, LAYERS[layer]
    distnn.manual_seed(0)
    model = nn.Sequential(make(nn), nn.BatchNorm2d(3) if layer == "conv" else nn.BatchNorm1d(3))
    train(distnn, model, shape)
    folded, x = nn.utils.fuse_conv_bn_eval(*model.eval(), transpose=layer == "transposed"), distnn.randn(shape)
    assert distnn.allclose(folded(x), model(x), atol=1e-5)


def test_new_weight_norm_loads_the_old_keys():
    old = distnn.nn.Sequential(distnn.nn.utils.weight_norm(distnn.nn.Linear(3, 2)))
    new = distnn.nn.Sequential(distnn.nn.utils.parametrizations.weight_norm(distnn.nn.Linear(3, 2)))
    new.load_state_dict(old.state_dict())
    assert distnn.equal(new[0].weight, old[0].weight)


def module_of(T, forward, right_inverse=None):
    members = {"forward": forward, "right_inverse": right_inverse}
    return type("Custom", (T.nn.Module,), {name: staticmethod(f) for name, f in members.items() if f})()


def test_own_parametrizations():
    def run(T):
        P = T.nn.utils.parametrize
        T.manual_seed(0)
        layer = T.nn.Linear(3, 3)
        weight = layer.weight
        P.register_parametrization(layer, "weight", module_of(T, lambda x: x * 2, lambda x: x / 2))
        P.register_parametrization(layer, "weight", module_of(T, lambda x: x + 1, lambda x: x - 1))
        P.register_parametrization(layer, "bias", module_of(T, lambda a, b: a * b, lambda x: (x, T.ones(1))))
        layer.weight, layer.bias = T.randn(3, 3), T.randn(3)
        with P.cached():
            assert layer.weight is layer.weight
        assert layer.weight is not layer.weight and P.type_before_parametrizations(layer) is T.nn.Linear
        seen = [train(T, layer, (2, 3)), snapshot(P.transfer_parametrizations_and_params(layer, T.nn.Linear(3, 3)))]
        seen.append(snapshot(P.remove_parametrizations(layer, "weight", leave_parametrized=False)))
        assert layer.weight is weight and P.is_parametrized(layer) and not P.is_parametrized(layer, "weight")
        return [*seen, snapshot(P.remove_parametrizations(layer, "bias"))]

    assert_same(run)


def test_copies_are_independent():
    layer = distnn.nn.utils.parametrizations.weight_norm(distnn.nn.Linear(3, 2))
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        distnn.nn.utils.parametrize.remove_parametrizations(other, "weight")
        assert type(other) is distnn.nn.Linear and distnn.equal(other.weight, layer.weight)


@pytest.mark.parametrize("T", [distnn, torch])
@pytest.mark.parametrize(
    ("error", "action"),
    [
        (RuntimeError, lambda T, U, m: U.weight_norm(U.weight_norm(m))),
        (ValueError, lambda T, U, m: U.remove_weight_norm(m)),
        (ValueError, lambda T, U, m: U.spectral_norm(m, n_power_iterations=0)),
        (IndexError, lambda T, U, m: U.parametrizations.spectral_norm(m, dim=2)),
        (ValueError, lambda T, U, m: U.parametrizations.weight_norm(m, "missing")),
        (ValueError, lambda T, U, m: U.parametrize.register_parametrization(m, "weight", module_of(T, T.t))),
        (ValueError, lambda T, U, m: U.parametrize.remove_parametrizations(m, "weight")),
        (
            RuntimeError,
            lambda T, U, m: setattr(U.parametrize.register_parametrization(m, "bias", T.nn.ReLU()), "bias", T.ones(2)),
        ),
    ],
)
def test_errors(T, error, action):
    with pytest.raises(error):
        action(T, T.nn.utils, T.nn.Linear(3, 2))
