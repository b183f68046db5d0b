"""Offset tables that turn a convolution into calls of the register tile, with no copy of the input.

Pixels near a border have fewer taps. So the image is cut into regions within which all pixels have the same
taps, and no multiplication by padding is ever done. A stride's phases, in the input gradient, are regions too.
For the cache and for threads, work is cut into chunks of images and into slabs along the first spatial axis.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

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

    def add_pairs(self, *axes: tuple[Sequence[int] | np.ndarray, Sequence[int] | np.ndarray]) -> int:
        """Store the pairs of offsets of every combination of the axes' entries; returns where they start."""
        pairs = np.zeros((1, 2), np.int64)
        for axis in axes:
            pairs = (pairs[:, None] + np.array(axis, np.int64).T).reshape(-1, 2)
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


class _Run(NamedTuple):
    """Places along one axis that have the same taps."""

    taps: tuple[int, ...]
    reaches: tuple[int, ...]  # for each tap, how far its source lies from the first tap's
    places: tuple[int, ...]
    sources: tuple[int, ...]  # for each place, the first tap's source


def _runs(window: Window, transposed: bool, start: int, stop: int) -> tuple[int, tuple[_Run, ...]]:
    """(lowest source, runs) of the places from `start` to `stop`; runs count from that source and from `start`."""
    places, taps = np.arange(start, stop)[:, None], np.arange(window.taps)
    if transposed:  # taps count backwards, so that sources still rise with them
        sources, remainders = np.divmod(places + window.padding - taps[::-1] * window.dilation, window.stride)
        valid = (remainders == 0) & (sources >= 0) & (sources < window.outputs)
    else:
        sources = places * window.stride - window.padding + taps * window.dilation
        valid = (sources >= 0) & (sources < window.inputs)
    lowest = int(sources[valid].min()) if valid.any() else 0
    members = defaultdict(list)
    for place, pattern in enumerate(valid):
        members[pattern.tobytes()].append(place)
    runs = []
    for group in members.values():
        own = np.flatnonzero(valid[group[0]])
        found = sources[group][:, own] - lowest
        firsts = found[:, 0] if own.size else np.zeros(len(group), np.int64)
        runs.append(_Run(*map(tuple, (own.tolist(), (found[0] - firsts[0]).tolist(), group, firsts.tolist()))))
    return lowest, tuple(runs)


@functools.lru_cache(256)
def plan_pixels(
    windows: tuple[Window, ...],
    transposed: bool,
    batch: int,
    channels: int,
    filters: int,
    groups: int,
    width: int,
    itemsize: int,
) -> Tables:
    """Rows are pixels and blocks are taps: the forward pass or, `transposed`, the input gradient.

    The source has `channels` and the target `filters`; weights are packed as (taps, channels of a group, width).
    """
    source_space, target_space = zip(*[(w.outputs, w.inputs) if transposed else (w.inputs, w.outputs) for w in windows])
    source_batch, *source_steps = _steps(source_space, channels)
    target_batch, *target_steps = _steps(target_space, filters)
    tap_steps = _steps([window.taps for window in windows], channels // groups * width)[1:]
    images, height = _cut(batch, target_space, source_batch * itemsize)
    later_axes = [_runs(window, transposed, 0, size) for window, size in zip(windows[1:], target_space[1:])]
    later_offset = sum(lowest * step for (lowest, _), step in zip(later_axes, source_steps[1:]))
    builder, known = _Builder(), {}

    def add_region(runs: Sequence[_Run]) -> None:
        first_row = builder.add_pairs(
            (np.arange(images) * source_batch, np.arange(images) * target_batch),
            *[
                (np.array(run.sources) * source, np.array(run.places) * target)
                for run, source, target in zip(runs, source_steps, target_steps)
            ],
        )
        taps, depth = [(run.reaches, run.taps) for run in runs], channels // groups
        reaches, last = taps[-1]
        if groups == 1 and last and reaches[-1] == last[-1] - last[0] == len(last) - 1:
            # Neighbouring taps read neighbouring memory, and so make one longer block.
            taps[-1], depth = (reaches[:1], last[:1]), depth * len(last)
        first_block = builder.add_pairs(
            *[(np.array(a) * source, np.array(b) * tap) for (a, b), source, tap in zip(taps, source_steps, tap_steps)]
        )
        rows, blocks = prod(len(run.places) for run in runs), prod(len(own) for own, _ in taps)
        builder.regions.append((first_row, rows, first_block, blocks, depth))

    for top in range(0, target_space[0], height):
        lowest, runs = _runs(windows[0], transposed, top, min(top + height, target_space[0]))
        if runs not in known:
            first = len(builder.regions)
            for combination in itertools.product(runs, *[later for _, later in later_axes]):
                add_region(combination)
            known[runs] = first, len(builder.regions)
        builder.slabs.append((lowest * source_steps[0] + later_offset, top * target_steps[0], *known[runs]))
    return builder.finish(images)


def _tap_groups(window: Window, start: int, stop: int) -> Iterator[tuple[range, tuple[int, ...]]]:
    """Taps grouped by the outputs, counted from `start`, at which they read a real input."""
    groups = defaultdict(list)
    for tap in range(window.taps):
        shift = tap * window.dilation - window.padding
        low, high = (
            max(start, ceil_div(-shift, window.stride)),
            min(stop, ceil_div(window.inputs - shift, window.stride)),
        )
        if low < high:
            groups[range(low - start, high - start)].append(tap)
    return ((outputs, tuple(taps)) for outputs, taps in groups.items())


@functools.lru_cache(256)
def plan_taps(
    windows: tuple[Window, ...], batch: int, channels: int, filters: int, groups: int, width: int, itemsize: int
) -> Tables:
    """Rows are (tap, channel) and blocks are lines of pixels: the weight gradient.

    The output's gradient is packed as (batch, pixels, width); the target is (taps, channels of a group, filters).
    """
    space = [window.outputs for window in windows]
    source_batch, *source_steps = _steps([window.inputs for window in windows], channels)
    gradient_batch, *gradient_steps = _steps(space, width)
    tap_steps = _steps([window.taps for window in windows], channels // groups * filters)[1:]
    images, height = _cut(batch, space, (source_batch + gradient_batch) * itemsize)
    later_axes = [tuple(_tap_groups(window, 0, window.outputs)) for window in windows[1:]]
    builder, known = _Builder(), {}

    def add_region(axes: Sequence[tuple[range, tuple[int, ...]]]) -> None:
        first_row = builder.add_pairs(
            *[
                ((np.array(taps) * window.dilation - window.padding) * source, np.array(taps) * tap)
                for (_, taps), window, source, tap in zip(axes, windows, source_steps, tap_steps)
            ],
            (np.arange(channels // groups), np.arange(channels // groups) * filters),
        )
        lines = [outputs for outputs, _ in axes[:-1]] + [axes[-1][0][:1]]
        first_block = builder.add_pairs(
            (np.arange(images) * source_batch, np.arange(images) * gradient_batch),
            *[
                (np.array(outputs) * window.stride * source, np.array(outputs) * gradient)
                for outputs, window, source, gradient in zip(lines, windows, source_steps, gradient_steps)
            ],
        )
        rows = prod(len(taps) for _, taps in axes) * (channels // groups)
        builder.regions.append((first_row, rows, first_block, prod(map(len, lines)), len(axes[-1][0])))

    for top in range(0, space[0], height):
        first_axis = tuple(_tap_groups(windows[0], top, min(top + height, space[0])))
        if first_axis not in known:
            first = len(builder.regions)
            for combination in itertools.product(first_axis, *later_axes):
                add_region(combination)
            known[first_axis] = first, len(builder.regions)
        builder.slabs.append((top * windows[0].stride * source_steps[0], top * gradient_steps[0], *known[first_axis]))
    return builder.finish(images)
