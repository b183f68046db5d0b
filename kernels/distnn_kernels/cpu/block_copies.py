"""Copies that the elementwise loop makes slowly: of many small arrays into one, and of rows back to front."""

import functools
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from distnn_kernels.cpu.arrays import reshaped
from distnn_kernels.cpu.jit import LANES, Longs, Pointer, Slots, Value, emitted, kernel
from distnn_kernels.cpu.jit.bindings import MAX_SLOTS
from distnn_kernels.cpu.jit.compiler import address
from distnn_kernels.cpu.jit.simd import store
from distnn_kernels.cpu.layout_key import layouts
from distnn_kernels.cpu.mapping import copy_into
from distnn_kernels.cpu.memory import empty
from distnn_kernels.cpu.transpose import copy_block
from distnn_kernels.cpu.walk import merge_axes, plan_walk, walker
from distnn_kernels.layout import ceil_div

__all__ = ["flip_into", "joined"]

_BLOCK_ELEMENTS = 8192
_WIDEST_ROW = 1 << 16  # a longer one is worth sharing between threads
_SHORT_ROW = 6
_MAX_PLANS = 4096
_MOVED_AS = {1: "uint8", 2: "uint16", 4: "float32", 8: "float64"}  # the dtypes that `copy_block` is compiled for


@emitted
def _pointer_like(like: Pointer, word: Value) -> Pointer:
    return Pointer.at(word, like.dtype)


@kernel
def _join(
    start: int, stop: int, target: Pointer, first: int, width: int, rows: int, block: int, table: Longs, parts: Slots
) -> None:
    """An item is one part's share of a block of rows. `first` is the column where the first part goes."""
    for item in range(start, stop):
        number, part = divmod(item, table[0])
        row, about = number * block, table + (1 + 4 * part)
        source = _pointer_like(target, parts[part]) + row * about[2]
        corner = target + (row * width + first + about[0])
        copy_block(corner, width, source, about[2], about[3], min(block, rows - row), about[1])


class _Batch(NamedTuple):
    """Arrays seen as matrices that stand side by side."""

    frame: tuple[Any, ...]  # what all must share: (dtype, the shape before the joined axis, the shape after it)
    length: int  # along the joined axis
    table: np.ndarray  # the count; then for each array its first column, its width and its two strides


_batches: dict[tuple[Any, ...], _Batch | None] = {}


def _plan_batch(arrays: Sequence[np.ndarray], dim: int, new_axis: bool) -> _Batch | None:
    frames, length, table = set(), 0, [len(arrays)]
    for array in arrays:
        if type(array) is not np.ndarray or not array.size or not -array.ndim - new_axis <= dim < array.ndim + new_axis:
            return None
        axis = dim % (array.ndim + new_axis)
        before, after = array.shape[:axis], array.shape[axis + (not new_axis) :]
        matrix = reshaped(array, (prod(before), -1))
        if matrix is None or matrix.shape[1] > _WIDEST_ROW:
            return None
        frames.add((array.dtype, before, after))
        table += [length * prod(after), matrix.shape[1], *(stride // array.itemsize for stride in matrix.strides)]
        length += 1 if new_axis else array.shape[axis]
    return _Batch(frames.pop(), length, np.array(table, np.int64)) if len(frames) == 1 else None


def joined(arrays: tuple[np.ndarray, ...], dim: int, new_axis: bool) -> np.ndarray | None:
    """The arrays concatenated, or stacked along a new axis, at a low cost for each.

    None unless they fit together and have one dtype and simple strides; the caller then copies them one by one.
    """
    batches: list[Any] = []
    length = 0
    for start in range(0, len(arrays), MAX_SLOTS):
        parts = arrays[start : start + MAX_SLOTS]
        key = dim, new_axis, layouts.key(parts)
        batch = _batches.get(key, ...)
        if batch is ...:
            if len(_batches) >= _MAX_PLANS:
                _batches.clear()
            batch = _batches[key] = _plan_batch(parts, dim, new_axis)
        if batch is None or (start and batch.frame != batches[0][0].frame):
            return None
        batches.append((batch, parts, length))
        length += batch.length
    dtype, before, after = batches[0][0].frame
    target, rows, inner = empty((*before, length, *after), dtype), prod(before), prod(after)
    block, run = ceil_div(_BLOCK_ELEMENTS, length * inner), _join[_MOVED_AS[dtype.itemsize]]
    for batch, parts, place in batches:
        items, cycles = ceil_div(rows, block) * len(parts), rows * batch.length * inner // 5
        run(items, cycles, target, place * inner, length * inner, rows, block, batch.table, parts)
    return target


@emitted
def _load_backwards(source: Pointer) -> Value:
    vector = (source + (1 - LANES)).load(LANES)
    return vector.shuffle(vector, range(LANES)[::-1])


@functools.cache
def _reversing_loop(itemsize: int) -> int:
    """A block loop that copies vectors from a source whose columns lie backwards, and otherwise single elements."""
    dtype = np.dtype(f"uint{8 * itemsize}")

    @emitted
    def operand(word: Value) -> Pointer:
        return Pointer.at(word, dtype)

    def reverse(rows: int, columns: int, operands: Longs, row_strides: Longs, column_strides: Longs) -> None:
        target_step, source_step = column_strides[0] // itemsize, column_strides[1] // itemsize
        for row in range(rows):
            target, source = operand(operands[0] + row * row_strides[0]), operand(operands[1] + row * row_strides[1])
            if columns >= LANES and target_step == 1 and source_step == -1:
                for column in range(0, columns, LANES):
                    place = min(column, columns - LANES)  # the last vector overlaps the one before
                    store(target + place, _load_backwards(source + -place))
            else:
                for column in range(columns):
                    target[column * target_step] = source[column * source_step]

    return address(reverse, dtype, dtype.name)


@functools.lru_cache(_MAX_PLANS)
def _plan_reversal(shape: Any, target_strides: Any, source_strides: Any, itemsize: int) -> Any:
    """None where the elementwise loop does as well."""
    *outer, rows, columns = merge_axes(shape, [target_strides, source_strides])
    if columns.size < min(rows.size, _SHORT_ROW):
        rows, columns = columns, rows
    elif columns.strides != (itemsize, -itemsize):
        return None
    return plan_walk(_reversing_loop(itemsize), [*outer, rows, columns])


def flip_into(target: np.ndarray, source: np.ndarray, axes: Sequence[int]) -> None:
    """Copy an array of the target's shape and dtype, with these axes reversed."""
    key: list[Any] = [slice(None)] * source.ndim
    for axis in axes:
        key[axis] = slice(None, None, -1)
    source = source[(*key, ...)]
    plan = _plan_reversal(target.shape, target.strides, source.strides, target.itemsize)
    if plan is None:
        copy_into(target, source)
    else:
        walker()(plan[0], target.size // 4, plan[1], (target, source))
