"""Float32 convolutions of stride one with 3 or 5 taps an axis, in as few as a quarter of the multiplications.

The last two axes are cut into tiles, which `winograd_transforms` takes to points. At each point the convolution is
then one matrix product over channels, on the register tile. The taps of a third axis are *planes*, which that product
also sums over. A thread takes a block of tiles at a time through every step, so the points stay in the cache.
It keeps the points of small weights from block to block. Those of large ones, which would be four times the size of
the weights, it *streams*: it makes and uses them a chunk of channels at a time.
"""

import itertools
import os
from collections.abc import Callable, Iterator
from math import prod

import numpy as np

from distnn_kernels.cpu.convolution_direct import summed_shares
from distnn_kernels.cpu.convolution_task import Convolver, Correlator, Task, weight_packer
from distnn_kernels.cpu.jit import LANES, Longs, Pointer, kernel, routine
from distnn_kernels.cpu.jit.compiler import call
from distnn_kernels.cpu.jit.simd import null
from distnn_kernels.cpu.jit.values import FLOAT32
from distnn_kernels.cpu.memory import empty
from distnn_kernels.cpu.tile import ROW_MULTIPLE, multiply_panel, panel_width
from distnn_kernels.cpu.winograd_transforms import transform_address
from distnn_kernels.layout import ceil_div
from distnn_kernels.windows import Window

_ENABLED = os.environ.get("DISTNN_WINOGRAD", "1") != "0"
_TILE_SIDES = {1: (1,), 3: (4, 2), 5: (2,)}  # by taps
_BLOCK_BYTES = 300 << 10  # of the points of a block, unless the weights are streamed
_KEPT_WEIGHT_BYTES = 3 << 20
_STREAMED_BLOCK = 4 * ROW_MULTIPLE  # tiles
_CHUNK, _GRADIENT_CHUNK = 128, 2 * ROW_MULTIPLE  # channels
_HEADER = 9
_POINT = Window(1, 1, 1, 1, 0, 1)


@routine
def _move(
    first: int, count: int, plan: Longs, images: Pointer, points: Pointer, channels: int, bias: Pointer, adds: bool
) -> None:
    """Transform `count` tiles, in the direction that their plan has; see `_Layout.mover`."""
    tiles, planes, image_size, row_step, column_step = plan[0], plan[1], plan[2], plan[3], plan[4]
    tile_step, point_step, plane_step, transform = plan[5], plan[6], plan[7], plan[8]
    image, tile = divmod(first, tiles)
    for index in range(count):
        next_image, next_tile = (image + 1, 0) if tile + 1 == tiles else (image, tile + 1)
        for plane in range(planes):
            entry = plan + (_HEADER + 5 * (tile * planes + plane))
            corner, own = image * image_size + entry[0], points + (index * tile_step + plane * plane_step)
            ahead = next_image * image_size + plan[_HEADER + 5 * (next_tile * planes + plane)] - corner
            call(
                transform, images + corner, row_step, column_step, own, point_step, entry + 1, channels, bias, adds,
                ahead,
            )  # fmt: skip
        image, tile = next_image, next_tile


@kernel
def _take_through(
    start: int, stop: int, room: Pointer, all_sources: Pointer, all_targets: Pointer, all_weights: Pointer,
    biases: Pointer, source_plan: Longs, target_plan: Longs, weight_plan: Longs, rows: Longs, blocks: Longs,
    groups: int, squads: int, tiles: int, block: int, parts: int, bands: int, channels: int, chunk: int, filters: int,
    width: int, planes: int, points: int, streams: bool, correlates: bool,
) -> None:  # fmt: skip
    """An item is one squad of the groups, one part of the tiles and one band of the panels.

    Fills the target from packed weights; or, if it `correlates`, fills each part's weights with its gradient.
    """
    source_tile, source_step, target_step, weight_step = source_plan[5], source_plan[6], target_plan[6], weight_plan[6]
    panels, nothing = (filters + width - 1) // width, null(biases)
    for item in range(start, stop):
        squad, split = divmod(item, parts * bands)
        part, band = divmod(split, bands)
        xs = room + item * points * (planes * (source_step + weight_step) + target_step)
        ys = xs + points * planes * source_step
        begin, end, first_panel = tiles * part // parts, tiles * (part + 1) // parts, panels * band // bands
        block_count = (end - begin + block - 1) // block
        for turn in range(groups * squad // squads * block_count, groups * (squad + 1) // squads * block_count):
            group, first = turn // block_count, begin + turn % block_count * block
            source, target = all_sources + group * channels, all_targets + group * filters
            weights = all_weights + group * (filters if correlates else panels * weight_plan[2])
            bias = biases + group * filters if biases else biases
            count, is_later = min(block, end - first), first > begin
            _move(first, count, source_plan, source, xs, channels, nothing, False)
            for panel in range(first_panel, panels * (band + 1) // bands):
                column = panel * width
                columns = min(width, filters - column)
                whole = (columns + LANES - 1) // LANES * LANES
                ws = ys + (points * target_step + (0 if streams else (panel - first_panel) * channels * width))
                if correlates:
                    _move(first, count, target_plan, target + column, ys, columns, nothing, False)
                for front in range(0, channels, chunk):
                    depth = min(chunk, channels - front)
                    if correlates:
                        for point in range(planes * points):
                            multiply_panel(
                                ws + point * weight_step, whole,
                                xs + (point * source_step + front), source_tile, ys + point % points * target_step,
                                width, rows, depth, blocks, 1, count, nothing, is_later and not streams,
                            )  # fmt: skip
                        if streams or first + count == end:
                            row = part * channels + front
                            _move(row, depth, weight_plan, weights + column, ws, columns, nothing, is_later and streams)
                    else:
                        if streams or not is_later:
                            _move(panel * channels + front, depth, weight_plan, weights, ws, width, nothing, False)
                        for point in range(points):
                            multiply_panel(
                                ys + point * target_step, whole, xs + (point * source_step + front),
                                1, ws + point * weight_step, width, rows, count, blocks, planes, depth, nothing,
                                front > 0,
                            )  # fmt: skip
                if not correlates:
                    _move(
                        first, count, target_plan, target + column, ys, columns, bias + column if bias else bias, False
                    )


def _whole(count: int) -> int:
    return ceil_div(count, LANES) * LANES


def _staggered(count: int) -> int:
    """An odd number of cache lines, so that rows this far apart do not fight over cache sets."""
    return (ceil_div(count, 16) | 1) * 16


def _corners(window: Window, side: int) -> np.ndarray:
    """Each tile's first output. A dilated filter is a plain one on each of several interleaved images."""
    outputs = np.arange(window.outputs)
    return outputs[outputs // window.dilation % side == 0]


def _inside(corners: np.ndarray, side: int, gap: int, size: int) -> np.ndarray:
    """Each tile's corner, and the first and the last + 1 of its places that lie within `size`."""
    return np.stack([corners, (-(corners // gap)).clip(0, side), (-((corners - size) // gap)).clip(0, side)])


class _Layout:
    """One size of tile for a task. In memory, points are (planes, points, tiles, channels)."""

    def __init__(self, task: Task, sides: tuple[int, ...]) -> None:
        windows = [window.reversed() if task.transposed else window for window in task.windows]
        self.task, (self.depth, *self.windows) = task, [_POINT] * (3 - len(windows)) + windows
        self.shapes = tuple((side, window.taps) for side, window in zip(sides, self.windows))
        self.corners = [_corners(window, side) for window, side in zip(self.windows, sides)]
        self.planes, self.points = self.depth.taps, prod(side + taps - 1 for side, taps in self.shapes)
        self.tiles = task.batch * self.depth.outputs * prod(map(len, self.corners))
        self.width = panel_width(task.filters, FLOAT32)
        self.panels = ceil_div(task.filters, self.width)
        self.streams = 4 * self.planes * self.points * task.channels * _whole(task.filters) > _KEPT_WEIGHT_BYTES

    def cost(self, squads: int = 1, parts: int = 1, bands: int = 1) -> float:
        """Of the largest item: the products, the tiles' transforms, the weights' transform and the calls."""
        task, tiles = self.task, ceil_div(self.tiles, parts)
        filters = min(_whole(task.filters), ceil_div(self.panels, bands) * self.width)
        weights = self.planes * task.channels * filters
        products = (tiles + 2) * weights * (0.6 if filters > LANES else 0.75)
        moves = tiles * (self.planes * (_whole(task.channels) + LANES // 2) + filters + LANES // 2)
        moves += weights * (ceil_div(tiles, _STREAMED_BLOCK) if self.streams else 1)
        return ceil_div(task.groups, squads) * self.points * (products + 3.5 * moves) / LANES + 20_000

    def mover(self, role: str, leaves: bool, entries: np.ndarray, *steps: int) -> np.ndarray:
        """`entries` is (an image's tiles, planes, 5): the offset of a tile's corner, and its bounds.

        `steps` lead to the next image, row and column; and among the points, to the next tile and point.
        """
        header = [*entries.shape[:2], *steps, steps[-1] * self.points, transform_address(role, self.shapes, leaves)]
        return np.concatenate([header, entries.ravel()])

    def image_mover(self, role: str, leaves: bool, tile_step: int, point_step: int) -> np.ndarray:
        depth, axes = self.depth, list(zip(self.windows, self.corners, self.shapes))
        planes = np.arange(depth.outputs).reshape(-1, 1, 1, 1)
        if role == "source":
            planes = planes - depth.padding + np.arange(depth.taps) * depth.dilation
            channels, (deep, high, wide) = self.task.channels, (w.inputs for w in (depth, *self.windows))
            rows, columns = (_inside(at - w.padding, sum(shape) - 1, w.dilation, w.inputs) for w, at, shape in axes)
        else:
            channels, (deep, high, wide) = self.task.filters, (w.outputs for w in (depth, *self.windows))
            rows, columns = (_inside(at, shape[0], w.dilation, w.outputs) for w, at, shape in axes)
        rows, columns, channels = rows[:, :, None, None], columns[:, :, None], channels * self.task.groups
        offsets = ((planes * high + rows[0]) * wide + columns[0]) * channels
        bounds = rows[1], rows[2] * ((planes >= 0) & (planes < deep)), columns[1], columns[2]
        entries = np.stack(np.broadcast_arrays(offsets, *bounds), -1).reshape(-1, planes.shape[-1], 5)
        steps = [
            count * channels
            for count in (deep * high * wide, self.windows[0].dilation * wide, self.windows[1].dilation)
        ]
        return self.mover(role, leaves, entries, *steps, tile_step, point_step)

    def weight_mover(self, leaves: bool, columns: int, point_step: int) -> np.ndarray:
        """For weights of shape (panels or parts, channels, taps, columns). A tile is one channel's taps."""
        channels, (down, across) = self.task.channels, (taps for _, taps in self.shapes)
        entries = np.tile([0, 0, down, 0, across], (channels, self.planes, 1))
        entries[..., 0] = np.arange(channels * self.planes).reshape(channels, -1) * down * across * columns
        steps = channels * self.task.taps * columns, across * columns, columns
        return self.mover("weight", leaves, entries, *steps, self.width, point_step)

    def runner(self, threads: int, correlates: bool) -> tuple[int, Callable[..., None]]:
        """(parts, run(source, target, weights, bias))"""
        channels, filters, width, points = self.task.channels, self.task.filters, self.width, self.points
        most_parts = ceil_div(self.tiles, ROW_MULTIPLE // 2)
        groups = self.task.groups
        splits = [
            (squads, min(threads // squads // bands, most_parts), bands)
            for squads in range(1, min(threads, groups) + 1)
            for bands in range(1, min(threads // squads, self.panels) + 1)
        ]
        squads, parts, bands = min(splits, key=lambda split: self.cost(*split))
        tiles, source_tile = ceil_div(self.tiles, parts), _staggered(channels) if channels > 64 else _whole(channels)
        if self.streams:
            block, chunk = ceil_div(tiles, ceil_div(tiles, _STREAMED_BLOCK)), _GRADIENT_CHUNK if correlates else _CHUNK
        else:
            fits = _BLOCK_BYTES // (4 * points * (self.planes * source_tile + width) * ROW_MULTIPLE)
            block, chunk = min(tiles, max(fits, 1 + correlates) * ROW_MULTIPLE), channels
        kept_rows = chunk if self.streams else channels * ceil_div(self.panels, bands)
        source_step, target_step, weight_step = map(_staggered, (block * source_tile, block * width, kept_rows * width))
        plan = (
            self.image_mover("source", False, source_tile, source_step),
            self.image_mover("target", not correlates, width, target_step),
            self.weight_mover(correlates, groups * filters if correlates else width, weight_step),
            np.outer(np.arange(chunk), (1, width)) if correlates else np.outer(np.arange(block), (source_tile, width)),
            np.outer(np.arange(self.planes), (source_step, weight_step)) * points,
            groups, squads, self.tiles, block, parts, bands, channels, chunk, filters, width, self.planes, points,
            int(self.streams), int(correlates),
        )  # fmt: skip
        room = squads * parts * bands, points * (self.planes * (source_step + weight_step) + target_step)
        run, cycles = _take_through[FLOAT32], int(self.cost())
        return parts, lambda *operands: run(room[0], cycles, empty(room, FLOAT32), *operands, *plan)


def _layouts(task: Task) -> Iterator[_Layout]:
    if _ENABLED and task.dtype == FLOAT32 and all(w.stride == 1 for w in task.windows):
        taps = [window.taps for window in (_POINT, *task.windows)[-2:]]
        if max(taps) > 1:
            for sides in itertools.product(*[_TILE_SIDES.get(count, ()) for count in taps]):
                if taps[0] != taps[1] or sides[0] == sides[1]:  # each pair of sides is more code to compile
                    yield _Layout(task, sides)


def cost(task: Task) -> float:
    return min(map(_Layout.cost, _layouts(task)), default=np.inf)


def convolver(task: Task, threads: int) -> Convolver:
    layout = min(_layouts(task), key=_Layout.cost)
    (_, run), pack = layout.runner(threads, False), weight_packer(task, layout.width, taps_first=False)
    return lambda target, source, weight, bias: run(source, target, pack(weight), bias)


def correlator(task: Task, threads: int) -> Correlator:
    parts, add_up = min(_layouts(task), key=_Layout.cost).runner(threads, True)

    def run(x: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        sums = empty((parts, task.channels * task.taps, task.groups * task.filters), FLOAT32)
        add_up(x, gradient, sums, None)
        return summed_shares(sums)

    return run
