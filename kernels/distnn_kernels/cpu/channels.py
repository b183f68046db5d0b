"""The channels-last layout, in which convolutions and pools keep arrays of shape (batch, channels, *space)."""

import functools

import numpy as np

from distnn_kernels.cpu.mapping import copy
from distnn_kernels.cpu.memory import empty
from distnn_kernels.layout import dense_strides


@functools.lru_cache(1024)
def _strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return dense_strides(shape, (0, *range(2, len(shape)), 1), itemsize)


def empty_channels_last(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return empty(shape, dtype, _strides(shape, dtype.itemsize))


def channels_last(x: np.ndarray) -> np.ndarray:
    """`x` itself if it is dense and channels-last, or else such a copy."""
    wanted = _strides(x.shape, x.itemsize)
    if x.strides == wanted or all(size == 1 or own == stride for size, own, stride in zip(x.shape, x.strides, wanted)):
        return x
    return copy(x, None, wanted)


def is_planar(x: np.ndarray) -> bool:
    """Whether neighbouring pixels lie closer in memory than neighbouring channels."""
    return x.flags.c_contiguous or 0 < x.strides[-1] < x.strides[1]
