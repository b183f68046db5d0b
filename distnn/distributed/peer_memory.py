"""All-reduce by reading the other ranks' arrays where they lie.

Staging rewrites lines that another core has just read, which is slow where cores share no cache. Large arrays avoid
that this way, if the system lets a process read its siblings' memory.
"""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from distnn.core.placement import even_shares
from distnn_kernels import cpu
from distnn_kernels.cpu.combining import combine

_PIECE_BYTES = 1 << 19
_MOST_A_READ = 1 << 30
_Span = ctypes.c_size_t * 2

Places = Sequence[Sequence[int]]  # for each rank, its process and its array's address


@functools.cache
def _reader() -> Any:
    """Looked up on first use: only Linux has it, and only there do ranks share memory."""
    read = ctypes.CDLL(None).process_vm_readv
    read.argtypes = ctypes.c_int, _Span, ctypes.c_ulong, _Span, ctypes.c_ulong, ctypes.c_ulong
    read.restype = ctypes.c_ssize_t
    return read


def read_into(target: np.ndarray, pid: int, address: int) -> bool:
    """Whether all of the contiguous `target` could be filled."""
    for start in range(0, target.nbytes, _MOST_A_READ):
        size = min(_MOST_A_READ, target.nbytes - start)
        if _reader()(pid, _Span(target.ctypes.data + start, size), 1, _Span(address + start, size), 1, 0) != size:
            return False
    return True


def reduce_own_part(flat: np.ndarray, op: int, places: Places, rank: int) -> bool:
    part, step = even_shares(flat.size, len(places))[rank], _PIECE_BYTES // flat.itemsize
    scratch = cpu.empty((len(places), step), flat.dtype)
    for start in part[::step]:
        own = flat[start : min(start + step, part.stop)]
        sources = [own if peer == rank else row[: own.size] for peer, row in enumerate(scratch)]
        for source, (pid, address) in zip(sources, places):
            if source is not own and not read_into(source, pid, address + start * flat.itemsize):
                return False
        combine(op, sources, own)
    return True


def collect_other_parts(flat: np.ndarray, places: Places, rank: int) -> bool:
    return all(
        peer == rank or read_into(flat[part.start : part.stop], pid, address + part.start * flat.itemsize)
        for peer, (part, (pid, address)) in enumerate(zip(even_shares(flat.size, len(places)), places))
    )
