"""Every method of convolution against PyTorch, at sizes that reach several chunks, slabs, panels and threads."""

import contextlib
import warnings
from math import prod
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import distnn
from distnn_kernels.cpu import convolution, convolution_plan, winograd
from oracle import assert_same
from test_kernels import fenced


@contextlib.contextmanager
def preferring(method, threads=1):
    """Take `method` wherever it applies, and otherwise the direct one. Gives the tasks that it took."""
    taken, before = [], distnn.get_num_threads()

    def choose(methods, task, threads):
        applies = method in methods and methods[method][0](task) < np.inf
        taken.extend([task] * applies)
        return methods[method if applies else "direct"][1](task, threads)

    def forget_plans():
        convolution._convolver.cache_clear()
        convolution._correlator.cache_clear()

    forget_plans()
    distnn.set_num_threads(threads)
    try:
        with mock.patch.object(convolution, "_cheapest", choose):
            yield taken
    finally:
        forget_plans()
        distnn.set_num_threads(before)


def check(shape, filters, taps, groups=1, transposed=False, **options):
    """Float32 results and gradients are within rounding of PyTorch's in float64. Operands need no conversion, and
    lie against the edge of memory.
    """
    name = f"conv{'_transpose' * transposed}{len(taps)}d"
    sides = (shape[1], filters // groups) if transposed else (filters, shape[1] // groups)

    def run(T, dtype):
        random = np.random.default_rng(0)

        def draw(shape, order=None):
            order = [0, *range(2, len(shape)), 1] if order is None else order
            array = random.standard_normal([shape[axis] for axis in order], np.float32)
            return T.from_numpy(fenced(array, at_start=filters % 2).transpose(np.argsort(order))).to(dtype)

        inputs = [draw(shape), draw((*sides, *taps), range(len(shape))), draw((filters,), [0])]
        result = getattr(T.nn.functional, name)(*[x.requires_grad_() for x in inputs], groups=groups, **options)
        return [x.detach().numpy() for x in (result, *T.autograd.grad(result, inputs, draw(result.shape)))]

    # A sum of a few terms may cancel to nearly nothing, but the terms themselves are of size one.
    for ours, theirs in zip(run(distnn, distnn.float32), run(torch, torch.float64)):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, 0, 1e-5 * max(np.abs(theirs).max(), np.sqrt(prod(shape))))


@st.composite
def geometries(draw, strides=(1, 2, 3), taps=(1, 2, 3, 4, 5)):
    """(batch, space, taps, options)"""
    axes = draw(st.integers(1, 3))

    def each(choices):
        return draw(st.tuples(*[st.sampled_from(choices)] * axes))

    kernel, dilation, padding, stride = each(taps), each((1, 1, 2)), each((0, 1, 2, 4)), each(strides)
    extras = each([(0, 7, 100, 1500), (0, 3, 10, 37), (0, 1, 6)][axes - 1])
    space = [max(1, (k - 1) * gap + 1 - 2 * pad) + more for k, gap, pad, more in zip(kernel, dilation, padding, extras)]
    options = {"stride": stride, "padding": padding, "dilation": dilation}
    if draw(st.booleans()) and all(
        (n - 1) * s + (k - 1) * d >= 2 * p for n, s, k, d, p in zip(space, stride, kernel, dilation, padding)
    ):
        options |= {"transposed": True, "output_padding": [draw(st.integers(0, step - 1)) for step in stride]}
    batch = draw(st.sampled_from([1, 2, 5, 19]))
    return min(batch, 1 + 4000 // prod(space) // prod(stride)), space, kernel, options


THREADS = st.sampled_from([1, 2, 3])


@settings(max_examples=40)
@given(geometries(), st.sampled_from([1, 2]), st.sampled_from([1, 3, 21]), st.sampled_from([2, 16, 70]), THREADS)
def test_direct(geometry, groups, channels, filters, threads):
    batch, space, taps, options = geometry
    with preferring("direct", threads), mock.patch.object(convolution_plan, "_CHUNK_BYTES", 32 << 10):
        check((batch, groups * channels, *space), groups * filters, taps, groups, **options)


@settings(max_examples=40)
@given(geometries(), st.sampled_from([2, 16, 19]), st.integers(1, 3), st.integers(1, 2), THREADS)
def test_lanes(geometry, groups, channels, filters, threads):
    batch, space, taps, options = geometry
    with preferring("lanes", threads) as taken:
        check((batch, groups * channels, *space), groups * filters, taps, groups, **options)
    assert len(taken) == 3


@settings(max_examples=25)
@given(geometries(taps=(2, 3, 4)), st.sampled_from([1, 3, 20]), st.integers(1, 3), THREADS)
def test_tapwise(geometry, channels, filters, threads):
    batch, space, taps, options = geometry
    with preferring("tapwise", threads) as taken:
        check((batch, channels, *space), filters, taps, **options)
    assert taken


@settings(max_examples=25)
@given(geometries(strides=(1,)), st.sampled_from([1, 2]), st.sampled_from([3, 20]), THREADS)
def test_swapped(geometry, groups, channels, threads):
    batch, space, taps, options = geometry
    with preferring("swapped", threads):
        check((batch, groups * channels, *space), groups * 3, taps, groups, **options)


@settings(max_examples=40)
@given(geometries((1,), (3,)), st.sampled_from([3, 16, 67]), st.sampled_from([5, 32, 70]), THREADS, st.booleans())
def test_winograd(geometry, channels, filters, threads, streams):
    batch, space, taps, options = geometry
    limit = mock.patch.object(winograd, "_KEPT_WEIGHT_BYTES", 0 if streams else 1 << 30)
    with preferring("winograd", threads) as taken, limit, mock.patch.object(winograd, "_CHUNK", 32):
        check((batch, channels, *space), filters, taps, **options)
    assert len(taken) == 3


@settings(max_examples=25)
@given(geometries((1,), (3,)), st.sampled_from([(2, 1, 2), (12, 2, 1), (4, 2, 2), (3, 20, 70)]), THREADS)
def test_winograd_with_groups(geometry, sizes, threads):
    (batch, space, taps, options), (groups, channels, filters) = geometry, sizes
    with preferring("merged" if channels <= 2 else "winograd", threads) as taken:
        check((batch, groups * channels, *space), groups * filters, taps, groups, **options)
    assert len(taken) == 3


@pytest.mark.parametrize("shape", [(3, 20, 13, 10), (2, 20, 4, 7, 6)])
def test_winograd_with_five_taps(shape):
    with preferring("winograd") as taken:
        check(shape, 24, (2, 5, 5)[2 - len(shape) :], padding=2)
    assert len(taken) == 3


@pytest.mark.parametrize(
    ("shape", "filters", "taps", "options"),
    [
        ((3, 300, 6, 5), 200, (3, 3), {"padding": 1}),
        ((2, 1200, 5, 4), 130, (1, 2), {"stride": (2, 1)}),
        ((2, 8, 30_000), 8, (7,), {"stride": 3, "padding": 2}),
        ((9, 48, 30, 31), 48, (3, 3), {"groups": 48, "padding": "same"}),
    ],
)
def test_large_layers_by_the_cheapest_method(shape, filters, taps, options):
    check(shape, filters, taps, **options)


@pytest.mark.parametrize("padding", [(2, 1), "same"])
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_padding_modes(mode, padding):
    def run(T):
        T.manual_seed(0)
        layer = T.nn.Conv2d(3, 4, (4, 3), padding=padding, dilation=(1, 2), padding_mode=mode)
        result = layer(T.rand(2, 3, 6, 7))
        return result, T.autograd.grad(result.square().sum(), layer.weight)

    with warnings.catch_warnings(action="ignore"):  # PyTorch remarks on uneven padding
        assert_same(run(distnn), run(torch))


def test_output_size_picks_among_the_sizes_that_a_stride_allows():
    layer, x = distnn.nn.ConvTranspose2d(2, 3, 3, stride=(2, 3), padding=1), distnn.rand(1, 2, 4, 4)
    assert layer(x, output_size=(8, 12)).shape == (1, 3, 8, 12)
    assert layer(x[0], output_size=(3, 7, 11)).shape == (3, 7, 11)
    with pytest.raises(ValueError, match=r"from \[7, 10\] to \[8, 12\]"):
        layer(x, output_size=(9, 12))
