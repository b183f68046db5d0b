"""Arrays in memory that several processes can map."""

import mmap
import os
import weakref
from multiprocessing import reduction
from typing import Any

import numpy as np

from distnn_kernels.cpu.arrays import address

__all__ = ["is_shared", "open_shared", "shared_copy", "shared_handle"]


class _Block(mmap.mmap):
    """All of a file that has no name, and so goes when its last user does."""

    descriptor: int


def _mapped(descriptor: int) -> _Block:
    block = _Block(descriptor, 0)
    block.descriptor = descriptor
    weakref.finalize(block, os.close, descriptor)
    return block


def _received(file: Any) -> _Block:
    return _mapped(file.detach())


reduction.ForkingPickler.register(_Block, lambda block: (_received, (reduction.DupFd(block.descriptor),)))


def _block_of(array: Any) -> _Block | None:
    while array is not None and not isinstance(array, _Block):
        array = getattr(array, "base", None)
    return array


def is_shared(array: np.ndarray) -> bool:
    return _block_of(array) is not None


def shared_copy(array: np.ndarray) -> np.ndarray:
    """A contiguous copy that forked children share, and that `shared_handle` can send to any other process."""
    descriptor = os.memfd_create("distnn")
    os.ftruncate(descriptor, max(array.nbytes, 1))
    twin = np.ndarray(array.shape, array.dtype, _mapped(descriptor))
    twin[...] = array
    return twin


def shared_handle(array: np.ndarray) -> tuple[Any, ...]:
    """For `multiprocessing` to pickle, and one other process to pass to `open_shared`."""
    block: Any = _block_of(array)
    offset = address(array) - address(np.frombuffer(block, np.uint8)) if array.size else 0
    return block, array.shape, offset, array.strides


def open_shared(handle: tuple[Any, ...], dtype: np.dtype) -> np.ndarray:
    block, shape, offset, strides = handle
    return np.ndarray(shape, dtype, block, offset, strides)
