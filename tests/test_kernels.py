"""The CPU kernels at sizes that reach their tiles, edges and threads, and against the edges of memory."""

import ctypes
import math
import mmap
import threading

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import distnn
from distnn_kernels import cpu
from oracle import on_both

FLOATS = st.sampled_from(["float32", "float64"])


def fenced(array, at_start=False):
    """A copy that lies against a page which no access survives."""
    room = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    for offset in (0, room + mmap.PAGESIZE):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + offset), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (0 if at_start else room - array.nbytes)
    copy = pages[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def operand(T, shape, dtype, order=None, at_start=False):
    """Random values whose axes lie in memory in `order`."""
    order = list(range(len(shape))) if order is None else order
    array = np.random.default_rng(sum(shape)).standard_normal([shape[axis] for axis in order]).astype(dtype)
    return T.from_numpy(fenced(array, at_start).transpose(np.argsort(order))).requires_grad_()


def with_gradients(T, result, *sources):
    upstream = operand(T, tuple(result.shape), str(result.dtype).split(".")[1]).detach()
    return result, T.autograd.grad(result, sources, upstream)


SIZES = st.one_of(st.integers(1, 20), st.integers(1, 150), st.sampled_from([513, 1100]))


@given(SIZES, SIZES, SIZES, FLOATS, st.permutations([0, 1]), st.permutations([0, 1]), st.booleans())
def test_matmul_of_any_shape_and_transposition(m, n, k, dtype, a_order, b_order, at_start):
    def run(T):
        a, b = operand(T, (m, k), dtype, a_order, at_start), operand(T, (k, n), dtype, b_order, at_start)
        return with_gradients(T, a @ b, a, b)

    on_both(run)


@given(st.data(), st.integers(1, 3), FLOATS, st.booleans(), st.booleans())
def test_convolution_and_pooling_stay_in_bounds(data, axes, dtype, channels_last, at_start):
    def each(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * axes))

    batch, groups, channels, filters = (data.draw(st.integers(1, most)) for most in (9, 2, 20, 70))
    taps, stride, padding, dilation = each(1, 3), each(1, 3), each(0, 3), each(1, 2)
    order = [0, *range(2, axes + 2), 1] if channels_last else None
    shape = (batch, groups * channels, *each(5, [900, 40, 9][axes - 1]))

    def run(T):
        x, F = operand(T, shape, dtype, order, at_start), T.nn.functional
        weight, bias = operand(T, (groups * filters, channels, *taps), dtype), operand(T, (groups * filters,), dtype)
        convolved = getattr(F, f"conv{axes}d")(x, weight, bias, stride, padding, dilation, groups)
        pooled = getattr(F, f"max_pool{axes}d")(x, taps, stride, [size // 2 for size in taps], ceil_mode=True)
        return with_gradients(T, convolved, x, weight, bias), with_gradients(T, pooled, x)

    on_both(run, tolerance=3e-4 if dtype == "float32" else None)


@given(st.data(), st.lists(st.sampled_from([1, 2, 5, 17, 70]), min_size=1, max_size=3), FLOATS, st.booleans())
def test_formulas_and_reductions_in_any_layout(data, shape, dtype, at_start):
    orders = [data.draw(st.permutations(range(len(shape)))) for _ in range(2)]
    other = [size if data.draw(st.booleans()) else 1 for size in shape]
    dims = data.draw(st.lists(st.sampled_from(range(len(shape))), min_size=1, unique=True))

    def run(T):
        a, b = operand(T, shape, dtype, orders[0], at_start), operand(T, other, dtype, orders[1], at_start)
        return with_gradients(T, a * b, a, b), a.sum(dims), a.amax(dims), a.contiguous()

    on_both(run)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "erf"])
def test_vector_math_is_within_four_ulp(name, dtype):
    random, info = np.random.default_rng(0), np.finfo(dtype)
    edges = [0, math.inf, math.nan, info.smallest_subnormal, info.tiny, info.max, 1, math.log(info.max)]
    edges += [-math.log(info.tiny) + 9, -math.log(info.smallest_subnormal) + 1]
    every_magnitude = random.integers(256, size=80_000, dtype=np.uint8).view(dtype)
    x = np.concatenate(
        [np.array(edges, dtype), -np.array(edges, dtype), every_magnitude, 3 * random.standard_normal(20_000, dtype)]
    )
    with np.errstate(all="ignore"):
        exact = np.array(list(map(math.erf, x))) if name == "erf" else getattr(np, name)(x.astype(np.longdouble))
        rounded, ours = exact.astype(dtype), getattr(distnn.from_numpy(x), name)().numpy()
        finite = np.isfinite(rounded)
        assert (np.abs(ours - exact) / np.spacing(np.minimum(np.abs(rounded), info.max / 2)))[finite].max() <= 4
    np.testing.assert_array_equal(ours[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(ours[rounded == 0]), np.signbit(rounded[rounded == 0]))


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_half_types_widen_exactly_and_round_to_even(half):
    with np.errstate(all="ignore"):
        halves = np.arange(1 << 16, dtype=np.uint16).view(half)
        wide = halves.astype(np.float32)
        between = np.concatenate([wide[:-1] / 2 + wide[1:] / 2, wide * 1.001, wide * 0.9999])
        np.testing.assert_array_equal(cpu.copy(halves, np.dtype("float32")), wide)
        np.testing.assert_array_equal(
            cpu.copy(between, np.dtype(half)).astype(float), between.astype(half).astype(float)
        )


def test_a_long_float32_sum_keeps_its_precision():
    assert distnn.full((3_000_000,), 0.1).sum().item() == pytest.approx(300_000, rel=1e-6)


def test_results_do_not_depend_on_threads_or_on_concurrent_callers(threads):
    a, results = distnn.rand(300, 700), []

    def work():
        results.extend((a @ a.t()).tanh().sum().item() for _ in range(20))

    for count in (1, 2, 5):
        threads(count)
        callers = [threading.Thread(target=work) for _ in range(3)]
        for caller in callers:
            caller.start()
        for caller in callers:
            caller.join()
    assert len(results) == 180 and len(set(results)) == 1


def test_large_arrays_are_aligned_distinct_and_reused():
    random, live, addresses = np.random.default_rng(0), {}, []
    for step in range(600):
        array = cpu.empty((int(random.integers(1 << 14, 1 << 17)),), np.dtype("int32"))
        array[:] = step
        addresses.append(array.ctypes.data)
        live[step] = array[::997]  # a view alone must keep the memory
        if len(live) > 10:
            key = random.choice(list(live))
            assert (live.pop(key) == key).all()
    assert all(address % 64 == 0 for address in addresses)
    assert len({address >> 20 for address in addresses}) < 40


def test_an_impossible_size_is_a_clear_error():
    for T in (distnn, torch):
        with pytest.raises(RuntimeError, match="allocate"):
            T.empty(1 << 50)
