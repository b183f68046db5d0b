"""Copies between arrays whose fastest axes are short, as in a pixel shuffle, where blocks of two axes would be tiny."""

import functools
from math import prod

import numpy as np

from distnn_kernels.cpu.jit import Longs, Pointer, kernel
from distnn_kernels.cpu.mapping import copy_into
from distnn_kernels.cpu.walk import Axis, merge_axes

__all__ = ["interleave_into"]

_LONG_RUN = 16  # elements; the general copy moves these in vectors
_ROW = 256


@kernel
def _gather(start: int, stop: int, target: Pointer, source: Pointer, rows: Longs, columns: Longs, width: int) -> None:
    for item in range(start, stop):
        out, row = target + item * width, source + rows[item]
        for column in range(width):
            out[column] = row[columns[column]]


def _offsets(axes: list[Axis], itemsize: int) -> np.ndarray:
    steps = [np.arange(axis.size) * (axis.strides[1] // itemsize) for axis in axes]
    return functools.reduce(np.add.outer, steps, np.zeros(1, np.int64)).ravel()


@functools.lru_cache(64)
def _plan(shape: tuple[int, ...], strides: tuple[tuple[int, ...], ...], itemsize: int) -> tuple | None:
    axes = merge_axes(shape, strides)
    if not prod(shape) or (axes[-1].size >= _LONG_RUN and axes[-1].strides[1] == itemsize):
        return None
    split = len(axes) - 1
    while split and prod(axis.size for axis in axes[split:]) < _ROW:
        split -= 1
    return _gather[f"uint{8 * itemsize}"], _offsets(axes[:split], itemsize), _offsets(axes[split:], itemsize)


def interleave_into(target: np.ndarray, source: np.ndarray) -> None:
    """`copy_into` a dense target of the same shape and dtype."""
    plan = _plan(target.shape, (target.strides, source.strides), target.itemsize)
    if plan is None:
        copy_into(target, source)
    else:
        run, rows, columns = plan
        run(len(rows), target.size, target, source, rows, columns, len(columns))
