"""Array memory. Large arrays are cut, 64-byte aligned, from segments that are kept: a page fault costs more than
most ops. Freed stretches merge with their neighbours, so the pages in use stay close to the peak demand.
"""

import bisect
import contextlib
import mmap
import os
import threading
import weakref
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from distnn_kernels.cpu.jit import Bytes, kernel
from distnn_kernels.cpu.jit.simd import clear

__all__ = ["empty", "zeros"]

_SMALL_BYTES = 1 << 16  # malloc recycles smaller blocks well
_PAGE_BYTES = 1 << 12
_SEGMENT_BITS = 30  # only the pages that get touched take up memory
_LARGEST_BYTES = 1 << (_SEGMENT_BITS - 1)  # a larger array gets its own mapping, which goes when it does
_STAGGER = 17 * 64  # arrays that start at the same place in a page fight over cache sets


class _Lease(weakref.ref):
    """Watches an array, which NumPy keeps alive for as long as any view of it."""

    __slots__ = ("size", "start")
    start: int
    size: int


def _map(size: int) -> mmap.mmap:
    try:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise RuntimeError(f"not enough memory: cannot allocate {size} bytes") from None
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


class _Arena:
    """A best-fit allocator. A place is a segment's number above an offset, with a spare bit to keep segments apart."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._segments: list[mmap.mmap] = []
        self._holes: list[tuple[int, int]] = []  # (size, start), sorted
        self._size_from: dict[int, int] = {}
        self._size_until: dict[int, int] = {}
        self._leases: dict[int, _Lease] = {}
        # An array can die at any moment, even inside `take`, so its callback only queues it.
        self._returned: list[_Lease] = []

    def take(self, size: int, shape: Sequence[int], dtype: np.dtype, strides: Any) -> np.ndarray:
        holes = self._holes
        with self.lock:
            while self._returned:
                self._merge(self._returned.pop())
            index = bisect.bisect_left(holes, (size,))
            if index == len(holes):
                self._grow(size)
            room, start = holes.pop(index)
            del self._size_from[start], self._size_until[start + room]
            if room > size:
                self._add_hole(start + size, room - size)
        segment, offset = divmod(start, 2 << _SEGMENT_BITS)
        array = np.ndarray(shape, dtype, self._segments[segment], offset, strides)
        lease = _Lease(array, self._returned.append)
        lease.start, lease.size = start, size
        self._leases[start] = lease
        return array

    def _add_hole(self, start: int, size: int) -> None:
        self._size_from[start] = self._size_until[start + size] = size
        bisect.insort(self._holes, (size, start))

    def _merge(self, lease: _Lease) -> None:
        start, end = lease.start, lease.start + lease.size
        del self._leases[start]
        if before := self._size_until.pop(start, 0):
            start -= before
            del self._size_from[start], self._holes[bisect.bisect_left(self._holes, (before, start))]
        if after := self._size_from.pop(end, 0):
            del self._size_until[end + after], self._holes[bisect.bisect_left(self._holes, (after, end))]
        self._add_hole(start, end + after - start)

    def _grow(self, least: int) -> None:
        try:
            segment = _map(1 << _SEGMENT_BITS)
        except RuntimeError:  # the address space is capped
            segment = _map(least)
        self._add_hole(len(self._segments) << (_SEGMENT_BITS + 1), len(segment))
        self._segments.append(segment)


_arena = _Arena()
os.register_at_fork(before=_arena.lock.acquire, after_in_parent=_arena.lock.release, after_in_child=_arena.lock.release)


def empty(shape: Sequence[int], dtype: np.dtype, strides: Sequence[int] | None = None) -> np.ndarray:
    """An uninitialised array. `strides`, in bytes, must describe a dense layout."""
    size = prod(shape) * dtype.itemsize
    if size < _SMALL_BYTES:
        return np.ndarray(shape, dtype, None, 0, strides)
    if size > _LARGEST_BYTES:
        return np.ndarray(shape, dtype, _map(size), 0, strides)
    return _arena.take(size + _STAGGER + -size % 64, shape, dtype, strides)


@kernel
def _clear_pages(start: int, stop: int, memory: Bytes, size: int) -> None:
    clear(memory + start * _PAGE_BYTES, min(stop * _PAGE_BYTES, size) - start * _PAGE_BYTES)


def zeros(shape: Sequence[int], dtype: np.dtype, strides: Sequence[int] | None = None) -> np.ndarray:
    size = prod(shape) * dtype.itemsize
    if size < _SMALL_BYTES and strides is None:
        return np.zeros(shape, dtype)
    array = empty(shape, dtype, strides)
    if size <= _LARGEST_BYTES:  # a new mapping is zero already
        _clear_pages["uint8"](-(-size // _PAGE_BYTES), size // 32, array, size)
    return array
