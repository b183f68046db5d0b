"""Rows of a table: one for each index, or reduced in bags without being gathered first."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distnn_kernels.cpu.jit import LANES, Ints, Longs, Pointer, inline, kernel
from distnn_kernels.cpu.jit.simd import clear, load, prefetch, splat, store, sum_lanes
from distnn_kernels.cpu.mapping import contiguous
from distnn_kernels.cpu.memory import empty
from distnn_kernels.cpu.precision import NATIVE_FLOATS
from distnn_kernels.formula import where
from distnn_kernels.fusion import Fused

_AHEAD = 12  # rows are fetched this many indices before their use
_BANDS = 8  # of the table's gradient; each costs a scan of the indices


@inline
def _add_row(target: Pointer, source: Pointer, factor: float, width: int, upcoming: Pointer) -> None:
    factors = splat(target, factor)
    for column in range(0, width, LANES):
        prefetch(upcoming + column)
        left = width - column
        store(target + column, load(target + column, left) + load(source + column, left) * factors, left)


@inline
def _share(indices: Longs, first: int, last: int, padding: int) -> float:
    count = 0
    for place in range(first, last):
        count += indices[place] != padding
    return 1 / max(count, 1)


@kernel
def _copy_rows(start: int, stop: int, out: Pointer, table: Pointer, indices: Longs, width: int) -> None:
    for place in range(start, stop):
        source, upcoming = table + indices[place] * width, table + indices[min(place + _AHEAD, stop - 1)] * width
        for column in range(0, width, LANES):
            prefetch(upcoming + column)
            store(out + (place * width + column), load(source + column, width - column), width - column)


@kernel
def _sum_bags(
    start: int, stop: int, out: Pointer, table: Pointer, factors: Pointer, indices: Longs, bounds: Longs, width: int,
    padding: int, averages: bool,
) -> None:  # fmt: skip
    clear(out + start * width, (stop - start) * width)
    for bag in range(start, stop):
        share = _share(indices, bounds[bag], bounds[bag + 1], padding) if averages else 1.0
        for place in range(bounds[bag], bounds[bag + 1]):
            if indices[place] != padding:
                upcoming = table + indices[min(place + _AHEAD, bounds[stop] - 1)] * width
                factor = factors[place] if factors else share
                _add_row(out + bag * width, table + indices[place] * width, factor, width, upcoming)


@kernel
def _spread_bags(
    start: int, stop: int, target: Pointer, rows: int, grad: Pointer, bags: int, factors: Pointer, indices: Longs,
    bounds: Longs, width: int, padding: int, averages: bool,
) -> None:  # fmt: skip
    """An item is a band of the table's rows, so that threads never meet and repeated rows add up in order.

    Without `bounds`, each index is a bag.
    """
    low, high = rows * start // _BANDS, rows * stop // _BANDS
    clear(target + low * width, (high - low) * width)
    for bag in range(bags):
        first, last = (bounds[bag], bounds[bag + 1]) if bounds else (bag, bag + 1)
        share = _share(indices, first, last, padding) if averages else 1.0
        for place in range(first, last):
            row = indices[place]
            if low <= row < high and row != padding:
                factor = factors[place] if factors else share
                _add_row(target + row * width, grad + bag * width, factor, width, grad + bag * width)


@kernel
def _factor_gradients(
    start: int, stop: int, target: Pointer, grad: Pointer, table: Pointer, indices: Longs, bounds: Longs, width: int,
    padding: int,
) -> None:  # fmt: skip
    for bag in range(start, stop):
        for place in range(bounds[bag], bounds[bag + 1]):
            total, row = splat(grad, 0), table + indices[place] * width
            for column in range(0, width if indices[place] != padding else 0, LANES):
                total += load(row + column, width - column) * load(grad + (bag * width + column), width - column)
            target[place] = sum_lanes(total)


@kernel
def _largest_in_bags(
    start: int, stop: int, out: Pointer, winners: Ints, table: Pointer, indices: Longs, bounds: Longs, width: int,
    padding: int,
) -> None:  # fmt: skip
    """`winners` get the row that each maximum came from, or -1 in an empty bag."""
    for bag in range(start, stop):
        for column in range(0, width, LANES):
            left, best, winner = width - column, splat(out, 0), splat(winners, -1)
            for place in range(bounds[bag], bounds[bag + 1]):
                if indices[place] != padding:
                    values = load(table + (indices[place] * width + column), left)
                    wins = (values > best) | (winner < 0)
                    best, winner = where(wins, values, best), where(wins, splat(winners, indices[place]), winner)
            store(out + (bag * width + column), best, left)
            store(winners + (bag * width + column), winner, left)


@kernel
def _reward_winners(
    start: int, stop: int, target: Pointer, rows: int, grad: Pointer, bags: int, winners: Ints, width: int
) -> None:
    low, high = rows * start // _BANDS, rows * stop // _BANDS
    clear(target + low * width, (high - low) * width)
    for bag in range(bags):
        for column in range(width):
            row = winners[bag * width + column]
            if low <= row < high:
                target[row * width + column] += grad[bag * width + column]


class Embedding:
    reads: tuple[int | str, ...] = (1,)

    def forward(self, needs: Sequence[Any], /, *arguments: Any) -> tuple[Any, Any] | None:
        table, indices, padding = arguments
        if table.dtype not in NATIVE_FLOATS or not table.flags.c_contiguous:
            return None
        indices, width = contiguous(indices), table.shape[1]
        result = empty((*indices.shape, width), table.dtype)
        _copy_rows[table.dtype](indices.size, indices.size * (width // 4 + 4), result, table, indices, width)
        return result, (table.shape, indices, -1 if padding is None else padding)

    def backward(self, gradient: Any, needs: Sequence[Any], kept: Any, /) -> Sequence[Any]:
        (rows, width), indices, padding = kept
        target = empty((rows, width), gradient.dtype)
        job = (_BANDS, (gradient.size + target.size) // 4, target, rows, contiguous(gradient), indices.size)
        _spread_bags[gradient.dtype](*job, None, indices, None, width, padding, False)
        return (target,)


class EmbeddingBag:
    def __init__(self, *reads: int | str) -> None:
        self.reads = reads

    def forward(self, needs: Sequence[Any], /, *arguments: Any) -> tuple[Any, Any] | None:
        table, factors, indices, bounds, padding, mode = arguments
        dtype, (rows, width), bags = table.dtype, table.shape, len(bounds) - 1
        if dtype not in NATIVE_FLOATS or rows >= 2**31 or not table.flags.c_contiguous:
            return None
        factors = None if factors is None else contiguous(factors)
        lookup = (contiguous(indices), contiguous(bounds), width, -1 if padding is None else padding)
        result, cycles, winners = empty((bags, width), dtype), indices.size * (width // 2 + 8), None
        if mode == "max":
            winners = empty((bags, width), np.dtype(np.int32))
            _largest_in_bags[dtype](bags, cycles, result, winners, table, *lookup)
        else:
            _sum_bags[dtype](bags, cycles, result, table, factors, *lookup, mode == "mean")
        return result, (table, factors, lookup, winners, mode == "mean", cycles)

    def backward(self, gradient: Any, needs: Sequence[Any], kept: Any, /) -> Sequence[Any]:
        table, factors, lookup, winners, averages, cycles = kept
        gradient, dtype, for_table, for_factors = contiguous(gradient), table.dtype, None, None
        if needs[0]:
            for_table = empty(table.shape, dtype)
            job = (_BANDS, cycles + table.size // 4, for_table, len(table), gradient, len(gradient))
            if winners is None:
                _spread_bags[dtype](*job, factors, *lookup, averages)
            else:
                _reward_winners[dtype](*job, winners, table.shape[1])
        if needs[1]:
            for_factors = np.zeros(factors.shape, dtype)  # indices past the last bag keep zero
            _factor_gradients[dtype](len(gradient), cycles, for_factors, gradient, table, *lookup)
        return for_table, for_factors


KERNELS: dict[str, Fused] = {
    "embedding": Embedding(),
    "embedding_bag": EmbeddingBag(1, 2, 3),
    "learned_embedding_bag": EmbeddingBag(0, 1, 2, 3),
}
