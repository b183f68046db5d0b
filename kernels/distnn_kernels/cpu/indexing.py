"""Reading and writing at int64 indices. They are checked: one that is out of range raises IndexError.

One loop serves all. It walks a `plain` array and an `index` of the same shape, and pairs each element with the one in
an `indexed` array that has the same place but for one axis, where the index decides.
"""

import functools
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from distnn_kernels.cpu.jit import LANES, Longs, Pointer, Value, emitted, inline, kernel
from distnn_kernels.cpu.jit.threads import get_num_threads
from distnn_kernels.cpu.mapping import contiguous, copy, copy_into
from distnn_kernels.cpu.memory import empty, zeros
from distnn_kernels.cpu.walk import Axis, merge_axes
from distnn_kernels.formula import maximum, minimum
from distnn_kernels.layout import ceil_div

__all__ = ["put", "read_along", "take", "write_along"]

_BLOCK_ELEMENTS = 4096
_NARROWEST_BAND = 4 * LANES
_SHORT_LINE = 4
_HEADER = 14
_INT64, _FLOAT32 = np.dtype(np.int64), np.dtype(np.float32)
_BITS = {size: np.dtype(f"uint{8 * size}") for size in (1, 2, 4, 8)}
_NO_LIMIT = 2**62

_COMBINATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "write": lambda old, new: new,
    "sum": lambda old, new: old + new,
    "prod": lambda old, new: old * new,
    "amax": maximum,
    "amin": minimum,
}


def _indexed_loop(action: str) -> kernel:
    def move(plain: Pointer, indexed: Pointer, lanes: int, count: Value | None = None) -> None:
        if action == "read":
            plain.store(indexed.load(lanes, count), count)
        else:
            indexed.store(_COMBINATIONS[action](indexed.load(lanes, count), plain.load(lanes, count)), count)

    @emitted
    def move_one(plain: Pointer, indexed: Pointer) -> None:
        move(plain, indexed, 0)

    @emitted
    def move_vector(plain: Pointer, indexed: Pointer) -> None:
        move(plain, indexed, LANES)

    @emitted
    def move_some(plain: Pointer, indexed: Pointer, count: Value) -> None:
        move(plain, indexed, LANES, count)

    @inline
    def move_line(
        count: int, plain: Pointer, indexed: Pointer, index: Longs, steps: Any, axis: Any, fault: Longs
    ) -> None:
        step, limit, wrap = axis
        for column in range(count):
            place = index[column * steps[2]]
            if np.uint64(place) >= np.uint64(limit):
                if place >= 0 or place < -wrap:
                    fault[0], fault[1] = 1, place
                    return
                place += wrap
            move_one(plain + column * steps[0], indexed + (column * steps[1] + place * step))

    def blocks(
        start: int, stop: int, table: Longs, plain: Pointer, indexed: Pointer, index: Longs, fault: Longs
    ) -> None:
        """`table` is laid out by `_plan`. A bad index sets `fault` to (1, that index)."""
        step, limit, wrap = table[5], table[6], table[7]
        column_steps = plain_column, indexed_column, index_column = table[8], table[9], table[10]
        plain_row, indexed_row, index_row = table[11], table[12], table[13]
        whole_rows = index_column == 0 and plain_column == 1 and indexed_column == 1
        dense_lines = index_column == 1 and plain_column == 1 and indexed_column == 0 and step == 1
        for block in range(start, stop):
            here, there, places, rest, rows, columns = plain, indexed, index, block, 0, 0
            for level in range(table[0]):
                jump = table + (_HEADER + 4 * level)
                rest, number = divmod(rest, jump[0])
                here, there, places = here + number * jump[1], there + number * jump[2], places + number * jump[3]
                if level == 0:
                    columns = min(table[2], table[1] - number * table[2])
                elif level == 1:
                    rows = min(table[4], table[3] - number * table[4])
            for _ in range(rows):
                if whole_rows:
                    place = places[0] + (wrap if places[0] < 0 else 0)
                    if np.uint64(place) >= np.uint64(limit):
                        fault[0], fault[1] = 1, places[0]
                        return
                    line, whole = there + place * step, columns - columns % LANES
                    for column in range(0, whole, LANES):
                        move_vector(here + column, line + column)
                    if whole < columns:
                        move_some(here + whole, line + whole, columns - whole)
                elif dense_lines:  # the same loop, compiled for constant strides
                    move_line(columns, here, there, places, (1, 0, 1), (1, limit, wrap), fault)
                else:
                    move_line(columns, here, there, places, column_steps, (step, limit, wrap), fault)
                here, there, places = here + plain_row, there + indexed_row, places + index_row

    return kernel(blocks, action)


_LOOPS = {action: _indexed_loop(action) for action in ("read", *_COMBINATIONS)}

Strides = tuple[int, ...]


@functools.lru_cache(4096)
def _plan(
    shape: tuple[int, ...],
    axis: int,
    byte_strides: tuple[Strides, Strides, Strides],
    itemsize: int,
    limit: int,
    wraps: bool,
    writers: int,
) -> tuple[int, int, np.ndarray]:
    """(blocks, cycles, table). With `writers`, a block spans the axis: threads never meet, and repeats keep order."""
    plain, indexed, index = (
        [stride // size for stride in strides] for strides, size in zip(byte_strides, (itemsize, itemsize, 8))
    )
    step, indexed[axis] = indexed[axis], 0
    line = Axis(shape[axis], (plain[axis], 0, index[axis]))
    *outer, inner = merge_axes((*shape[:axis], 1, *shape[axis + 1 :]), [plain, indexed, index])
    line_is_denser = step < inner.strides[1] if writers else line.strides[0] < inner.strides[0]
    line_inside = inner.size < min(line.size, _SHORT_LINE) or (line_is_denser and line.size >= _SHORT_LINE)
    rows, columns = (inner, line) if line_inside else (line, inner)
    if not writers:
        block_columns = min(columns.size, _BLOCK_ELEMENTS)
        block_rows = _BLOCK_ELEMENTS // block_columns
    elif line_inside:
        block_rows, block_columns = ceil_div(_BLOCK_ELEMENTS, line.size), line.size
    else:
        bands = ceil_div(writers, prod(other.size for other in outer))
        block_rows, block_columns = line.size, ceil_div(columns.size, bands * _NARROWEST_BAND) * _NARROWEST_BAND
    levels = [
        (ceil_div(cut.size, block), *[block * stride for stride in cut.strides])
        for cut, block in ((columns, block_columns), (rows, block_rows))
    ]
    levels += [(other.size, *other.strides) for other in reversed(outer) if other.size > 1]
    table = [len(levels), columns.size, block_columns, rows.size, block_rows, step, limit, limit * wraps]
    table += [*columns.strides, *rows.strides, *[word for level in levels for word in level]]
    cycles = prod(shape) // 4 if columns.strides == (1, 1, 0) else 2 * prod(shape)
    return prod(level[0] for level in levels), cycles, np.array(table, np.int64)


def _out_of_range(index: int, axis: int, size: int) -> IndexError:
    return IndexError(f"index {index} is out of bounds for dimension {axis} with size {size}")


def _run(
    action: str,
    plain: np.ndarray,
    indexed: np.ndarray,
    index: np.ndarray,
    axis: int,
    strides: tuple[Strides, Strides],
    limit: int,
    wraps: bool,
) -> None:
    """`strides` are those with which to walk `indexed` and `index`."""
    if not plain.size:
        return
    itemsize, writers = plain.itemsize, 0 if action == "read" else get_num_threads()
    blocks, cycles, table = _plan(plain.shape, axis, (plain.strides, *strides), itemsize, limit, wraps, writers)
    dtype = _BITS[itemsize] if action in ("read", "write") else plain.dtype
    fault = np.zeros(2, _INT64)
    _LOOPS[action][dtype](blocks, cycles, table, plain, indexed, index, fault)
    if fault[0]:
        raise _out_of_range(fault[1], axis, limit)


def _sums_in_half_precision(array: np.ndarray, action: str) -> bool:
    return action in ("sum", "prod") and array.itemsize == 2 and array.dtype.kind != "i"


def read_along(target: np.ndarray, source: np.ndarray, axis: int, index: np.ndarray, wraps: bool = False) -> None:
    """`target[i, j, k] = source[i, index[i, j, k], k]`, for axis 1. With `wraps`, an index may count from the end."""
    _run("read", target, source, index, axis, (source.strides, index.strides), source.shape[axis], wraps)


def write_along(
    target: np.ndarray, axis: int, index: np.ndarray, values: np.ndarray, action: str, wraps: bool = False
) -> None:
    """`target[i, index[i, j, k], k] = values[i, j, k]`, for axis 1, in the order of j.

    `action` is "write", or combines with what is there: "sum", "prod", "amax" or "amin".
    """
    if _sums_in_half_precision(target, action):
        wide = copy(target, _FLOAT32)
        write_along(wide, axis, index, copy(values, _FLOAT32), action, wraps)
        copy_into(target, wide)
    else:
        _run(action, values, target, index, axis, (target.strides, index.strides), target.shape[axis], wraps)


@kernel
def _add_offsets(start: int, stop: int, offsets: Longs, index: Longs, size: int, stride: int, fault: Longs) -> None:
    for item in range(start, stop):
        place = index[item]
        if place < -size or place >= size:
            fault[0], fault[1] = 1, place
            return
        offsets[item] = offsets[item] + (place + size if place < 0 else place) * stride


def _offsets(array: np.ndarray, indices: Sequence[np.ndarray], axes: Sequence[int]) -> np.ndarray:
    """How many elements from the array's start each combination of indices lies."""
    shape, fault = np.broadcast(*indices).shape, np.zeros(2, _INT64)
    offsets = zeros(shape, _INT64)
    for axis, index in zip(axes, indices):
        if index.shape != shape or not index.flags.c_contiguous:
            index, given = empty(shape, _INT64), index
            copy_into(index, given)
        size, stride = array.shape[axis], array.strides[axis] // array.itemsize
        _add_offsets[_INT64](index.size, 2 * index.size, offsets, index, size, stride, fault)
        if fault[0]:
            raise _out_of_range(fault[1], axis, size)
    return offsets


class _Selection(NamedTuple):
    """What NumPy's `array[..., *indices]` selects, and how to walk it with the indices' dimensions as one axis."""

    shape: tuple[int, ...]
    flat_shape: tuple[int, ...]
    axis: int
    strides: tuple[Strides, Strides]
    limit: int


@functools.lru_cache(4096)
def _selection(shape: Strides, strides: Strides, itemsize: int, axes: Strides, index_shape: Strides) -> _Selection:
    first = axes[0]
    axis = first if axes[-1] - first == len(axes) - 1 else 0
    sizes, steps = (tuple(x for other, x in enumerate(whole) if other not in axes) for whole in (shape, strides))
    before, after = sizes[:axis], sizes[axis:]
    step, limit = (strides[first], shape[first]) if len(axes) == 1 else (itemsize, _NO_LIMIT)
    walk = (*steps[:axis], step, *steps[axis:]), (0,) * len(before) + (_INT64.itemsize,) + (0,) * len(after)
    return _Selection(before + index_shape + after, (*before, prod(index_shape), *after), axis, walk, limit)


def _select(array: np.ndarray, indices: Sequence[np.ndarray], axes: Any) -> tuple[np.ndarray, _Selection]:
    """(one contiguous index that stands for all, the selection)"""
    axes = tuple(axes or range(len(indices)))
    index = contiguous(indices[0]) if len(indices) == 1 else _offsets(array, indices, axes)
    return index, _selection(array.shape, array.strides, array.itemsize, axes, index.shape)


def take(source: np.ndarray, indices: Sequence[np.ndarray], axes: Sequence[int] | None = None) -> np.ndarray:
    """Index the rising `axes`, by default the leading ones, as NumPy does. Indices may count from the end."""
    index, (shape, flat_shape, axis, strides, limit) = _select(source, indices, axes)
    target = empty(shape, source.dtype)
    _run("read", target.reshape(flat_shape), source, index, axis, strides, limit, True)
    return target


def put(
    target: np.ndarray,
    indices: Sequence[np.ndarray],
    values: np.ndarray,
    accumulate: bool,
    axes: Sequence[int] | None = None,
) -> None:
    """Write, or add, `values` where `take` would read. They have the target's dtype, and broadcast."""
    action = "sum" if accumulate else "write"
    if _sums_in_half_precision(target, action):
        wide = copy(target, _FLOAT32)
        put(wide, indices, copy(values, _FLOAT32), accumulate, axes)
        copy_into(target, wide)
    else:
        index, (shape, flat_shape, axis, strides, limit) = _select(target, indices, axes)
        values = values if values.shape == shape else np.broadcast_to(values, shape)
        _run(action, values.reshape(flat_shape), target, index, axis, strides, limit, True)
