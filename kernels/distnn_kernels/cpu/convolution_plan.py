"""Offset tables that turn a convolution into calls of the register tile, with no copy of the input.

Pixels near a border have fewer taps. So the image is cut into regions within which all pixels have the same
taps, and no multiplication by padding is ever done. A stride's phases, in the input gradient, are regions too.
For the cache and for threads, work is cut into chunks of images and into slabs along the first spatial axis.
"""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from distnn_kernels.cpu.convolution_task import Task
from distnn_kernels.layout import ceil_div
from distnn_kernels.windows import Window

_CHUNK_BYTES = 256 << 10  # of input, which stays in the level-2 cache while weights stream past
_CHUNK_PIXELS = 512


class Tables(NamedTuple):
    images: int  # in a chunk; the tables list a chunk image by image, so that a short last chunk uses a prefix
    slabs: np.ndarray  # (a offset, c or b offset, first region, last region + 1)
    regions: np.ndarray  # (first row, rows, first block, blocks, depth); whichever spans images counts one image
    pairs: np.ndarray  # the rows and the blocks


class _Builder:
    def __init__(self) -> None:
        self.slabs: list[tuple[int, ...]] = []
        self.regions: list[tuple[int, ...]] = []
        self._pairs: list[np.ndarray] = [np.empty((0, 2), np.int64)]
        self._pair_count = 0

    def add_pairs(self, pairs: np.ndarray, *axes: np.ndarray) -> int:
        """Store the sum of every combination of one pair of offsets from each argument; returns where they start."""
        for axis in axes:
            pairs = (pairs[:, None] + axis).reshape(-1, 2)
        self._pairs.append(pairs)
        self._pair_count += len(pairs)
        return self._pair_count - len(pairs)

    def finish(self, images: int) -> Tables:
        return Tables(images, np.array(self.slabs, np.int64), np.array(self.regions, np.int64), np.vstack(self._pairs))


def _steps(sizes: Sequence[int], innermost: int) -> list[int]:
    """Dense strides for one axis more than `sizes`: the batch's comes first."""
    return [innermost * prod(sizes[axis:]) for axis in range(len(sizes) + 1)]


def _cut(batch: int, space: Sequence[int], bytes_an_image: int) -> tuple[int, int]:
    """(images in a chunk, height of a slab)"""
    pixels = prod(space)
    if bytes_an_image > _CHUNK_BYTES or pixels > 2 * _CHUNK_PIXELS or batch < 4:
        slabs = max(bytes_an_image // _CHUNK_BYTES, pixels // _CHUNK_PIXELS, 1)
        if slabs > 1:
            return 1, ceil_div(space[0], slabs)
    # Eight images fill a tile even with one corner pixel each.
    fits = min(_CHUNK_BYTES // max(bytes_an_image, 1), max(8, _CHUNK_PIXELS // pixels), ceil_div(batch, 2))
    return 1 << (max(fits, 1).bit_length() - 1), space[0]


@dataclasses.dataclass(eq=False)
class _Run:
    """Places along one axis that have the same taps."""

    taps: np.ndarray  # pairs of (how far the tap's source lies from the first tap's, the tap)
    places: np.ndarray  # pairs of (the first tap's source, the place)


def _runs(window: Window, transposed: bool, start: int, stop: int) -> tuple[int, tuple[_Run, ...]]:
    """(lowest source, runs) of the places from `start` to `stop`; runs count from that source and from `start`."""
    # Cut down to the sources that these places can reach, all inner slabs of an axis have the same window.
    count, stride = stop - start, window.stride
    if transposed:
        first = max(0, (start + window.padding - window.reach + 1) // stride)
        padding = start + window.padding - first * stride
        inputs, outputs = count, min(window.outputs - first, (padding + count - 1) // stride + 1)
    else:
        first = max(0, start * stride - window.padding)
        padding = first + window.padding - start * stride
        inputs, outputs = min(window.inputs - first, (count - 1) * stride + window.reach), count
    lowest, runs = _all_runs(Window(inputs, outputs, window.taps, stride, padding, window.dilation), transposed)
    return first + lowest, runs


@functools.lru_cache(1024)
def _all_runs(window: Window, transposed: bool) -> tuple[int, tuple[_Run, ...]]:
    places, taps = np.arange(window.inputs if transposed else window.outputs)[:, None], np.arange(window.taps)
    if transposed:  # taps count backwards, so that sources still rise with them
        sources, remainders = np.divmod(places + window.padding - taps[::-1] * window.dilation, window.stride)
        valid = (remainders == 0) & (sources >= 0) & (sources < window.outputs)
    else:
        sources = places * window.stride - window.padding + taps * window.dilation
        valid = (sources >= 0) & (sources < window.inputs)
    lowest = int(sources[valid].min()) if valid.any() else 0
    patterns = valid.sum(1) * window.taps + valid.argmax(1)  # valid taps are evenly spaced
    runs = []
    for pattern in dict.fromkeys(patterns.tolist()):
        group = np.flatnonzero(patterns == pattern)
        own = np.flatnonzero(valid[group[0]])
        firsts = sources[group, own[0]] - lowest if own.size else np.zeros_like(group)
        reaches = sources[group[0], own] - lowest - firsts[0]
        runs.append(_Run(np.stack([reaches, own], 1), np.stack([firsts, group], 1)))
    return lowest, tuple(runs)


def plan_pixels(task: Task, width: int, tap_shift: int = 0) -> Tables:
    """Rows are pixels and blocks are taps. Weights are packed as (taps, channels of a group, width).

    With a `tap_shift`, each tap reads its source pixel that many channels further on than the tap before it.
    """
    windows, transposed, batch, groups, channels, filters, dtype = task
    target_space = task.target_space
    source_batch, *source_steps = _steps(task.source_space, groups * channels)
    target_batch, *target_steps = _steps(target_space, groups * filters)
    tap_steps = _steps([window.taps for window in windows], 1)[1:]
    images, height = _cut(batch, target_space, source_batch * dtype.itemsize)
    image_pairs = np.outer(np.arange(images), (source_batch, target_batch))
    place_steps = np.array([source_steps, target_steps]).T
    block_steps = np.array(
        [[[source, 0], [tap * tap_shift, tap * channels * width]] for source, tap in zip(source_steps, tap_steps)]
    )
    later_axes = [_runs(window, transposed, 0, size) for window, size in zip(windows[1:], target_space[1:])]
    later_offset = sum(lowest * step for (lowest, _), step in zip(later_axes, source_steps[1:]))
    builder, known = _Builder(), {}

    def add_region(runs: Sequence[_Run]) -> None:
        first_row = builder.add_pairs(image_pairs, *[run.places * steps for run, steps in zip(runs, place_steps)])
        taps, depth = [run.taps for run in runs], channels
        last = taps[-1].tolist()
        if groups == 1 and not tap_shift and last and last[-1][0] == last[-1][1] - last[0][1] == len(last) - 1:
            # Neighbouring taps read neighbouring memory, and so make one longer block.
            taps[-1], depth = taps[-1][:1], depth * len(last)
        first_block = builder.add_pairs(*[own @ steps for own, steps in zip(taps, block_steps)])
        rows = prod(len(run.places) for run in runs)
        builder.regions.append((first_row, rows, first_block, prod(map(len, taps)), depth))

    for top in range(0, target_space[0], height):
        lowest, runs = _runs(windows[0], transposed, top, min(top + height, target_space[0]))
        if runs not in known:
            first = len(builder.regions)
            for combination in itertools.product(runs, *[later for _, later in later_axes]):
                add_region(combination)
            known[runs] = first, len(builder.regions)
        builder.slabs.append((lowest * source_steps[0] + later_offset, top * target_steps[0], *known[runs]))
    return builder.finish(images)


def _tap_groups(reached: Sequence[range], start: int, stop: int) -> tuple[tuple[range, tuple[int, ...]], ...]:
    """Taps grouped by the outputs that they have `reached` between `start` and `stop`, counted from `start`."""
    groups = defaultdict(list)
    for tap, outputs in enumerate(reached):
        if part := range(max(start, outputs.start) - start, min(stop, outputs.stop) - start):
            groups[part].append(tap)
    return tuple((outputs, tuple(taps)) for outputs, taps in groups.items())


def plan_taps(task: Task, width: int) -> Tables:
    """Rows are (tap, channel) and blocks are lines of pixels: the weight gradient.

    A slab of the output's gradient is packed as (pixels, width); the target is (channels, taps, all filters).
    """
    windows, _, batch, groups, channels, filters, dtype = task
    space = task.target_space
    source_batch, *source_steps = _steps(task.source_space, groups * channels)
    gradient_batch, *gradient_steps = _steps(space, width)
    channel_step, *tap_steps = _steps([window.taps for window in windows], groups * filters)
    images, height = _cut(batch, space, (source_batch + gradient_batch) * dtype.itemsize)
    image_pairs = np.outer(np.arange(images), (source_batch, gradient_batch))
    channel_pairs = np.outer(np.arange(channels), (1, channel_step))
    tap_pairs = [
        np.outer(np.arange(window.taps), (window.dilation * source, tap)) - (window.padding * source, 0)
        for window, source, tap in zip(windows, source_steps, tap_steps)
    ]
    line_steps = np.array([[window.stride * step for window, step in zip(windows, source_steps)], gradient_steps]).T
    reached = [list(map(window.outputs_of, range(window.taps))) for window in windows]
    later_axes = [_tap_groups(own, 0, size) for own, size in zip(reached[1:], space[1:])]
    builder, known = _Builder(), {}

    def add_region(axes: Sequence[tuple[range, tuple[int, ...]]]) -> None:
        first_row = builder.add_pairs(*[own.take(taps, 0) for (_, taps), own in zip(axes, tap_pairs)], channel_pairs)
        lines = [outputs for outputs, _ in axes[:-1]] + [axes[-1][0][:1]]
        first_block = builder.add_pairs(
            image_pairs, *[np.arange(own.start, own.stop)[:, None] * steps for own, steps in zip(lines, line_steps)]
        )
        rows = prod(len(taps) for _, taps in axes) * channels
        builder.regions.append((first_row, rows, first_block, prod(map(len, lines)), len(axes[-1][0])))

    for top in range(0, space[0], height):
        first_axis = _tap_groups(reached[0], top, min(top + height, space[0]))
        if first_axis not in known:
            first = len(builder.regions)
            for combination in itertools.product(first_axis, *later_axes):
                add_region(combination)
            known[first_axis] = first, len(builder.regions)
        builder.slabs.append((top * windows[0].stride * source_steps[0], top * gradient_steps[0], *known[first_axis]))
    return builder.finish(images)
