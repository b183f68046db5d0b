"""Float32 convolutions of stride one with 3 or 5 taps an axis, in as few as a quarter of the multiplications.

The last two axes are cut into tiles, which `winograd_transforms` takes to points. At each point the convolution is
then one matrix product over channels, on the register tile. The taps of a third axis are *planes*, which that product
also sums over. Small weights stay in each thread's cache while it takes a few tiles at a time through every step;
for large ones all threads take each step together, and so share out the weights.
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
_BLOCK_BYTES = 300 << 10  # of the points of the tiles that one thread has in hand
_SMALL_WEIGHT_BYTES = 1 << 20
_SHARED_BLOCK = 8 * ROW_MULTIPLE  # tiles
_HEADER = 9
_POINT = Window(1, 1, 1, 1, 0, 1)


@routine
def _move(start: int, stop: int, first: int, plan: Longs, images: Pointer, points: Pointer, bias: Pointer) -> None:
    """Transform the tiles from `first + start` to `first + stop`, whose points count from `first`; see `_mover`."""
    tiles, planes, image_size, channels, row_step, column_step = plan[0], plan[1], plan[2], plan[3], plan[4], plan[5]
    point_step, plane_step = plan[6], plan[7]
    image, tile = divmod(first + start, tiles)
    tile_step = (channels + LANES - 1) // LANES * LANES
    for index in range(start, stop):
        for plane in range(planes):
            entry = plan + (_HEADER + 5 * (tile * planes + plane))
            corner, own = images + (image * image_size + entry[0]), points + (index * tile_step + plane * plane_step)
            call(plan[8], corner, row_step, column_step, own, point_step, entry + 1, channels, bias)
        tile += 1
        if tile == tiles:
            image, tile = image + 1, 0


@routine
def _multiply(
    start: int, stop: int, tiles: int, plan: Longs, sources: Pointer, targets: Pointer, weights: Pointer, adds: bool
) -> None:
    """An item is one panel at one point. Gives `targets`, or else sums for `weights`; see `_Layout.product_plan`."""
    panels, width, filters, channels, planes = plan[0], plan[1], plan[2], plan[3], plan[4]
    source_step, target_step, weight_step, correlates = plan[6], plan[7], plan[8], plan[9]
    source_tile = (channels + LANES - 1) // LANES * LANES
    blocks, rows = plan + 10, plan + (10 + 2 * planes)
    for item in range(start, stop):
        point, panel = divmod(item, panels)
        x, y = sources + point * source_step, targets + (point * target_step + panel * width)
        columns = min(width, filters - panel * width)
        if correlates:
            for plane in range(planes):
                w = weights + (point * weight_step + panel * width + blocks[2 * plane + 1])
                multiply_panel(
                    w, columns, x + blocks[2 * plane], source_tile, y, filters, rows, channels, blocks, 1, tiles,
                    null(w), adds,
                )  # fmt: skip
        else:
            w = weights + (point * weight_step + panel * channels * width)
            multiply_panel(y, columns, x, 1, w, width, rows, tiles, blocks, planes, channels, null(w), False)


@kernel
def _take_through(
    start: int, stop: int, shares: int, tiles: int, block: int, room: Pointer, source_room: int, target_room: int,
    source_plan: Longs, target_plan: Longs, plan: Longs,
    source: Pointer, target: Pointer, weights: Pointer, weights_a_share: int, bias: Pointer,
) -> None:  # fmt: skip
    """An item is a share of the tiles, which goes through every step a block at a time."""
    products, correlates = plan[0] * plan[5], plan[9]
    for share in range(start, stop):
        sources = room + share * (source_room + target_room)
        targets, own = sources + source_room, weights + share * weights_a_share
        begin, end = tiles * share // shares, tiles * (share + 1) // shares
        for first in range(begin, end, block):
            count = min(block, end - first)
            _move(0, count, first, source_plan, source, sources, null(bias))
            if correlates:
                _move(0, count, first, target_plan, target, targets, bias)
            _multiply(0, products, count, plan, sources, targets, own, first > begin)
            if not correlates:
                _move(0, count, first, target_plan, target, targets, bias)


_move_together, _multiply_together = (kernel(step.__wrapped__) for step in (_move, _multiply))  # type: ignore[attr-defined]


def _whole(count: int) -> int:
    return ceil_div(count, LANES) * LANES


def _staggered(count: int) -> int:
    """An odd number of cache lines, so that the points of a tile do not fight over cache sets."""
    return (ceil_div(count, 16) | 1) * 16


def _corners(window: Window, side: int) -> np.ndarray:
    """Each tile's first output. A dilated filter is a plain one on each of several interleaved images."""
    outputs = np.arange(window.outputs)
    return outputs[outputs // window.dilation % side == 0]


def _inside(corners: np.ndarray, side: int, gap: int, size: int) -> np.ndarray:
    """For each tile: its corner, and the first and the last + 1 of its places that lie within `size`."""
    return np.stack([corners, (-(corners // gap)).clip(0, side), (-((corners - size) // gap)).clip(0, side)], 1)


class _Layout:
    """Points are (planes, points, tiles, channels), with the channels padded to whole vectors."""

    def __init__(self, task: Task, sides: tuple[int, ...]) -> None:
        windows = [window.reversed() if task.transposed else window for window in task.windows]
        self.task, (self.depth, *self.windows) = task, [_POINT] * (3 - len(windows)) + windows
        self.shapes = tuple((side, window.taps) for side, window in zip(sides, self.windows))
        self.corners = [_corners(window, side) for window, side in zip(self.windows, sides)]
        self.planes, self.points = self.depth.taps, prod(side + taps - 1 for side, taps in self.shapes)
        self.tiles = task.batch * self.depth.outputs * prod(map(len, self.corners))
        self.width = panel_width(task.filters, FLOAT32)
        self.panels = ceil_div(task.filters, self.width)
        self.weight_count = self.planes * self.points * task.channels * _whole(task.filters)
        self.tile_count = self.points * (self.planes * _whole(task.channels) + _whole(task.filters))
        self.together = 4 * self.weight_count > _SMALL_WEIGHT_BYTES

    def cost(self) -> float:
        """The products, the tiles' transforms, the weights' transform and the calls."""
        weights = self.weight_count * (12 if self.together else 4)
        products = (self.tiles + 4) * self.weight_count * (0.55 if self.task.filters > LANES else 0.7)
        return (products + 4 * self.tiles * self.tile_count + weights) / LANES + 30_000

    def mover(
        self, role: str, leaves: bool, entries: np.ndarray, image_size: int, channels: int, steps: list[int], step: int
    ) -> np.ndarray:
        """`entries` is (tiles, planes, 5): the offset of a tile's corner in an image, and its bounds.

        `steps` lead to a tile's next row and next column in the image, and `step` to its next point.
        """
        sizes = [*entries.shape[:2], image_size, channels, *steps, step, step * self.points]
        return np.concatenate([sizes, [transform_address(role, self.shapes, leaves)], entries.ravel()])

    def image_mover(self, role: str, leaves: bool, step: int) -> np.ndarray:
        depth, outputs = self.depth, np.arange(self.depth.outputs)[:, None]
        axes, sizes = [], []
        for window, corners, (side, taps) in zip(self.windows, self.corners, self.shapes):
            corners, side, size = (
                (corners - window.padding, side + taps - 1, window.inputs)
                if role == "source"
                else (corners, side, window.outputs)
            )
            axes.append(_inside(corners, side, window.dilation, size))
            sizes.append(size)
        if role == "source":
            planes = outputs - depth.padding + np.arange(depth.taps) * depth.dilation
            channels, deep = self.task.channels, depth.inputs
        else:
            planes, channels, deep = outputs, self.task.filters, depth.outputs
        planes, rows, columns = planes[:, None, None], axes[0].T[:, :, None, None], axes[1].T[:, :, None]
        offsets = ((planes * sizes[0] + rows[0]) * sizes[1] + columns[0]) * channels
        bounds = rows[1], rows[2] * ((planes >= 0) & (planes < deep)), columns[1], columns[2]
        entries = np.stack(np.broadcast_arrays(offsets, *bounds), -1).reshape(-1, planes.shape[-1], 5)
        steps = [self.windows[0].dilation * sizes[1] * channels, self.windows[1].dilation * channels]
        return self.mover(role, leaves, entries, deep * prod(sizes) * channels, channels, steps, step)

    def weight_mover(self, leaves: bool, columns: int, channel_step: int, tap_step: int, step: int) -> np.ndarray:
        """A tile is one channel's taps, and an image is a panel or a share."""
        channels, (down, across) = self.task.channels, (taps for _, taps in self.shapes)
        entries = np.tile([0, 0, down, 0, across], (channels, self.planes, 1))
        entries[..., 0] = np.add.outer(
            np.arange(channels) * channel_step, np.arange(self.planes) * down * across * tap_step
        )
        size = channels * self.task.taps * columns
        return self.mover("weight", leaves, entries, size, columns, [across * tap_step, tap_step], step)

    def shares(self, threads: int) -> int:
        return 1 if self.together else min(threads, ceil_div(self.tiles, ROW_MULTIPLE))

    def runner(self, shares: int, weight_step: int, correlates: bool) -> Callable[..., None]:
        """run(source, target, the weights' points, bias)"""
        tiles, channels, filters = self.tiles, self.task.channels, _whole(self.task.filters)
        most = _SHARED_BLOCK if self.together else _BLOCK_BYTES // (4 * self.tile_count)
        block = min(tiles, max(1 + correlates, most // ROW_MULTIPLE) * ROW_MULTIPLE)
        source_step, target_step = _staggered(block * _whole(channels)), _staggered(block * filters)
        rooms = self.planes * self.points * source_step, self.points * target_step
        source_plan = self.image_mover("source", False, source_step)
        target_plan = self.image_mover("target", not correlates, target_step)
        sizes = [self.panels, self.width, filters, channels, self.planes, self.points]
        blocks = np.outer(np.arange(self.planes), (source_step, weight_step)) * self.points
        rows = np.outer(np.arange(channels if correlates else block), (1 if correlates else _whole(channels), filters))
        plan = np.concatenate(
            [sizes, [source_step, target_step, weight_step, correlates], blocks.ravel(), rows.ravel()]
        )
        cycles, products = self.weight_count // LANES, self.points * self.panels
        move, multiply = _move_together[FLOAT32], _multiply_together[FLOAT32]

        def run_apart(source: np.ndarray, target: np.ndarray, weights: np.ndarray, bias: np.ndarray | None) -> None:
            _take_through[FLOAT32](
                shares, tiles * cycles, shares, tiles, block, empty((shares, sum(rooms)), FLOAT32), *rooms,
                source_plan, target_plan, plan, source, target, weights, correlates * channels * filters, bias,
            )  # fmt: skip

        def run_together(source: np.ndarray, target: np.ndarray, weights: np.ndarray, bias: np.ndarray | None) -> None:
            sources, targets = (empty((room,), FLOAT32) for room in rooms)
            for first in range(0, tiles, block):
                count = min(block, tiles - first)
                move(count, rooms[0] // 4, first, source_plan, source, sources, None)
                if correlates:
                    move(count, rooms[1] // 4, first, target_plan, target, targets, None)
                multiply(products, count * cycles, count, plan, sources, targets, weights, first > 0)
                if not correlates:
                    move(count, rooms[1] // 4, first, target_plan, target, targets, bias)

        return run_together if self.together else run_apart


def _layouts(task: Task) -> Iterator[_Layout]:
    if _ENABLED and task.dtype == FLOAT32 and task.groups == 1 and all(w.stride == 1 for w in task.windows):
        taps = [window.taps for window in (_POINT, *task.windows)[-2:]]
        if max(taps) > 1:
            for sides in itertools.product(*[_TILE_SIDES.get(count, ()) for count in taps]):
                if taps[0] != taps[1] or sides[0] == sides[1]:  # each pair of sides is more code to compile
                    yield _Layout(task, sides)


def cost(task: Task) -> float:
    return min(map(_Layout.cost, _layouts(task)), default=np.inf)


def convolver(task: Task, threads: int) -> Convolver:
    layout = min(_layouts(task), key=_Layout.cost)
    width, rows = layout.width, layout.panels * task.channels
    step, pack, move = _staggered(rows * width), weight_packer(task, width), _move_together[FLOAT32]
    weight_plan = layout.weight_mover(False, width, width, task.channels * width, step)
    apply = layout.runner(layout.shares(threads), step, False)

    def run(target: np.ndarray, source: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> None:
        points = empty((layout.planes * layout.points, step), FLOAT32)
        move(rows, points.size // 4, 0, weight_plan, pack(weight), points, None)
        apply(source, target, points, bias)

    return run


def correlator(task: Task, threads: int) -> Correlator:
    layout = min(_layouts(task), key=_Layout.cost)
    shares, filters, taps = layout.shares(threads), task.filters, task.taps
    step, move = _staggered(shares * task.channels * _whole(filters)), _move_together[FLOAT32]
    weight_plan, add_up = (
        layout.weight_mover(True, filters, taps * filters, filters, step),
        layout.runner(shares, step, True),
    )

    def run(x: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        points = empty((layout.planes * layout.points, step), FLOAT32)
        add_up(x, gradient, points, None)
        sums = empty((shares, task.channels * taps, filters), FLOAT32)
        move(shares * task.channels, points.size // 4, 0, weight_plan, sums, points, None)
        return summed_shares(sums)

    return run
