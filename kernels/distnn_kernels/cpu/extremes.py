"""Where the largest or the smallest element along an axis is. The first of equals wins, and NaN beats all."""

import numpy as np

from distnn_kernels.cpu.along_axis import BAND, BAND_BYTES, AlongAxis, along_axis
from distnn_kernels.cpu.jit import LANES, Longs, Pointer, inline, kernel
from distnn_kernels.cpu.jit.simd import lane_numbers, lanes_below, load, lowest, max_lanes, min_lanes, scratch, store
from distnn_kernels.cpu.jit.values import INT64
from distnn_kernels.cpu.mapping import contiguous
from distnn_kernels.cpu.sort_keys import MOST_POSITIONS, as_keys, as_positions, keys_of
from distnn_kernels.formula import maximum, where

__all__ = ["locate"]


@inline
def _best_in_row(row: Pointer, length: int, smallest: bool) -> int:
    best, places, whole = lowest(as_keys(row, row)), lane_numbers(0), length - length % LANES
    numbers = places
    for column in range(0, whole, LANES):
        keys = keys_of(load(row + column), smallest, 1)
        places, best, numbers = where(keys > best, numbers, places), maximum(best, keys), numbers + LANES
    if whole < length:
        keys = where(lanes_below(length - whole), keys_of(load(row + whole, length - whole), smallest, 1), best)
        places, best = where(keys > best, numbers, places), maximum(best, keys)
    return min_lanes(where(best == max_lanes(best), places, MOST_POSITIONS))


@kernel
def _extremes(
    start: int, stop: int, values: Pointer, indices: Longs, x: Pointer, length: int, inner: int, smallest: bool
) -> None:
    """x[outer, length, inner] to [outer, inner]; `values` may be None. An item is a band of columns."""
    if inner == 1:
        for row in range(start, stop):
            place = indices[row] = _best_in_row(x + row * length, length, smallest)
            if values:
                values[row] = x[row * length + place]
        return
    best, places = as_keys(scratch(x, BAND_BYTES), x), as_positions(scratch(x, BAND_BYTES))
    for item in range(start, stop):
        outer, band = divmod(item, (inner + BAND - 1) // BAND)
        source, width = x + (outer * length * inner + band * BAND), min(BAND, inner - band * BAND)
        for column in range(0, width, LANES):
            store(best + column, lowest(best))
            store(places + column, lane_numbers(0) * 0)
        for step in range(length):
            for column in range(0, width, LANES):
                keys = keys_of(load(source + (step * inner + column), width - column), smallest, 1)
                store(places + column, where(keys > load(best + column), step, load(places + column)))
                store(best + column, maximum(keys, load(best + column)))
        first = outer * inner + band * BAND
        for column in range(width):
            indices[first + column] = places[column]
            if values:
                values[first + column] = source[places[column] * inner + column]


def find_extremes(plan: AlongAxis, x: np.ndarray, name: str, values: np.ndarray | None) -> np.ndarray:
    """The indices, laid out by `plan`, whose length is between 1 and `MOST_POSITIONS`. Also fills `values`."""
    indices, cycles = plan.empty(1, INT64), x.size // 4 + 20 * plan.bands
    _extremes[x.dtype](plan.bands, cycles, values, indices, plan.dense(x), plan.length, plan.inner, name == "min")
    return indices


def locate(x: np.ndarray, name: str, axis: int) -> np.ndarray:
    """The index of the first "max" or "min" along an axis, which stays with size one. NaN wins."""
    if x.shape[axis] > MOST_POSITIONS:
        return np.asarray((x.argmax if name == "max" else x.argmin)(axis, keepdims=True), INT64, order="C")
    return contiguous(find_extremes(along_axis(x.shape, x.strides, axis), x, name, None))
