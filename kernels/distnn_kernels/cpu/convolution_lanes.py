"""Convolutions with too few filters a group to fill vectors, on a tile that multiplies lane by lane:

    c[row.c + j] = sum over blocks of  a[row.a + block.a + j] * b[block.b + j]

With many groups, as in a depthwise convolution, a lane is a group. Rows are pixels and blocks are taps; for the
weight gradient, the same two tables change places.
"""

from collections.abc import Callable
from math import prod

import numpy as np

from distnn_kernels.axis_maps import AxisMap
from distnn_kernels.cpu import convolution_direct as direct
from distnn_kernels.cpu.convolution_plan import Tables, plan_pixels
from distnn_kernels.cpu.convolution_task import Convolver, Correlator, Task
from distnn_kernels.cpu.jit import Longs, Pointer, Value, emitted, kernel, routine
from distnn_kernels.cpu.jit.simd import clear, null
from distnn_kernels.cpu.jit.values import Variable, either, loop, when
from distnn_kernels.cpu.mapping import copy
from distnn_kernels.cpu.memory import empty
from distnn_kernels.cpu.reduction import reduce
from distnn_kernels.cpu.resampling import resample_rows
from distnn_kernels.cpu.tile import _opaque, tile_lanes
from distnn_kernels.formula import where
from distnn_kernels.layout import ceil_div
from distnn_kernels.windows import Window

_HEIGHTS = (9, 6, 3)  # the taps of a 3x3 filter in the middle of an image, and at its edge
_STRETCH = 72  # pixels that all lanes, taps and filters go over while they are in the cache


@routine
def multiply_lanes(
    c: Pointer, columns: int, a: Pointer, b: Pointer, rows: Longs, row_count: int, blocks: Longs, block_count: int,
    bias: Pointer, accumulate: bool,
) -> None:  # fmt: skip
    """`rows` holds (a, c) pairs of offsets and `blocks` (a, b) pairs. Adds `bias[j]`, if given, or c, if asked."""
    _emit_lanes(c, columns, a, b, rows, row_count, blocks, block_count, bias, accumulate)


@emitted
def _emit_lanes(
    c: Pointer, columns: Value, a: Pointer, b: Pointer, rows: Pointer, row_count: Value, blocks: Pointer,
    block_count: Value, bias: Pointer, accumulate: Value,
) -> None:  # fmt: skip
    lanes = tile_lanes(c.dtype)

    def multiply(entries: list[Pointer], column: Value, count: Value | None) -> None:
        start = Variable(columns.constant(0, c.dtype, lanes))
        with when(bias.address() != 0):
            start.set((bias + column).load(lanes, count))
        sums, a_offsets = [Variable(start.get()) for _ in entries], [entry[0] for entry in entries]
        with loop(block_count) as block:
            left = _opaque(a + column + blocks[2 * block])
            right = (b + column + blocks[2 * block + 1]).load(lanes, count)
            for offset, total in zip(a_offsets, sums):
                total.set((left + offset).load(lanes, count) * right + total.get())
        places = [c + column + entry[1] for entry in entries]
        with when(accumulate != 0):
            for place, total in zip(places, sums):
                total.set(total.get() + place.load(lanes, count))
        for place, total in zip(places, sums):
            place.store(total.get(), count)

    done = Variable(row_count * 0)
    for height, next_height in zip(_HEIGHTS, (*_HEIGHTS[1:], 0)):
        with loop(row_count - next_height, done.get(), height) as first:
            # Rows past the end repeat the last one.
            entries = [rows + 2 * where(first + i < row_count, first + i, row_count - 1) for i in range(height)]
            with loop(columns, 0, lanes) as column, either(columns - column >= lanes) as (whole, ragged):
                with whole:
                    multiply(entries, column, None)
                with ragged:
                    multiply(entries, column, columns - column)
            done.set(first + height)


@kernel
def _sweep(
    start: int, stop: int, target: Pointer, source: Pointer, weights: Pointer, bias: Pointer, shares: int,
    slabs: Longs, regions: Longs, pairs: Longs, slab_count: int, images: int, batch: int,
    source_image: int, target_image: int, columns: int, filters: int, filter_size: int,
) -> None:  # fmt: skip
    """An item is one slab of one chunk; or, with `shares`, a share of them all, summed into its own `weights`."""
    places = (batch + images - 1) // images * slab_count
    for item in range(start, stop):
        first, last, own = item, item + 1, weights
        if shares:
            first, last, own = places * item // shares, places * last // shares, own + item * filters * filter_size
            clear(own, filters * filter_size)
        for place in range(first, last):
            chunk, slab_index = divmod(place, slab_count)
            slab, image = slabs + 4 * slab_index, chunk * images
            x, y = source + (image * source_image + slab[0]), target + (image * target_image + slab[1])
            for index in range(slab[2], slab[3]):
                region = regions + 5 * index
                count, taps = region[1] * min(images, batch - image), pairs + 2 * region[2]
                for pixel in range(0, count, _STRETCH):
                    pixels, length = pairs + 2 * (region[0] + pixel), min(_STRETCH, count - pixel)
                    for f in range(filters):
                        w, out = own + f * filter_size, y + f * columns
                        if shares:
                            multiply_lanes(w, columns, x, out, taps, region[3], pixels, length, null(w), True)
                        else:
                            offset = bias + f * columns if bias else bias
                            multiply_lanes(out, columns, x, w, pixels, length, taps, region[3], offset, False)


def _sweeper(
    task: Task, tables: Tables, columns: int, filters: int, filter_size: int
) -> tuple[int, Callable[..., None]]:
    """(the number of slabs of all chunks, run(items, target, source, weights, bias, shares))"""
    images, slabs, regions, pairs = tables
    plan = (
        slabs, regions, pairs, len(slabs), images, task.batch, task.source_image, task.target_image,
        columns, filters, filter_size,
    )  # fmt: skip
    sweep, cycles = _sweep[task.dtype], task.meetings * filters * ceil_div(columns, tile_lanes(task.dtype))
    return ceil_div(task.batch, images) * len(slabs), lambda items, *operands: sweep(items, cycles, *operands, *plan)


def _transposer(rows: int, columns: int) -> Callable[..., np.ndarray]:
    """Transposes the channels of each pixel, seen as (rows, columns), into a new array or a given one."""
    order = AxisMap.from_table(rows * columns, np.arange(rows * columns).reshape(rows, columns).T.ravel())

    def transpose(source: np.ndarray, target: np.ndarray | None = None) -> np.ndarray:
        if 1 in (rows, columns):
            return source
        target = empty((source.size,), source.dtype) if target is None else target
        resample_rows(target, source, order)
        return target

    return transpose


def _group_sweeper(task: Task) -> tuple[int, Callable[..., None]]:
    """Images are (..., channels of a group, groups), and weights (filters of a group, taps, channels, groups)."""
    channels = task.channels
    # A group's channels are then like one more spatial axis, which one window covers.
    across = (
        Window(1, channels, channels, 1, channels - 1, 1) if task.transposed else Window(channels, 1, channels, 1, 0, 1)
    )
    tables = plan_pixels(task._replace(windows=(*task.windows, across), channels=1), task.groups)
    return _sweeper(task, tables, task.groups, task.filters, task.taps * channels * task.groups)


def cost(task: Task) -> float:
    if task.groups == 1:
        return np.inf
    vectors = ceil_div(task.groups, tile_lanes(task.dtype))
    moved = task.source_image * (task.channels - 1) + task.target_image * (task.filters - 1)
    return 1.4 * task.meetings * task.channels * task.filters * vectors + task.batch * moved / tile_lanes(task.dtype)


def convolver(task: Task, threads: int) -> Convolver:
    (places, sweep), groups, filters = _group_sweeper(task), task.groups, task.filters
    groups_last, groups_first = _transposer(groups, task.channels), _transposer(filters, groups)

    def run(target: np.ndarray, source: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> None:
        weights, made = copy(task.matrices(weight).transpose(3, 1, 2, 0)), target
        if filters > 1:
            made = empty((target.size,), task.dtype)
            bias = None if bias is None else copy(bias.reshape(groups, filters).T)
        sweep(places, made, groups_last(source), weights, bias, 0)
        groups_first(made, target)

    return run


def correlator(task: Task, threads: int) -> Correlator:
    places, sweep = _group_sweeper(task)
    shares = min(places, threads)
    shape = (shares, task.filters, task.taps, task.channels, task.groups)
    by_channel, by_filter = _transposer(task.groups, task.channels), _transposer(task.groups, task.filters)

    def run(x: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        sums = empty(shape, task.dtype)
        sweep(shares, by_filter(gradient), by_channel(x), sums, None, shares)
        return copy((reduce(sums, "sum", (0,)) if shares > 1 else sums)[0].transpose(3, 0, 2, 1))

    return run


def _pointwise(task: Task) -> Task:
    windows = (Window(pixels := prod(task.source_space), pixels, 1, 1, 0, 1),)
    return task._replace(windows=windows, transposed=False, filters=task.taps * task.filters)


def tapwise_cost(task: Task) -> float:
    if task.groups > 1 or task.taps == 1 or task.filters >= tile_lanes(task.dtype):
        return np.inf
    products = _pointwise(task)
    return direct.cost(products) + 2 * task.meetings + task.batch * products.target_image / 2 + 30_000


def tapwise_convolver(task: Task, threads: int) -> Convolver:
    """For one group of few filters. The filters of all taps together do fill vectors: multiply each source pixel by
    them all, and then add up each target pixel's products.
    """
    pointwise, filters = _pointwise(task), task.filters
    multiply, ones = direct.convolver(pointwise, threads), np.ones(filters, task.dtype)
    adding = task._replace(channels=pointwise.filters)
    tables = plan_pixels(adding, 0, tap_shift=filters)
    places, sweep = _sweeper(adding, tables, filters, 1, 0)

    def run(target: np.ndarray, source: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> None:
        products = empty((task.batch, pointwise.target_image), task.dtype)
        multiply(products, source, copy(task.matrices(weight).transpose(0, 1, 3, 2)), None)
        sweep(places, target, products, ones, bias, 0)

    return run
