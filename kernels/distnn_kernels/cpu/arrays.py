"""Views of NumPy arrays, and questions about where they lie."""

from collections.abc import Sequence

import numpy as np

__all__ = ["address", "from_host", "is_writable", "overlaps_partly", "reshaped", "restrided", "to_host"]


def reshaped(array: np.ndarray, shape: Sequence[int]) -> np.ndarray | None:
    """A view of another shape, or None if the strides allow none."""
    try:
        return array.reshape(shape, copy=False)  # type: ignore[call-overload, unused-ignore]
    except ValueError:
        return None


def restrided(array: np.ndarray, shape: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    """A view that starts where `array` does. The caller keeps it in bounds; strides are in bytes."""
    if array.flags.c_contiguous and array.size:
        return np.ndarray(shape, array.dtype, array, 0, strides)
    as_bits = array.view(f"u{array.itemsize}")  # as_strided cannot describe bfloat16
    return np.lib.stride_tricks.as_strided(as_bits, shape, strides).view(array.dtype)


def address(array: np.ndarray) -> int:
    return array.ctypes.data


def is_writable(array: np.ndarray) -> bool:
    return array.flags.writeable


def overlaps_partly(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether writing one element of `a` might change another element of `b`."""
    if not np.may_share_memory(a, b):
        return False
    return (a.shape, a.strides, a.itemsize, address(a)) != (b.shape, b.strides, b.itemsize, address(b))


def to_host(array: np.ndarray) -> np.ndarray:
    return array


def from_host(array: np.ndarray) -> np.ndarray:
    return array
