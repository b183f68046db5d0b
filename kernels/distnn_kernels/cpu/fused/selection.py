"""Ops that pick elements along an axis and say where they were: extremes, running extremes, and ranks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distnn_kernels.cpu.along_axis import AlongAxis, along_axis
from distnn_kernels.cpu.extremes import find_extremes
from distnn_kernels.cpu.jit import LANES, Bytes, Longs, Pointer, kernel
from distnn_kernels.cpu.jit.simd import clear, lane_numbers, lanes_below, load, store
from distnn_kernels.cpu.jit.threads import get_num_threads
from distnn_kernels.cpu.jit.values import INT64
from distnn_kernels.cpu.memory import empty
from distnn_kernels.cpu.sort_keys import (
    MOST_POSITIONS,
    any_lane,
    append_where,
    as_keys,
    as_positions,
    keys_of,
    sort_keys,
)
from distnn_kernels.fusion import Fused

_BYTE = np.dtype(np.uint8)
_SHARES_PER_THREAD = 4  # of the rows; each share has its own room to sort in
_ROOM_BYTES = 2 * (8 + 4)  # for a candidate: its key and its position, twice


@kernel
def _add_back(
    start: int, stop: int, target: Pointer, gradient: Pointer, indices: Longs, length: int, count: int, inner: int
) -> None:
    """target[outer, length, inner] gets gradient[outer, count, inner] at the indices; count or inner is one."""
    for outer in range(start, stop):
        block, first = target + outer * length * inner, outer * count * inner
        clear(block, length * inner)
        if inner == 1:
            # An index repeats only in an unbroken run, whose sum so stays in a register.
            total, previous = block[0], -1
            for step in range(first, first + count):
                total = total + gradient[step] if indices[step] == previous else gradient[step]
                previous = indices[step]
                block[previous] = total
        else:
            for column in range(inner):
                block[indices[first + column] * inner + column] = gradient[first + column]


class _Selection:
    """The op's last argument is `keepdim`. Backward reads a copy of the indices, so both results may change."""

    reads: tuple[int | str, ...] = ()

    def select(self, x: np.ndarray, *options: Any) -> tuple[AlongAxis, np.ndarray, np.ndarray]:
        """The plan, the values and the indices, which still have the axis."""
        raise NotImplementedError

    def forward(self, needs: Sequence[Any], /, *arguments: Any) -> tuple[Any, Any] | None:
        x, *options, keepdim = arguments
        if not (x.ndim and x.size) or max(x.shape) > MOST_POSITIONS:
            return None
        plan, values, indices = self.select(x, *options)
        kept = needs[0] and (plan, indices.copy("K"))
        return (values, indices) if keepdim else (values.squeeze(plan.axis), indices.squeeze(plan.axis)), kept

    def backward(self, gradient: Any, needs: Sequence[Any], kept: Any, /) -> Sequence[Any]:
        (plan, indices), upstream = kept, gradient[0]
        if upstream.ndim < len(plan.shape):
            upstream = upstream[(slice(None),) * plan.axis + (None,)]
        target, count = plan.empty(plan.length, upstream.dtype), upstream.shape[plan.axis]
        cycles = target.size // 8 + 2 * upstream.size
        _add_back[target.dtype](
            plan.outer, cycles, target, plan.dense(upstream), indices, plan.length, count, plan.inner
        )
        return (target,)


class ExtremeAlong(_Selection):
    def select(self, x: np.ndarray, *options: Any) -> tuple[AlongAxis, np.ndarray, np.ndarray]:
        name, axis = options
        plan = along_axis(x.shape, x.strides, axis)
        values = plan.empty(1, x.dtype)
        return plan, values, find_extremes(plan, x, name, values)


@kernel
def _running_extremes(
    start: int, stop: int, values: Pointer, indices: Longs, x: Pointer, length: int, smallest: bool
) -> None:
    for first in range(start * length, stop * length, length):
        best, place = x[first], 0
        for column in range(length):
            here = x[first + column]
            if here != here or (here <= best if smallest else here >= best):
                best, place = here, column
            values[first + column], indices[first + column] = best, place


class RunningExtreme(_Selection):
    def select(self, x: np.ndarray, *options: Any) -> tuple[AlongAxis, np.ndarray, np.ndarray]:
        name, axis = options
        plan = along_axis(x.shape, x.strides, axis, True)
        values, indices = plan.empty(plan.length, x.dtype), plan.empty(plan.length, INT64)
        _running_extremes[x.dtype](plan.outer, 2 * x.size, values, indices, plan.dense(x), plan.length, name == "min")
        return plan, values, indices


@kernel
def _ranks(
    start: int, stop: int, values: Pointer, indices: Longs, x: Pointer, rooms: Bytes, capacity: int,
    rows: int, shares: int, length: int, descending: bool, first: int, count: int,
) -> None:  # fmt: skip
    """Candidates gather in a room. When it fills they are sorted, and later ones must beat the last that is wanted."""
    room, wanted = rooms + start * capacity * _ROOM_BYTES, first + count
    keys, spare_keys = as_keys(room, x), as_keys(room + 8 * capacity, x)
    positions, spare_positions = as_positions(room + 16 * capacity), as_positions(room + 20 * capacity)
    for row in range(rows * start // shares, rows * stop // shares):
        source, filled, column = x + row * length, 0, 0
        while column < length and filled <= capacity - LANES:
            store(keys + column, keys_of(load(source + column, length - column), descending, not descending))
            store(positions + column, lane_numbers(column))
            column += LANES
            filled = min(column, length)
        sort_keys(keys, positions, spare_keys, spare_positions, filled)
        while column < length:
            filled, limit = wanted, keys[wanted - 1]
            while column < length and filled <= capacity - LANES:
                found = keys_of(load(source + column, length - column), descending, not descending)
                beats = (found < limit) & lanes_below(length - column)
                if any_lane(beats):
                    append_where(beats, keys + filled, found)
                    filled += append_where(beats, positions + filled, lane_numbers(column))
                column += LANES
            sort_keys(keys, positions, spare_keys, spare_positions, filled)
        for rank in range(count):
            place = indices[row * count + rank] = positions[first + rank]
            values[row * count + rank] = source[place]


class Ranked(_Selection):
    def select(self, x: np.ndarray, *options: Any) -> tuple[AlongAxis, np.ndarray, np.ndarray]:
        axis, descending, first, count = options
        plan = along_axis(x.shape, x.strides, axis, True)
        values, indices = plan.empty(count, x.dtype), plan.empty(count, INT64)
        shares = min(plan.outer, _SHARES_PER_THREAD * get_num_threads()) if count else 0
        capacity = (min(3 * (first + count) + LANES, plan.length) // LANES + 1) * LANES
        rooms, cycles = empty((shares * capacity * _ROOM_BYTES,), _BYTE), x.size // 4 + 30 * capacity * plan.outer
        _ranks[x.dtype](
            shares, cycles, values, indices, plan.dense(x), rooms, capacity,
            plan.outer, shares, plan.length, descending, first, count,
        )  # fmt: skip
        return plan, values, indices


KERNELS: dict[str, Fused] = {
    "extreme_along": ExtremeAlong(),
    "running_extreme": RunningExtreme(),
    "ranked": Ranked(),
}
