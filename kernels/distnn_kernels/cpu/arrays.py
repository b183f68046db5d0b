"""Views of NumPy arrays, and questions about where they lie."""

import types
from collections.abc import Sequence

import numpy as np

__all__ = [
    "address",
    "coincide",
    "counterpart",
    "from_host",
    "is_writable",
    "memory_of",
    "overlaps_partly",
    "reshaped",
    "restrided",
    "spanned",
    "to_host",
]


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


def spanned(array: np.ndarray) -> np.ndarray:
    """A vector over all the memory from an array's first element to its last."""
    reach = sum((size - 1) * stride for size, stride in zip(array.shape, array.strides))
    return restrided(array, (reach // array.itemsize + 1 if array.size else 0,), (array.itemsize,))


def counterpart(array: np.ndarray, original: np.ndarray, twin: np.ndarray) -> np.ndarray | None:
    """The view that is to the vector `twin` what `array` is to `original`, or None if it lies outside."""
    offset = address(array) - address(original)
    if offset < 0 or offset + spanned(array).nbytes > original.nbytes:
        return None
    return np.ndarray(array.shape, array.dtype, twin, offset, array.strides)


def standalone(array: np.ndarray, writable: bool = False) -> np.ndarray:
    """A view for which `memory_of` finds no more memory than it spans itself. It can be made `writable`."""
    interface = array.view(f"u{array.itemsize}").__array_interface__
    interface["data"] = address(array), not (writable or array.flags.writeable)
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=array)).view(array.dtype)


def memory_of(array: np.ndarray) -> tuple[np.ndarray, int]:
    """(a vector over the whole allocation that an array lies in, the array's offset there)"""
    root = owner = array
    while (owner := getattr(owner, "base", None)) is not None:  # type: ignore[assignment]
        if isinstance(owner, np.ndarray):
            root = owner
    offset, misalignment = divmod(address(array) - address(root), array.itemsize)
    memory = spanned(root).view(np.uint8)[misalignment:]
    return memory[: memory.size - memory.size % array.itemsize].view(array.dtype), offset


def is_writable(array: np.ndarray) -> bool:
    return array.flags.writeable


def coincide(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two arrays have each element in the same memory."""
    return a is b or ((a.shape, a.strides, a.itemsize) == (b.shape, b.strides, b.itemsize) and address(a) == address(b))


def overlaps_partly(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether writing one element of `a` might change another element of `b`."""
    return np.may_share_memory(a, b) and not coincide(a, b)


def to_host(array: np.ndarray) -> np.ndarray:
    return array


def from_host(array: np.ndarray) -> np.ndarray:
    return array
