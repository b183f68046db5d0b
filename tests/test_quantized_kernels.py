"""The int8 kernels against exact integer arithmetic."""

import os
import platform
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from distnn_kernels import cpu
from distnn_kernels.windows import Spans, Window

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def random_bytes(dtype, *shape):
    return np.random.default_rng(shape).integers(256, size=shape, dtype=np.uint8).view(dtype)


@pytest.mark.parametrize("sizes", [(1, 1, 1), (5, 3, 17), (37, 130, 70), (2, 64, 64), (1100, 36, 200), (0, 4, 4)])
def test_linear_sums_are_exact(sizes):
    rows, inputs, outputs = sizes
    x, weight = random_bytes(np.uint8, rows, inputs), random_bytes(np.int8, outputs, inputs)
    x[:1], weight[0], weight[-1] = 255, -128, 127  # pairs of these would saturate 16 bits
    filters = cpu.IntegerFilters(weight, np.ones(outputs), np.arange(outputs), 1)
    expected = (x.astype(np.int64) - 3) @ weight.T + np.arange(outputs)
    np.testing.assert_array_equal(filters.linear(x, (1.0, 3), None, False), expected)
    np.testing.assert_array_equal(filters.linear(x[::-1], (1.0, 3), None, True), expected[::-1].clip(0))


def integer_convolution(x, weight, windows, groups):
    padded = np.pad(x, [(0, 0), (0, 0), *[(window.padding, window.padding) for window in windows]])
    result = 0
    for tap in np.ndindex(weight.shape[2:]):
        spans = [
            slice(k * w.dilation, k * w.dilation + (w.outputs - 1) * w.stride + 1, w.stride)
            for k, w in zip(tap, windows)
        ]
        pixels = padded[(..., *spans)].reshape(len(x), groups, weight.shape[1], -1)
        result = result + weight[(..., *tap)].reshape(groups, -1, weight.shape[1]) @ pixels
    return result.reshape(len(x), len(weight), *[window.outputs for window in windows])


axis = st.tuples(st.integers(0, 6), st.integers(1, 3), st.integers(1, 3), st.integers(0, 3), st.integers(1, 2))


@quick
@given(
    st.lists(axis, min_size=1, max_size=3),
    st.sampled_from([1, 2, 9]),
    st.sampled_from([(1, 1, 5), (1, 3, 33), (1, 8, 70), (3, 5, 18), (3, 1, 1), (83, 1, 1), (7, 1, 2), (4, 4, 4)]),
    st.booleans(),
)
@example([(70, 3, 1, 1, 1), (50, 3, 1, 1, 1)], 2, (1, 8, 70), False)  # several slabs, on several threads
def test_convolution_matches_integers(axes, batch, widths, relu):
    windows = tuple(
        Window(spare + (taps - 1) * gap + 1, (spare + 2 * pad) // step + 1, taps, step, pad, gap)
        for spare, taps, step, pad, gap in axes
    )
    groups, channels, filters = widths
    x = random_bytes(np.uint8, batch, groups * channels, *[window.inputs for window in windows])
    weight = random_bytes(np.int8, groups * filters, channels, *[window.taps for window in windows])
    scales, bias = 2.0 ** -(np.arange(len(weight)) % 3), np.arange(len(weight)) * 64.0
    result = cpu.IntegerFilters(weight, scales, bias, groups).convolve(x, windows, (0.5, 99), (128.0, 60), relu)
    sums = np.moveaxis(integer_convolution(x.astype(np.int64) - 99, weight, windows, groups), 1, -1)
    expected = np.rint((sums * scales * 0.5 + bias) / 128 + 60).clip(60 * relu, 255)
    np.testing.assert_array_equal(np.moveaxis(result, 1, -1), expected)


def test_sums_that_could_overflow_are_refused():
    with pytest.raises(RuntimeError, match="70000 inputs could overflow"):
        cpu.IntegerFilters(np.full((1, 70000), 127, np.int8), np.ones(1), np.zeros(1), 1)


@pytest.mark.parametrize("channels", [1, 3, 20, 64, 100])
def test_byte_pooling(channels):
    x, starts, stops = random_bytes(np.uint8, 2, channels, 7, 7), np.array([0, 1, 4]), np.array([1, 6, 7])
    result = cpu.max_pool_bytes(x, Spans((7, 7), [(starts, stops)] * 2, (2, 1)))
    for i, j in np.ndindex(3, 3):
        expected = x[..., starts[i] : stops[i] : 2, starts[j] : stops[j]].max((2, 3))
        np.testing.assert_array_equal(result[..., i, j], expected)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 processor")
@pytest.mark.parametrize(
    ("environment", "tests"),
    [
        ({"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}, "exact or integers"),
        ({"NUMBA_CPU_NAME": "generic"}, "exact"),
    ],
    ids=["avx2", "portable"],
)
def test_without_vnni(environment, tests):
    command = [sys.executable, "-m", "pytest", __file__, "-q", "-p", "no:cacheprovider", "-k", tests]
    run = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stdout
