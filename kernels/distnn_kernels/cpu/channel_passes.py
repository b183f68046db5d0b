"""The two passes over memory that batch, group and instance norms make, both forward and backward.

One sums each channel, block by block; the other applies a linear map to each channel. A channels-last array is seen as
(sets, rows, width), where each set has statistics of its own, and a row holds as many pixels as fill whole vectors.
A contiguous one is seen as one set, (batch, channels, pixels).
"""

import functools
from collections.abc import Callable, Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from distnn_kernels.cpu.arrangement import strides_agree
from distnn_kernels.cpu.centred_sums import map_operands, map_run, map_vector, product_sums, square_sums
from distnn_kernels.cpu.jit import LANES, Doubles, Pointer, Value, emitted, inline, kernel
from distnn_kernels.cpu.jit.simd import clear, splat
from distnn_kernels.cpu.jit.values import Variable, loop, when
from distnn_kernels.cpu.runs import STRETCH, accumulate, narrowed, optional, vectors
from distnn_kernels.formula import maximum, minimum
from distnn_kernels.layout import ceil_div, dense_strides

# The rows of a set's table of terms, (TERMS, width); see `map_vector`.
CENTRE, SLOPE, OFFSET, GAIN, TERMS = range(5)

_TILE_ROWS = 8  # rows that share one load of a vector of terms
_BLOCK_ELEMENTS = 1 << 15
_LEAST_ROWS = 64
_LEAST_AHEAD = 1024  # elements


def _tiles(first: Value, last: Value, width: Value) -> Iterator[tuple[Value, Value, Value | None, Value]]:
    """(top, column, count, rows): one vector's worth of columns, in some rows from `top`. The last row may be short."""
    rows = (last - first) / width
    with loop(rows, 0, _TILE_ROWS) as row:
        for column, count in vectors(width):
            yield first + row * width, column, count, minimum(rows - row, _TILE_ROWS)
    top = first + rows * width
    with loop(last - top, 0, LANES) as column:
        yield top, column, last - top - column, rows.constant(1)


def _down_tile(top: Value, column: Value, rows: Value, width: Value, *arrays: Pointer | None) -> Iterator[Value]:
    """Each row's offset. It also fetches a later tile, in memory order, as the processor would not."""
    ahead = top + maximum(width * _TILE_ROWS, _LEAST_AHEAD) + column * _TILE_ROWS
    with loop(rows) as row:
        for array in filter(None, arrays):
            (array + (ahead + row * LANES)).prefetch()
        yield top + column + row * width


@emitted
def _sum_columns(
    totals: Pointer, x: Pointer, upstream: Pointer, centres: Pointer, first: Value, last: Value, width: Value
) -> None:
    for gradient in optional(upstream):
        for top, column, count, rows in _tiles(first, last, width):
            centre, sums, products = (Variable(splat(x, width * 0)) for _ in range(3))
            with when(centres.address() != 0):
                centre.set(narrowed(x, (centres + column).load(LANES, count)))
            for at in _down_tile(top, column, rows, width, x, gradient):
                deviation = (x + at).load(LANES, count) - centre.get()
                factor = deviation if gradient is None else (gradient + at).load(LANES, count)
                sums.set(sums.get() + factor)
                products.set(factor.multiply_add(deviation, products.get()))
            accumulate(totals + column, sums.get(), count)
            accumulate(totals + (width + column), products.get(), count)


@emitted
def _map_columns(
    target: Pointer, x: Pointer, upstream: Pointer, table: Pointer, first: Value, last: Value, width: Value
) -> None:
    for source, gradient in map_operands(x, upstream):
        for top, column, count, rows in _tiles(first, last, width):
            terms = [narrowed(x, (table + (row * width + column)).load(LANES, count)) for row in range(TERMS)]
            for at in _down_tile(top, column, rows, width, source, gradient, target):
                map_vector(target, source, gradient, at, count, terms)


@inline
def _block_span(item: int, length: int, block: int, blocks: int) -> tuple[int, int, int]:
    """A block's set, its first element and the one after its last."""
    number = item // blocks
    first = (item - number * blocks) * block
    return number, number * length + first, number * length + min(first + block, length)


@kernel
def _column_sums(
    start: int, stop: int, partials: Doubles, x: Pointer, upstream: Pointer, terms: Doubles, length: int, width: int,
    block: int, blocks: int,
) -> None:  # fmt: skip
    """A set has `length` elements and a block `block`. Without `terms`, the centres are zero."""
    for item in range(start, stop):
        number, first, last = _block_span(item, length, block, blocks)
        totals, centres = partials + item * 2 * width, terms + (number * TERMS + CENTRE) * width if terms else terms
        clear(totals, 2 * width)
        _sum_columns(totals, x, upstream, centres, first, last, width)


@kernel
def _column_map(
    start: int, stop: int, target: Pointer, x: Pointer, upstream: Pointer, terms: Doubles, length: int, width: int,
    block: int, blocks: int,
) -> None:  # fmt: skip
    for item in range(start, stop):
        number, first, last = _block_span(item, length, block, blocks)
        _map_columns(target, x, upstream, terms + number * TERMS * width, first, last, width)


@kernel
def _plane_sums(
    start: int, stop: int, partials: Doubles, x: Pointer, upstream: Pointer, terms: Doubles, batch: int, channels: int,
    block: int, pixels: int,
) -> None:  # fmt: skip
    """An item is one channel of `block` samples."""
    for item in range(start, stop):
        number, channel = item // channels, item % channels
        at, samples = (number * block * channels + channel) * pixels, min(block, batch - number * block)
        out, centre = partials + (number * 2 * channels + channel), terms[CENTRE * channels + channel] if terms else 0.0
        if upstream:
            out[0], out[channels] = product_sums(x + at, upstream + at, centre, pixels, samples, channels * pixels)
        else:
            out[0], out[channels] = square_sums(x + at, centre, pixels, samples, channels * pixels)


@kernel
def _plane_map(
    start: int, stop: int, target: Pointer, x: Pointer, upstream: Pointer, terms: Doubles, batch: int, channels: int,
    block: int, pixels: int,
) -> None:  # fmt: skip
    for item in range(start, stop):
        first, channel = item // channels * block, item % channels
        centre, slope = terms[CENTRE * channels + channel], terms[SLOPE * channels + channel]
        offset, gain = terms[OFFSET * channels + channel], terms[GAIN * channels + channel]
        for sample in range(first, min(first + block, batch)):
            map_run(target, x, upstream, (sample * channels + channel) * pixels, pixels, centre, slope, offset, gain)


class Passes(NamedTuple):
    """`sums(partials, x, upstream, terms)` and `map(target, x, upstream, terms)`, for arrays with these `strides`.

    `partials` is (sets, blocks, 2, width): each block's `square_sums`, or with `upstream` its `product_sums`.
    """

    strides: tuple[int, ...]
    sets: int
    channels: int
    length: int  # how many elements a channel has in one set
    width: int
    blocks: int
    sums: Callable[..., None]
    map: Callable[..., None]


def _side_by_side(count: int, channels: int) -> int:
    """How many of `count` pixels to put in one row. More cost more in the tables."""
    pixels = 1
    while (pixels * channels % LANES or pixels * channels < 4 * LANES) and count >= 2 * pixels * _LEAST_ROWS:
        pixels *= 2
    return pixels


def _channels_last_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return dense_strides(shape, (0, *range(2, len(shape)), 1), itemsize)


@functools.lru_cache(1024)
def has_planes(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> bool:
    """Whether (batch, channels, *) is better served as a contiguous array than as a channels-last one."""
    return prod(shape[2:]) > 1 and not strides_agree(shape, strides, _channels_last_strides(shape, itemsize))


@functools.lru_cache(1024)
def passes(shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype, per_sample: bool) -> Passes:
    """For (batch, channels, *), with statistics for each sample or over the batch. It must have a channel."""
    batch, channels, pixels = shape[0], shape[1], prod(shape[2:])
    sets, count = (batch, pixels) if per_sample else (1, batch * pixels)
    if has_planes(shape, strides, dtype.itemsize) and not per_sample:
        wanted, width = dense_strides(shape, range(len(shape)), dtype.itemsize), channels
        block = min(ceil_div(STRETCH // 2, pixels), 2 * _TILE_ROWS)
        blocks = ceil_div(batch, block)
        loops, items, sizes = (_plane_sums, _plane_map), blocks * channels, (batch, channels, block, pixels)
    else:
        wanted, width = _channels_last_strides(shape, dtype.itemsize), _side_by_side(count, channels) * channels
        block = max(_BLOCK_ELEMENTS // width // _TILE_ROWS * _TILE_ROWS, _LEAST_ROWS) * width
        blocks = ceil_div(count * channels, block)
        loops, items, sizes = (_column_sums, _column_map), sets * blocks, (count * channels, width, block, blocks)
    cycles = prod(shape) // 3 + 20 * items

    def bound(loop: Callable[..., None]) -> Callable[..., None]:
        return lambda *arrays: loop(items, cycles, *arrays, *sizes)

    return Passes(wanted, sets, channels, count, width, blocks, *[bound(loop[dtype]) for loop in loops])
