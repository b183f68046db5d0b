"""The smallest and the largest element of an array, in one pass."""

import numpy as np

from distnn_kernels.cpu.jit import LANES, Pointer, kernel
from distnn_kernels.cpu.jit.simd import load, max_lanes, min_lanes, splat, sum_lanes
from distnn_kernels.cpu.jit.values import FLOAT32
from distnn_kernels.cpu.mapping import copy
from distnn_kernels.formula import where
from distnn_kernels.layout import ceil_div

__all__ = ["range_with_zero"]

_PIECE = 1 << 15


@kernel
def _piece_ranges(start: int, stop: int, ranges: Pointer, x: Pointer, size: int) -> None:
    for piece in range(start, stop):
        low = high = spoiled = splat(x, 0)
        for index in range(piece * _PIECE, min(size, (piece + 1) * _PIECE), 2 * LANES):
            a, b = load(x + index, size - index), load(x + (index + LANES), size - index - LANES)
            smaller, larger = where(a < b, a, b), where(a > b, a, b)
            low, high = where(smaller < low, smaller, low), where(larger > high, larger, high)
            spoiled += a * 0 + b * 0  # NaN from the first element that is not finite
        ranges[2 * piece], ranges[2 * piece + 1] = min_lanes(low), max_lanes(high) + sum_lanes(spoiled)


def range_with_zero(x: np.ndarray) -> tuple[float, float]:
    """The least interval that holds zero and every element. Its top is NaN unless all are finite."""
    x = x if x.dtype == FLOAT32 and x.flags.c_contiguous else copy(x, FLOAT32)
    pieces = max(1, ceil_div(x.size, _PIECE))
    ranges = np.empty(2 * pieces, FLOAT32)
    _piece_ranges[FLOAT32](pieces, x.size // 8, ranges, x, x.size)
    return tuple(ranges.tolist()) if pieces == 1 else (float(ranges[::2].min()), float(ranges[1::2].max()))
