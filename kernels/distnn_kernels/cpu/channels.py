"""The channels-last layout, in which convolutions and pools keep arrays of shape (batch, channels, *space)."""

import functools

import numpy as np

from distnn_kernels.cpu.mapping import copy
from distnn_kernels.cpu.memory import empty
from distnn_kernels.layout import dense_strides

__all__ = ["channels_last"]


@functools.lru_cache(1024)
def _strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return dense_strides(shape, (0, *range(2, len(shape)), 1), itemsize)


def empty_channels_last(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return empty(shape, dtype, _strides(shape, dtype.itemsize))


@functools.lru_cache(1024)
def _better_strides(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, ...] | None:
    wanted = _strides(shape, itemsize)
    return None if all(size == 1 or own == stride for size, own, stride in zip(shape, strides, wanted)) else wanted


def channels_last(x: np.ndarray) -> np.ndarray:
    """`x` itself if it is dense and channels-last, or else such a copy."""
    wanted = _better_strides(x.shape, x.strides, x.itemsize)
    return x if wanted is None else copy(x, None, wanted)


def is_planar(x: np.ndarray) -> bool:
    """Whether neighbouring pixels lie closer in memory than neighbouring channels."""
    return x.flags.c_contiguous or 0 < x.strides[-1] < x.strides[1]
