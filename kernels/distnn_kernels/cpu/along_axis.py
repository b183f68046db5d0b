"""See an array as [outer, length, inner] round one axis, in whatever order its axes lie in memory."""

import functools
from math import prod
from typing import NamedTuple

import numpy as np

from distnn_kernels.cpu.jit import LANES
from distnn_kernels.cpu.mapping import copy
from distnn_kernels.cpu.memory import empty
from distnn_kernels.layout import axis_order, ceil_div, dense_strides

BAND = 32 * LANES  # the columns whose running state a kernel keeps on its stack
BAND_BYTES = 8 * BAND

_Shape = tuple[int, ...]


@functools.lru_cache(4096)
def _layout(shape: _Shape, order: _Shape, axis: int, length: int, itemsize: int) -> tuple[_Shape, _Shape]:
    shape = (*shape[:axis], length, *shape[axis + 1 :])
    return shape, dense_strides(shape, order, itemsize)


class AlongAxis(NamedTuple):
    shape: _Shape
    order: _Shape
    axis: int
    outer: int
    length: int
    inner: int
    bands: int  # of at most `BAND` columns, over all of `outer`

    def empty(self, length: int, dtype: np.dtype) -> np.ndarray:
        """A new [outer, length, inner] array, with the logical axes."""
        shape, strides = _layout(self.shape, self.order, self.axis, length, dtype.itemsize)
        return empty(shape, dtype, strides)

    def dense(self, array: np.ndarray) -> np.ndarray:
        """The array, or a copy that lies in memory as `empty`'s do."""
        strides = _layout(self.shape, self.order, self.axis, array.shape[self.axis], array.itemsize)[1]
        if strides == array.strides or array.transpose(self.order).flags.c_contiguous:
            return array
        return copy(array, None, strides)


@functools.lru_cache(4096)
def along_axis(shape: _Shape, strides: _Shape, axis: int, innermost: bool = False) -> AlongAxis:
    """With `innermost`, the axis goes last in memory, and `inner` is one."""
    order = axis_order(shape, [strides])
    if innermost:
        order.append(order.pop(order.index(axis)))
    place = order.index(axis)
    outer, inner = (prod(shape[other] for other in run) for run in (order[:place], order[place + 1 :]))
    return AlongAxis(shape, tuple(order), axis, outer, shape[axis], inner, outer * ceil_div(inner, BAND))
