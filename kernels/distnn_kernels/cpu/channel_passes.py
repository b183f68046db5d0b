"""The two passes over memory that batch, group and instance norms make, both forward and backward.

One sums each channel; the other applies a linear map to each channel. They see an array as (sets, rows, width, inner).
Each set has statistics of its own. Rows and `inner` are summed over, and `width` runs over the channels. A contiguous
image has its pixels in `inner`; a channels-last one has them in `rows`, and may put several side by side in a row so
that rows fill whole vectors.
"""

import functools
from collections.abc import Callable
from math import prod
from typing import NamedTuple

import numpy as np

from distnn_kernels.cpu.arrangement import strides_agree
from distnn_kernels.cpu.centred_sums import STRETCH, narrowed, run_sums
from distnn_kernels.cpu.jit import LANES, Doubles, Pointer, Value, inline, kernel
from distnn_kernels.cpu.jit.simd import clear, load, null, splat, store, to_double
from distnn_kernels.layout import ceil_div, dense_strides

# The rows of a set's table of terms, (TERMS, width). The map is (x - centre) * slope + offset + upstream * gain.
CENTRE, SLOPE, OFFSET, GAIN, TERMS = range(5)

_TILE_ROWS = 8  # rows that share one load of a vector of terms
_BLOCK_ELEMENTS = 1 << 15
_LEAST_ROWS = 64


@inline
def _block_rows(strip: int, rows: int, block: int, blocks: int) -> tuple[int, int, int]:
    """A block's set, its first row and the row after its last, counted through all sets."""
    number = strip // blocks
    first = (strip - number * blocks) * block
    return number, number * rows + first, number * rows + min(first + block, rows)


@inline
def _term_vector(x: Pointer, terms: Doubles, left: int) -> Value:
    return narrowed(x, load(terms, left))


@kernel
def _column_sums(
    start: int, stop: int, partials: Doubles, x: Pointer, upstream: Pointer, terms: Doubles, rows: int, width: int,
    inner: int, block: int, blocks: int,
) -> None:  # fmt: skip
    """`partials` is (sets, blocks, 2, width): each block's `run_sums`. Without `terms`, the centres are zero."""
    for item in range(start, stop):
        number, first, last = _block_rows(item, rows, block, blocks)
        totals, table = partials + item * 2 * width, terms + number * TERMS * width
        clear(totals, 2 * width)
        for top in range(first, last, _TILE_ROWS):
            for column in range(0, width, LANES):
                left, out = width - column, totals + column
                sums = products = centres = splat(x, 0)
                if terms:
                    centres = _term_vector(x, table + (CENTRE * width + column), left)
                for row in range(top, min(top + _TILE_ROWS, last)):
                    at = row * width + column
                    deviation = load(x + at, left) - centres
                    factor = load(upstream + at, left) if upstream else deviation
                    sums += factor
                    products += factor * deviation
                store(out, load(out, left) + to_double(sums), left)
                store(out + width, load(out + width, left) + to_double(products), left)


@kernel
def _plane_sums(
    start: int, stop: int, partials: Doubles, x: Pointer, upstream: Pointer, terms: Doubles, rows: int, width: int,
    inner: int, block: int, blocks: int,
) -> None:  # fmt: skip
    for item in range(start, stop):
        strip, channel = item // width, item % width
        number, first, last = _block_rows(strip, rows, block, blocks)
        at, out = (first * width + channel) * inner, partials + (strip * 2 * width + channel)
        centre = terms[(number * TERMS + CENTRE) * width + channel] if terms else 0.0
        factors = upstream + at if upstream else upstream
        out[0], out[width] = run_sums(x + at, factors, null(x), centre, inner, last - first, width * inner)


@inline
def _map_vector(
    target: Pointer, x: Pointer, upstream: Pointer, at: int, left: int, centre: Value, slope: Value, offset: Value,
    gain: Value,
) -> None:  # fmt: skip
    """Either of `x` and `upstream` may be absent."""
    value = offset
    if x:
        value += (load(x + at, left) - centre) * slope
    if upstream:
        value += load(upstream + at, left) * gain
    store(target + at, value, left)


@kernel
def _column_map(
    start: int, stop: int, target: Pointer, x: Pointer, upstream: Pointer, terms: Doubles, rows: int, width: int,
    inner: int, block: int, blocks: int,
) -> None:  # fmt: skip
    for item in range(start, stop):
        number, first, last = _block_rows(item, rows, block, blocks)
        for top in range(first, last, _TILE_ROWS):
            for column in range(0, width, LANES):
                left, table = width - column, terms + (number * TERMS * width + column)
                centre, slope = (
                    _term_vector(x, table + CENTRE * width, left),
                    _term_vector(x, table + SLOPE * width, left),
                )
                offset, gain = (
                    _term_vector(x, table + OFFSET * width, left),
                    _term_vector(x, table + GAIN * width, left),
                )
                for row in range(top, min(top + _TILE_ROWS, last)):
                    _map_vector(target, x, upstream, row * width + column, left, centre, slope, offset, gain)


@kernel
def _plane_map(
    start: int, stop: int, target: Pointer, x: Pointer, upstream: Pointer, terms: Doubles, rows: int, width: int,
    inner: int, block: int, blocks: int,
) -> None:  # fmt: skip
    for item in range(start, stop):
        number, first, last = _block_rows(item // width, rows, block, blocks)
        channel = item % width
        table = terms + (number * TERMS * width + channel)
        centre, slope = splat(x, table[CENTRE * width]), splat(x, table[SLOPE * width])
        offset, gain = splat(x, table[OFFSET * width]), splat(x, table[GAIN * width])
        for row in range(first, last):
            for column in range(0, inner, LANES):
                at = (row * width + channel) * inner + column
                _map_vector(target, x, upstream, at, inner - column, centre, slope, offset, gain)


class Passes(NamedTuple):
    """`sums(partials, x, upstream, terms)` and `map(target, x, upstream, terms)`, for arrays with these `strides`."""

    strides: tuple[int, ...]
    sets: int
    channels: int
    count: int  # of a channel's elements in one set
    width: int
    blocks: int
    sums: Callable[..., None]
    map: Callable[..., None]


def _side_by_side(rows: int, channels: int) -> int:
    """How many pixels to put in one row."""
    pixels = 1
    while (pixels * channels % LANES or pixels * channels < 4 * LANES) and rows % (2 * pixels) == 0:
        if rows < 2 * pixels * _LEAST_ROWS:
            break
        pixels *= 2
    return pixels


@functools.lru_cache(1024)
def passes(shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype, per_sample: bool) -> Passes:
    """For (batch, channels, *), with statistics for each sample or over the batch. It must have a channel."""
    batch, channels, pixels = shape[0], shape[1], prod(shape[2:])
    last = dense_strides(shape, (0, *range(2, len(shape)), 1), dtype.itemsize)
    sets, rows = (batch, 1) if per_sample else (1, batch)
    count = rows * pixels
    if pixels <= 1 or strides_agree(shape, strides, last):
        together = _side_by_side(count, channels)
        wanted, rows, width, inner = last, count // together, together * channels, 1
        block = max(_BLOCK_ELEMENTS // width // _TILE_ROWS * _TILE_ROWS, _LEAST_ROWS)
        loops, items_a_block = (_column_sums, _column_map), 1
    else:
        wanted, width, inner = dense_strides(shape, range(len(shape)), dtype.itemsize), channels, pixels
        block = min(ceil_div(STRETCH // 2, pixels), 2 * _TILE_ROWS)
        loops, items_a_block = (_plane_sums, _plane_map), channels
    blocks = ceil_div(rows, block)
    items = sets * blocks * items_a_block
    cycles = prod(shape) // 3 + 20 * items

    def bound(loop: Callable[..., None]) -> Callable[..., None]:
        return lambda *arrays: loop(items, cycles, *arrays, rows, width, inner, block, blocks)

    return Passes(wanted, sets, channels, count, width, blocks, *[bound(loop[dtype]) for loop in loops])
