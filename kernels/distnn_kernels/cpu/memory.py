"""Array memory. Large arrays are 64-byte aligned and reuse freed blocks, since page faults cost more than most ops."""

import contextlib
import mmap
import weakref
from collections import defaultdict
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

_POOLED_BYTES = 1 << 16  # malloc recycles smaller blocks well
_HUGE_PAGE = 1 << 21
_SLACK = 1.25  # the pool holds at most this multiple of the most memory that was ever in use

_Block = tuple[mmap.mmap, int]


class _Lease(weakref.ref):
    """Watches an array, which NumPy keeps alive for as long as any view of it."""

    __slots__ = ("block", "size")
    block: _Block
    size: int


_free: defaultdict[int, list[_Block]] = defaultdict(list)
_leases: dict[int, _Lease] = {}
_held_bytes = _peak_bytes = _blocks_made = 0


def _release(lease: _Lease, leases: dict[int, _Lease] = _leases, free: Any = _free) -> None:
    # The defaults keep both tables reachable while the interpreter shuts down.
    del leases[id(lease)]
    free[lease.size].append(lease.block)


def empty(shape: Sequence[int], dtype: np.dtype, strides: Sequence[int] | None = None) -> np.ndarray:
    """An uninitialised array. `strides`, in bytes, must describe a dense layout."""
    size = prod(shape) * dtype.itemsize
    if size < _POOLED_BYTES:
        return np.empty(shape, dtype) if strides is None else np.ndarray(shape, dtype, None, 0, strides)
    step = 1 << (size.bit_length() - 4)  # eight size classes an octave
    size = -(-size // step) * step
    try:
        block = _free[size].pop()
    except IndexError:
        block = _new_block(size)
    array = np.ndarray(shape, dtype, *block, strides)
    lease = _Lease(array, _release)
    lease.block, lease.size = block, size
    _leases[id(lease)] = lease
    return array


def zeros(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    array = empty(shape, dtype)
    array.fill(0)
    return array


def _new_block(size: int) -> _Block:
    global _held_bytes, _peak_bytes, _blocks_made
    try:
        pages = mmap.mmap(-1, size + mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise RuntimeError(f"not enough memory: cannot allocate {size} bytes") from None
    if size >= _HUGE_PAGE:
        with contextlib.suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    idle = sorted(_free.items())
    _held_bytes += size
    _peak_bytes = max(_peak_bytes, _held_bytes - sum(other * len(blocks) for other, blocks in idle))
    for other, blocks in idle:
        with contextlib.suppress(IndexError):
            while _held_bytes > _SLACK * _peak_bytes:
                blocks.pop(0)
                _held_bytes -= other
    _blocks_made += 1
    # Arrays that start at the same place in a page fight over cache sets.
    return pages, _blocks_made * 17 * 64 % 4096
