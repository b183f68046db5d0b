"""Convolution on the register tile, straight from its definition. It serves every task."""

from math import gcd, prod
from typing import Any

import numpy as np

from distnn_kernels.cpu.channels import empty_channels_last
from distnn_kernels.cpu.convolution_plan import plan_pixels, plan_taps
from distnn_kernels.cpu.convolution_task import Convolver, Correlator, Task, weight_packer
from distnn_kernels.cpu.jit import Longs, Pointer, kernel
from distnn_kernels.cpu.jit.simd import clear, item_size, null
from distnn_kernels.cpu.mapping import copy, copy_into
from distnn_kernels.cpu.memory import empty
from distnn_kernels.cpu.reduction import reduce
from distnn_kernels.cpu.tile import multiply_cycles, multiply_panel, panel_width, tile_lanes
from distnn_kernels.cpu.transpose import copy_block
from distnn_kernels.layout import ceil_div

_PASS_BYTES = 256 << 10  # of weights, swept over all rows before the next ones
_FEW_CHANNELS = 16  # a tap with fewer cannot fill tiles alone


@kernel
def _sweep_pixels(
    start: int, stop: int, target: Pointer, source: Pointer, weights: Pointer, bias: Pointer,
    slabs: Longs, regions: Longs, pairs: Longs, slab_count: int, images: int, batch: int,
    source_image: int, target_image: int, groups: int, channels: int, filters: int, width: int, panel_size: int,
) -> None:  # fmt: skip
    """An item is one panel of filters of one group, over one slab of one chunk. Channels and filters are a group's."""
    panels = (filters + width - 1) // width
    for item in range(start, stop):
        place, packed = divmod(item, groups * panels)
        group, panel = divmod(packed, panels)
        chunk, slab_index = divmod(place, slab_count)
        slab, image, column = slabs + 4 * slab_index, chunk * images, group * filters + panel * width
        a = source + (image * source_image + slab[0] + group * channels)
        c = target + (image * target_image + slab[1] + column)
        for index in range(slab[2], slab[3]):
            region = regions + 5 * index
            rows, blocks, depth = region[1] * min(images, batch - image), region[3], region[4]
            step = max(1, _PASS_BYTES // max(1, depth * width * item_size(c)))
            for block in range(0, max(blocks, 1), step):
                multiply_panel(
                    c, min(width, filters - panel * width), a, 1, weights + packed * panel_size, width,
                    pairs + 2 * region[0], rows, pairs + 2 * (region[2] + block), min(step, blocks - block), depth,
                    bias + column if bias and block == 0 else null(bias), block > 0,
                )  # fmt: skip


@kernel
def _sweep_taps(
    start: int, stop: int, sums: Pointer, source: Pointer, gradient: Pointer, room: Pointer,
    slabs: Longs, regions: Longs, pairs: Longs, slab_count: int, images: int, batch: int,
    source_image: int, pixel_step: int, pixels: int, slab_pixels: int, groups: int, channels: int, filters: int,
    width: int, rows: int, shares: int, bands: int,
) -> None:  # fmt: skip
    """An item is one band of the groups' panels, summed over one share of the slabs into that share's `sums`.

    It packs each slab of each panel of the gradient into its `room`; without that, the gradient is one panel.
    """
    panels, places = (filters + width - 1) // width, (batch + images - 1) // images * slab_count
    line, packed = groups * filters, room + start * slab_pixels * width if room else room
    if room and filters % width:
        clear(packed, slab_pixels * width)  # leftover denormals would slow the spare lanes
    for item in range(start, stop):
        share, band = divmod(item, bands)
        first_place = places * share // shares
        for place in range(first_place, places * (share + 1) // shares):
            chunk, slab_index = divmod(place, slab_count)
            slab, image = slabs + 4 * slab_index, chunk * images
            count, top = min(images, batch - image), slab[1] // width
            for number in range(groups * panels * band // bands, groups * panels * (band + 1) // bands):
                group, panel = divmod(number, panels)
                column, columns = group * filters + panel * width, min(width, filters - panel * width)
                a = source + (image * source_image + slab[0] + group * channels)
                b, c = gradient + ((image * pixels + top) * line + column), sums + (share * rows * line + column)
                if room:
                    copy_block(packed, width, b, line, 1, min(slab_pixels, count * pixels - top), columns)
                    b = packed
                for row in range(rows if place == first_place else 0):
                    clear(c + row * line, columns)
                for index in range(slab[2], slab[3]):
                    region = regions + 5 * index
                    multiply_panel(
                        c, columns, a, pixel_step, b, width, pairs + 2 * region[0], region[1],
                        pairs + 2 * region[2], region[3] * count, region[4], null(c), True,
                    )  # fmt: skip


def cost(task: Task) -> float:
    """Roughly, in cycles."""
    vectors = ceil_div(task.filters, tile_lanes(task.dtype))
    return task.meetings * task.groups * (task.channels * (0.5 * vectors + 0.1) + 1)


def convolver(task: Task, threads: int) -> Convolver:
    _, _, batch, groups, channels, filters, dtype = task
    width = panel_width(filters, dtype)
    images, slabs, regions, pairs = plan_pixels(task, width)
    panels, pack, sweep = groups * ceil_div(filters, width), weight_packer(task, width), _sweep_pixels[dtype]
    items = ceil_div(batch, images) * len(slabs) * panels
    cycles = multiply_cycles(task.meetings * channels * panels * width, dtype)
    plan = (
        slabs, regions, pairs, len(slabs), images, batch, task.source_image, task.target_image,
        groups, channels, filters, width, task.taps * channels * width,
    )  # fmt: skip
    return lambda target, source, weight, bias: sweep(items, cycles, target, source, pack(weight), bias, *plan)


def summed_shares(sums: np.ndarray) -> np.ndarray:
    """(shares, rows, filters) to a contiguous (filters, rows)"""
    return copy((reduce(sums, "sum", (0,)) if len(sums) > 1 else sums)[0].T)


def _padding_correlator(task: Task, threads: int) -> Correlator:
    """With the padding in memory all taps see the same pixels, and so share tiles."""
    space = [max((w.outputs - 1) * w.stride + w.reach, w.padding + w.inputs) for w in task.windows]
    windows = tuple(window._replace(inputs=size, padding=0) for window, size in zip(task.windows, space))
    inside: Any = (..., *[slice(window.padding, window.padding + window.inputs) for window in task.windows])
    correlate = correlator(task._replace(windows=windows), threads)

    def run(x: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        padded = empty_channels_last((*x.shape[:2], *space), x.dtype)
        padded.fill(0)
        copy_into(padded[inside], x)
        return correlate(padded, gradient)

    return run


def correlator(task: Task, threads: int) -> Correlator:
    windows, _, batch, groups, channels, filters, dtype = task
    if channels < _FEW_CHANNELS and any(window.padding for window in windows):
        return _padding_correlator(task, threads)
    width = panel_width(filters, dtype)
    images, slabs, regions, pairs = plan_taps(task, width)
    panels, rows, pixels = groups * ceil_div(filters, width), channels * task.taps, prod(task.target_space)
    places, slab_pixels = (
        ceil_div(batch, images) * len(slabs),
        int(slabs[1, 1]) // width if len(slabs) > 1 else images * pixels,
    )
    # The sums of a band stay in the cache while the slabs stream past.
    bands = ceil_div(panels, max(1, _PASS_BYTES // (rows * width * dtype.itemsize)))
    if places < threads:
        bands = min(panels, max(bands, threads))
    shares = min(places, 1 if bands >= 4 * threads else threads // gcd(threads, bands))
    sweep, cycles = _sweep_taps[dtype], multiply_cycles(task.meetings * channels * panels * width, dtype)
    plan = (
        slabs, regions, pairs, len(slabs), images, batch, task.source_image, windows[-1].stride * groups * channels,
        pixels, slab_pixels, groups, channels, filters, width, rows, shares, bands,
    )  # fmt: skip

    def run(x: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        sums = empty((shares, rows, groups * filters), dtype)
        room = None if (groups, filters) == (1, width) else empty((shares * bands, slab_pixels, width), dtype)
        sweep(shares * bands, cycles, sums, x, gradient, room, *plan)
        return summed_shares(sums)

    return run
