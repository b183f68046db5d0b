"""Reading and writing at integer indices.

Each function takes one int64 array for each of the leading axes of an array. They broadcast together, may count
from the end, and are checked: an index out of range raises IndexError.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from distnn_kernels.cpu.jit import LANES, Longs, Pointer, kernel
from distnn_kernels.cpu.jit.simd import load, store
from distnn_kernels.cpu.mapping import contiguous, copy_into
from distnn_kernels.cpu.memory import empty
from distnn_kernels.layout import ceil_div

__all__ = ["put", "take"]

_BAND = 4 * LANES


@kernel
def _take_rows(start: int, stop: int, target: Pointer, source: Pointer, rows: Longs, width: int) -> None:
    for item in range(start, stop):
        row, out = source + rows[item] * width, target + item * width
        if width == 1:
            out[0] = row[0]
        else:
            for column in range(0, width, LANES):
                store(out + column, load(row + column, width - column), width - column)


@kernel
def _add_rows(start: int, stop: int, target: Pointer, values: Pointer, rows: Longs, count: int, width: int) -> None:
    """An item is a band of columns, so that threads never meet and repeated rows add up in order."""
    first, last = start * _BAND, min(stop * _BAND, width)
    for item in range(count):
        row, more = target + rows[item] * width, values + item * width
        if width == 1:
            row[0] = row[0] + more[0]
        else:
            for column in range(first, last, LANES):
                left = last - column
                store(row + column, load(row + column, left) + load(more + column, left), left)


def _row_numbers(sizes: Sequence[int], indices: Sequence[np.ndarray], axes: Sequence[int] | None) -> np.ndarray:
    rows = None
    for axis, size, index in zip(axes or range(len(indices)), sizes, indices):
        lowest, highest = (index.min(), index.max()) if index.size else (0, -1)
        if lowest < -size or highest >= size:
            wrong = lowest if lowest < -size else highest
            raise IndexError(f"index {wrong} is out of bounds for dimension {axis} with size {size}")
        index = np.where(index < 0, index + size, index) if lowest < 0 else index
        rows = index if rows is None else rows * size + index
    return np.asarray(rows, np.int64, order="C")


def take(source: np.ndarray, indices: Sequence[np.ndarray], axes: Sequence[int] | None = None) -> np.ndarray:
    """`source[*indices]`. `axes` are the numbers that errors give the indexed axes."""
    rows, tail = _row_numbers(source.shape, indices, axes), source.shape[len(indices) :]
    key: Any = (*indices, ...)
    if not source.flags.c_contiguous and 4 * rows.size * prod(tail) < source.size:
        return np.asarray(source[key], order="C")  # not worth copying the whole source
    target, bits = empty(rows.shape + tail, source.dtype), f"uint{8 * source.itemsize}"
    _take_rows[bits](rows.size, target.size // 4 + 4 * rows.size, target, contiguous(source), rows, prod(tail))
    return target


def put(
    target: np.ndarray,
    indices: Sequence[np.ndarray],
    values: np.ndarray,
    accumulate: bool,
    axes: Sequence[int] | None = None,
) -> None:
    """`target[*indices] = values`, or `+=` with repeats adding up. `values` has the target's dtype, and broadcasts."""
    rows, tail = _row_numbers(target.shape, indices, axes), target.shape[len(indices) :]
    if not accumulate:
        key: Any = (*indices, ...)
        target[key] = values
        return
    values, dense, width = contiguous(np.broadcast_to(values, rows.shape + tail)), contiguous(target), prod(tail)
    _add_rows[target.dtype](ceil_div(width, _BAND), values.size // 8, dense, values, rows, rows.size, width)
    if dense is not target:
        copy_into(target, dense)
