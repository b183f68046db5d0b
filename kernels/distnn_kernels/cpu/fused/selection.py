"""Ops that pick elements along an axis and say where they were: extremes, running extremes, and ranks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distnn_kernels.cpu.along_axis import AlongAxis, along_axis
from distnn_kernels.cpu.extremes import find_extremes
from distnn_kernels.cpu.fused.searching import WithoutGradient
from distnn_kernels.cpu.jit import LANES, Bytes, Longs, Pointer, kernel
from distnn_kernels.cpu.jit.simd import lane_numbers, lanes_below, load, store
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


class _Selection(WithoutGradient):
    """The op's last argument is `keepdim`."""

    def select(self, x: np.ndarray, *options: Any) -> tuple[AlongAxis, np.ndarray, np.ndarray]:
        """The plan, the values and the indices, which still have the axis."""
        raise NotImplementedError

    def forward(self, needs: Sequence[Any], /, *arguments: Any) -> tuple[Any, Any] | None:
        x, *options, keepdim = arguments
        if not (x.ndim and x.size) or max(x.shape) > MOST_POSITIONS:
            return None
        plan, values, indices = self.select(x, *options)
        return (values, indices) if keepdim else (values.squeeze(plan.axis), indices.squeeze(plan.axis)), None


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
        column = 0
        while column < length:  # a turn for each new extreme: few, and a branch is cheaper than a chain of selects
            best, place = x[first + column], column
            while True:
                values[first + column], indices[first + column] = best, place
                column += 1
                if column == length:
                    break
                here = x[first + column]
                if here != here or (here <= best if smallest else here >= best):
                    break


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
