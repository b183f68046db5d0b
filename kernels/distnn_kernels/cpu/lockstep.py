"""Collectives among processes that map one block of memory. Linux only: waiting uses a futex.

A collective is a series of phases with a barrier after each but the last. Every rank has two rows of staging memory.
In a phase it writes one of its own and reads the others' rows of the phase before, so one barrier a phase is enough,
and data moves in pieces that stay in cache. The first barrier also compares the ranks' keys, before any result is
written. A wait that lasts returns to Python, and the same call made again carries on.
"""

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from distnn_kernels.cpu.combining import python_entry
from distnn_kernels.cpu.jit import Bytes, Longs, Pointer, Value, emitted, host, inline
from distnn_kernels.cpu.jit.compiler import call
from distnn_kernels.cpu.jit.simd import address_of, scratch
from distnn_kernels.cpu.jit.threads import atomic_add, atomic_read, relax
from distnn_kernels.cpu.jit.values import I32, I64, INT64, call_function

# SMALL is an all-reduce with one barrier, in which every rank does all the arithmetic. IN_PLACE is one on arrays that
# are themselves shared, `argument` bytes apart. For BROADCAST, `argument` is the root.
SMALL, IN_PLACE, ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER, BROADCAST = range(6)
DONE, KEYS_DIFFER = 0, -1  # any other status is the phase that is waiting
SMALL_BYTES = 1 << 13

_ROW_BYTES = 1 << 18
_SLEEP_NANOSECONDS = 50_000_000
_SPINS, _SPINS_IF_CROWDED = 1 << 15, 1 << 5
_FUTEX = 98 if host.IS_ARM else 202
_FUTEX_WAIT, _FUTEX_WAKE = 0, 1

# The shared words. Those that different ranks write lie 128 bytes apart.
_LINE = 16
_ARRIVALS, _SLEEPERS = 0, 1
_SEATS = _LINE  # one line a rank:
_BARRIERS, _KEYS = 0, 1
# A rank's own words.
_STATUS, _RANK, _RANKS, _PIECE, _ROWS, _CROWDED, _TABLE = range(7)


@emitted
def _futex(word: Pointer, action: Value, number: Value, timeout: Pointer) -> None:
    arguments = [I64(_FUTEX), word.address().code, action.code, number.code, timeout.address().code]
    signature = ir.FunctionType(I64, [I64], var_arg=True)
    word.builder.call(cgutils.get_or_insert_function(word.builder.module, signature, "syscall"), arguments)


@emitted
def _offer_core(anchor: Value) -> None:
    call_function(anchor.builder, "sched_yield", I32, [])


@emitted
def _move(target: Value, source: Value, size: Value) -> None:
    pointers = [Pointer.at(address, INT64).code for address in (target, source)]
    call_function(size.builder, "llvm.memmove.p0.p0.i64", ir.VoidType(), [*pointers, size.code, cgutils.false_bit])


@inline
def _all_arrived(shared: Longs, arrivals: int, crowded: int, pause: Longs) -> bool:
    for spins in range(_SPINS_IF_CROWDED if crowded else _SPINS):
        if atomic_read(shared + _ARRIVALS) >= arrivals:
            return True
        if crowded:
            _offer_core(spins)
        else:
            relax(spins)
    atomic_add(shared + _SLEEPERS, 1)
    seen = atomic_read(shared + _ARRIVALS)
    if seen < arrivals:
        _futex(shared + _ARRIVALS, _FUTEX_WAIT, seen, pause)
    atomic_add(shared + _SLEEPERS, -1)
    return atomic_read(shared + _ARRIVALS) >= arrivals


def _advance(
    own: Longs,
    shared: Longs,
    key: int,
    mode: int,
    source_array: Bytes,
    target_array: Bytes,
    size: int,
    combiner: int,
    op: int,
    argument: int,
) -> None:
    """`size` is the larger array's, in bytes. It is cut into a part for each rank, and parts into pieces."""
    rank, ranks, piece, phase, table = own[_RANK], own[_RANKS], own[_PIECE], max(own[_STATUS], 0), own + _TABLE
    source, target = address_of(source_array), address_of(target_array)
    row, seat = piece * ranks, shared + (_SEATS + _LINE * rank)
    pause = scratch(own, 16)
    pause[0], pause[1] = 0, _SLEEP_NANOSECONDS
    part = (size + 64 * ranks - 1) // (64 * ranks) * 64 if mode <= ALL_REDUCE else size // ranks
    if mode == BROADCAST:
        part, piece = size, row
    lag = 2 if mode == ALL_REDUCE else 1  # phases from a piece's first move to its last
    last = 1 if mode == SMALL else 2 if mode == IN_PLACE else max(part - 1, 0) // piece + lag
    while True:
        barriers = seat[_BARRIERS]
        now, before = barriers & 1, ~barriers & 1
        if phase == 0:
            seat[_KEYS + now] = key
        elif not _all_arrived(shared, barriers * ranks, own[_CROWDED], pause):
            own[_STATUS] = phase
            return
        elif phase == 1:
            for peer in range(ranks):
                if shared[_SEATS + _LINE * peer + _KEYS + before] != key:
                    own[_STATUS] = KEYS_DIFFER
                    return
        mine, theirs = own[_ROWS] + (now * ranks + rank) * row, own[_ROWS] + before * ranks * row
        start = phase * piece
        length = min(piece, part - start)

        # Stage this phase's pieces.
        if mode == SMALL:
            _move(mine, source, size if phase == 0 else 0)
        elif mode == ALL_GATHER or (mode == BROADCAST and rank == argument):
            _move(mine, source + start, max(length, 0))
        elif mode == ALL_REDUCE or mode == REDUCE_SCATTER:  # noqa: SIM109 (a tuple compiles slowly)
            for peer in range(ranks):
                if peer != rank:
                    offset = peer * part + start
                    _move(mine + peer * piece, source + offset, max(min(length, size - offset), 0))

        # Reduce what was staged in the phase before.
        if phase > 0 and mode <= REDUCE_SCATTER:
            offset, targets = rank * part + start - piece, 1
            length = min(piece, part - start + piece, size - offset)
            for peer in range(ranks):
                table[peer] = theirs + peer * row + (0 if mode == SMALL else rank * piece)
            if mode == SMALL:
                table[ranks], length = target, size
            elif mode == IN_PLACE:
                for peer in range(ranks):
                    table[peer] = table[ranks + peer] = source + offset + (peer - rank) * argument
                targets, length = ranks, min(part, size - offset) if phase == 1 else 0
            elif mode == ALL_REDUCE:
                table[rank], table[ranks], table[ranks + 1] = source + offset, target + offset, mine + rank * piece
                targets = 2
            else:
                table[rank], table[ranks] = source + offset, target + start - piece
            if length > 0:
                call(combiner, table, op, table, ranks, targets, length)

        # Collect finished pieces.
        start -= lag * piece
        length = min(piece, part - start)
        if phase >= lag and mode == BROADCAST:
            _move(target + start, theirs + argument * row, 0 if rank == argument else length)
        elif phase >= lag and (mode == ALL_REDUCE or mode == ALL_GATHER):  # noqa: SIM109
            for peer in range(ranks):
                if peer != rank or mode == ALL_GATHER:
                    offset, box = peer * part + start, theirs + peer * row + (peer * piece if mode == ALL_REDUCE else 0)
                    _move(target + offset, box, max(min(length, size - offset), 0))

        if phase == last:
            own[_STATUS] = DONE
            return
        phase += 1
        seat[_BARRIERS] = barriers + 1
        if atomic_add(shared + _ARRIVALS, 1) + 1 == (barriers + 1) * ranks and atomic_read(shared + _SLEEPERS):
            _futex(shared + _ARRIVALS, _FUTEX_WAKE, ranks, pause)


def _layout(ranks: int) -> tuple[int, int]:
    """The bytes of the shared words, and of one piece."""
    return -(-8 * (_SEATS + _LINE * ranks) // 4096) * 4096, max(_ROW_BYTES // ranks // 64 * 64, SMALL_BYTES)


def shared_bytes(ranks: int) -> int:
    words, piece = _layout(ranks)
    return words + 2 * ranks * ranks * piece


class Lockstep:
    """One rank's handle on `memory`: `shared_bytes(ranks)` bytes, at first all zero.

    Call `advance(own, shared, ...)`, with the rest of `_advance`'s arguments, until `status[0]` is no phase.
    """

    def __init__(self, memory: np.ndarray, rank: int, ranks: int, crowded: bool) -> None:
        words, piece = _layout(ranks)
        self.shared, self.own = memory[:words].view(np.int64), np.zeros(_TABLE + 2 * ranks + 2, np.int64)
        self.own[_RANK:_TABLE] = rank, ranks, piece, memory.ctypes.data + words, crowded
        self.advance, self.status = python_entry(_advance), self.own.data

    def absent(self) -> list[int]:
        """The ranks that have not reached this one's barrier."""
        barriers = self.shared[_SEATS + _BARRIERS :: _LINE][: self.own[_RANKS]].copy()
        return np.flatnonzero(barriers < barriers[self.own[_RANK]]).tolist()
