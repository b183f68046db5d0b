"""Choose dense layouts for kernels that work along some axes, keeping an array's own wherever it will do."""

import functools
from math import prod
from typing import NamedTuple

import numpy as np

from distnn_kernels.cpu.mapping import copy
from distnn_kernels.layout import axis_order, dense_strides, is_dense

Shape = tuple[int, ...]


class Arrangement(NamedTuple):
    """With these strides, memory holds (outer, size, inner), where `size` spans the axes that were asked for."""

    strides: Shape
    outer: int
    size: int
    inner: int


@functools.lru_cache(1024)
def arrangement(shape: Shape, strides: Shape, itemsize: int, axes: Shape, innermost: bool) -> Arrangement:
    """Several axes must be `innermost`, which makes `inner` one. The array must not be empty."""
    order = axis_order(shape, [strides]) if is_dense(shape, strides, itemsize) else list(range(len(shape)))
    if innermost:
        order.sort(key=axes.__contains__)
    wanted, size = dense_strides(shape, order, itemsize), prod(shape[axis] for axis in axes)
    inner = 1 if innermost else wanted[axes[0]] // itemsize
    return Arrangement(wanted, prod(shape) // (size * inner), size, inner)


def strides_agree(shape: Shape, first: Shape, second: Shape) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(shape, first, second))


def laid_out(array: np.ndarray, strides: Shape, dtype: np.dtype) -> np.ndarray:
    """`array` itself if it has this dtype and these dense strides, or else such a copy."""
    if array.dtype == dtype and (array.strides == strides or strides_agree(array.shape, array.strides, strides)):
        return array
    return copy(array, dtype, strides)


def wide_vector(parameter: np.ndarray | None, dtype: np.dtype) -> np.ndarray | None:
    """A parameter of one axis, if there is one, dense and in the dtype that a kernel computes in."""
    return None if parameter is None else laid_out(parameter, (dtype.itemsize,), dtype)
