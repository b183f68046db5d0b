import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import distnn
from distnn import nn
from distnn.autograd.graph import record
from distnn.autograd.modes import mode
from distnn.core.tensor import wrap_result
from distnn.ops.normalization import Peers
from oracle import assert_same, on_both

LAYERS = {
    "batch": lambda nn, shape: getattr(nn, f"BatchNorm{max(len(shape) - 2, 1)}d")(shape[1]),
    "frozen": lambda nn, shape: LAYERS["batch"](nn, shape).eval(),
    "group": lambda nn, shape: nn.GroupNorm(2 - shape[1] % 2, shape[1]),
    "instance": lambda nn, shape: getattr(nn, f"InstanceNorm{len(shape) - 2}d")(shape[1], affine=True),
    "layer": lambda nn, shape: nn.LayerNorm(shape[1:]),
    "last axis": lambda nn, shape: nn.LayerNorm(shape[-1]),
    "rms": lambda nn, shape: nn.RMSNorm(shape[1:], eps=1e-5),
}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def as_tensor(T, array, channels_last=False):
    if channels_last and T is distnn:
        return wrap_result(np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1), distnn.empty(0).device)
    return T.tensor(array)


def observed(T, kind, array, channels_last=False, dtype="float32", parameter_dtype="float32"):
    """The result, the gradients and the buffers of a layer whose parameters are not the identity."""
    layer = LAYERS[kind](T.nn, array.shape).to(getattr(T, parameter_dtype))
    for seed, parameter in enumerate(layer.parameters()):
        parameter.data.copy_(T.tensor(normal(*parameter.shape, seed=seed + 1)))
    x = as_tensor(T, array, channels_last).to(getattr(T, dtype)).requires_grad_()
    result = layer(x)
    upstream = as_tensor(T, normal(*array.shape, seed=9), channels_last).to(result.dtype)
    return [result, *T.autograd.grad(result, [x, *layer.parameters()], upstream), *layer.buffers()]


def assert_near_exact(kind, array, channels_last, tolerance=2e-5):
    """Against PyTorch in float64, since its float32 kernels are not all stable."""
    exact = observed(torch, kind, array, dtype="float64", parameter_dtype="float64")
    for ours, theirs in zip(observed(distnn, kind, array, channels_last), exact, strict=True):
        expected = theirs.detach().numpy()
        np.testing.assert_allclose(ours.detach().numpy(), expected, 0, tolerance * max(np.abs(expected).max(), 1))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("kind", LAYERS)
class TestEachNorm:
    @pytest.mark.parametrize("shape", [(5, 3, 77, 77), (3, 40, 33, 20), (70, 130, 2, 3)])
    def test_threaded_sizes(self, kind, channels_last, shape, threads):
        threads(3)
        assert_near_exact(kind, normal(*shape), channels_last)

    def test_a_mean_far_from_zero_costs_no_precision(self, kind, channels_last):
        assert_near_exact(kind, normal(4, 6, 30, 31) + np.float32(1e4), channels_last)

    def test_the_thread_count_changes_no_bit(self, kind, channels_last, threads):
        runs = []
        for count in (1, 3):
            threads(count)
            runs.append([x.detach().numpy() for x in observed(distnn, kind, normal(9, 24, 30, 31), channels_last)])
        assert all(map(np.array_equal, *runs))

    def test_half_input_with_float32_parameters(self, kind, channels_last):
        array = torch.tensor(normal(4, 6, 5, 7)).bfloat16().float().numpy()
        ours, exact = observed(distnn, kind, array, channels_last, "bfloat16"), observed(torch, kind, array)
        assert [x.dtype for x in ours[:3]] == [distnn.bfloat16, distnn.bfloat16, distnn.float32]
        assert_same([x.float() for x in ours], [x.float() for x in exact], tolerance=5e-2)

    def test_the_composition_equals_the_kernel(self, kind, channels_last, monkeypatch):
        monkeypatch.setattr(distnn.empty(0).device.kernels, "FUSED", {})
        assert_near_exact(kind, normal(4, 6, 5, 7), channels_last)


@given(
    st.sampled_from(list(LAYERS)),
    st.tuples(st.integers(1, 20), st.integers(1, 40), st.integers(1, 12), st.integers(8, 20)),
    st.booleans(),
)
def test_any_shape(kind, shape, channels_last):
    assert_near_exact(kind, normal(*shape), channels_last, 1e-4)


@pytest.mark.parametrize("kind", ["batch", "frozen", "group", "instance", "layer"])
def test_channels_last_stays_so(kind):
    x = as_tensor(distnn, normal(4, 6, 5, 7), channels_last=True).requires_grad_()
    result = LAYERS[kind](nn, x.shape)(x)
    (gradient,) = distnn.autograd.grad(result, x, distnn.ones(x.shape))
    assert [tensor._array.strides[1] for tensor in (x, result, gradient)] == [4, 4, 4]


@pytest.mark.parametrize(
    "make",
    [
        lambda nn: nn.BatchNorm1d(3),
        lambda nn: nn.BatchNorm2d(3, 0.1, None, affine=False),
        lambda nn: nn.BatchNorm3d(3, track_running_stats=False, bias=False),
        lambda nn: nn.InstanceNorm1d(3),
        lambda nn: nn.InstanceNorm2d(3, affine=True, track_running_stats=True),
        lambda nn: nn.LayerNorm(3),
        lambda nn: nn.LayerNorm([3, 2], bias=False),
        lambda nn: nn.LayerNorm(3, elementwise_affine=False),
        lambda nn: nn.RMSNorm(3),
        lambda nn: nn.GroupNorm(2, 4),
        lambda nn: nn.GroupNorm(2, 4, bias=False),
        lambda nn: nn.LocalResponseNorm(3),
    ],
)
def test_repr_and_initial_state(make):
    on_both(lambda T: (repr(make(T.nn)), dict(make(T.nn).state_dict())))


@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"momentum": 0.6}, {"track_running_stats": False}])
@pytest.mark.parametrize("name", ["BatchNorm1d", "InstanceNorm1d"])
def test_running_statistics(name, options):
    def run(T):
        layer = getattr(T.nn, name)(5, **{"track_running_stats": True} | options)
        results = [layer(T.tensor(normal(4, 5, 6, seed=step) * 3 + step)) for step in range(3)]
        return results, layer.eval()(T.tensor(normal(2, 5, 6))), dict(layer.state_dict())

    on_both(run)


def test_a_layer_used_twice_before_backward():
    def run(T):
        layer, x = T.nn.BatchNorm1d(5), T.tensor(normal(4, 5), requires_grad=True)
        (layer(x).relu_() * layer(x * x)).sum().backward()
        return x.grad, layer.weight.grad, layer.running_var

    on_both(run)


def test_changing_the_input_before_backward_is_an_error():
    x = distnn.randn(4, 5, requires_grad=True) * 1
    result = nn.BatchNorm1d(5)(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        result.sum().backward()


def test_a_state_dict_without_the_batch_count_loads():
    state = {key: value for key, value in nn.BatchNorm2d(3).state_dict().items() if key != "num_batches_tracked"}
    assert not nn.BatchNorm2d(3).load_state_dict(state).missing_keys


def test_wrong_ranks_and_channels():
    with pytest.raises(ValueError, match=r"expected 4D input \(got 3D"):
        nn.BatchNorm2d(3)(distnn.ones(2, 3, 4))
    with pytest.raises(ValueError, match=r"3 channels.*\[2, 4, 5\]"):
        nn.InstanceNorm1d(3, affine=True)(distnn.ones(2, 4, 5))
    with pytest.raises(ValueError, match=r"\(5\).*\(2\)"):
        nn.GroupNorm(2, 5)


@pytest.mark.parametrize("kind", ["batch", "group", "instance", "layer"])
def test_gradient_penalty_on_a_convolutional_network(kind):
    def run(T):
        T.manual_seed(0)
        nn = T.nn
        critic = nn.Sequential(
            nn.Conv2d(3, 6, 3, padding=1), LAYERS[kind](nn, (4, 6, 8, 8)), nn.LeakyReLU(0.2, inplace=True),
            nn.Conv2d(6, 4, 4, 2, 1), LAYERS[kind](nn, (4, 4, 4, 4)), nn.GELU(), nn.Flatten(), nn.Linear(64, 1),
        ).double()  # fmt: skip
        for seed, parameter in enumerate(critic.parameters()):
            parameter.data.copy_(T.tensor(normal(*parameter.shape, seed=seed)))
        images = T.tensor(normal(4, 3, 8, 8)).double().requires_grad_()
        scores = critic(images)
        (slopes,) = T.autograd.grad(scores.square().sum(), images, create_graph=True)
        (slopes.flatten(1).norm(2, dim=1) - 1).square().mean().log().backward()
        return [parameter.grad for parameter in critic.parameters()], list(critic.buffers())

    on_both(run, tolerance=1e-8)


class ThreadSum:
    """A differentiable all-reduce between threads."""

    def __init__(self, count):
        self.barrier, self.parts = threading.Barrier(count, timeout=60), {}

    def __call__(self, tensor):
        self.parts[threading.get_ident()] = tensor.detach().numpy().copy()
        self.barrier.wait()
        total = distnn.tensor(sum(self.parts.values()))
        self.barrier.wait()
        return record(total, lambda grad, needs: (self(grad),), (tensor,))


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("cuts", [(1, 4), (0, 6)])
def test_peers_give_the_whole_batch_s_answer(cuts, create_graph):
    images, upstream = normal(7, 5, 3, 4) * 2 + 1, normal(7, 5, 3, 4, seed=1)
    peers = Peers(ThreadSum(3), distnn.empty(0).device)

    def run(T, images, upstream):
        layer, x = T.nn.BatchNorm2d(5), T.tensor(images, requires_grad=True)
        result = layer(x)
        gradients = T.autograd.grad(result, [x, *layer.parameters()], T.tensor(upstream), create_graph=create_graph)
        return [tensor.detach() for tensor in (result, *gradients, layer.running_mean, layer.running_var)]

    def run_share(images, upstream):
        mode.batch_peers = lambda input: peers
        return run(distnn, images, upstream)

    with ThreadPoolExecutor(3) as pool:
        shares = list(zip(*pool.map(run_share, np.split(images, cuts), np.split(upstream, cuts))))
    whole = run(torch, images, upstream)
    assert_same([*map(distnn.cat, shares[:2]), *map(sum, shares[2:4])], whole[:4])
    for running in zip(*shares[4:]):
        assert_same(running, whole[4:])
