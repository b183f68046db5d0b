"""Convolutions and linear layers with uint8 activations and int8 weights, on the register tile.

Padding is put in memory, as the zero point. Every pixel then has all its taps, so that one correction for the zero
point serves a whole filter, and a line of taps can be padded to whole words with weights of zero.
"""

import functools
from math import inf, prod
from typing import Annotated, NamedTuple

import numpy as np

from distnn_kernels.cpu.channels import channels_last, empty_channels_last
from distnn_kernels.cpu.convolution_plan import plan_pixels
from distnn_kernels.cpu.convolution_task import Task
from distnn_kernels.cpu.integer_tile import ACTIVATION, PER_WORD, WEIGHT, multiply_codes
from distnn_kernels.cpu.jit import LANES, Floats, Ints, Longs, Pointer, kernel
from distnn_kernels.cpu.jit.values import FLOAT32, INT32
from distnn_kernels.cpu.mapping import contiguous, copy_into
from distnn_kernels.cpu.memory import empty
from distnn_kernels.cpu.tile import multiply_cycles, panel_width
from distnn_kernels.layout import ceil_div
from distnn_kernels.windows import Window

__all__ = ["IntegerFilters"]

Grid = tuple[float, int]  # (scale, zero point)
Activations = Annotated[Pointer, ACTIVATION.name]
_UINT8 = np.dtype(np.uint8)


@functools.cache
def _sweeper(is_depthwise: bool) -> kernel:
    def sweep(
        start: int, stop: int, target: Pointer, source: Activations, weights: Ints,
        weight_sums: Ints, scales: Floats, bias: Floats,
        zero_point: int, gain: float, bias_gain: float, shift: float, floor: float,
        slabs: Longs, regions: Longs, pairs: Longs, slab_count: int, images: int, batch: int,
        source_image: int, target_image: int, groups: int, channels: int, filters: int, width: int,
    ) -> None:  # fmt: skip
        """An item is one panel of filters of one group, over one slab of one chunk. A slab has a single region."""
        panels = (filters + width - 1) // width
        for item in range(start, stop):
            place, packed = divmod(item, groups * panels)
            group, panel = divmod(packed, panels)
            slab, image, first = slabs + 4 * (place % slab_count), place // slab_count * images, packed * width
            region = regions + 5 * slab[2]
            blocks, words = region[3], region[4]
            multiply_codes(
                is_depthwise, weight_sums + first, scales + first, bias + first,
                zero_point, gain, bias_gain, shift, floor,
                target + (image * target_image + slab[1] + group * filters + panel * width),
                min(width, filters - panel * width),
                source + (image * source_image + slab[0] + (first if is_depthwise else group * channels)), PER_WORD,
                weights + first * blocks * words, width,
                pairs + 2 * region[0], region[1] * min(images, batch - image), pairs + 2 * region[2], blocks, words,
            )  # fmt: skip

    return kernel(sweep, f"{is_depthwise=}")


class _Plan(NamedTuple):
    depth: int  # neighbouring elements that a block reads
    padded_shape: tuple[int, ...] | None  # (batch, *space, channels), unless the source can be read where it is
    inside: tuple[slice, ...]
    items: int
    cycles: int
    arguments: tuple


def _is_depthwise(groups: int, channels: int, filters: int) -> bool:
    """Such groups are packed as the filters of a single one."""
    return groups > 1 and channels == filters == 1


@functools.lru_cache(512)
def _plan(windows: tuple[Window, ...], batch: int, groups: int, channels: int, filters: int) -> _Plan:
    space = [max((w.outputs - 1) * w.stride + w.reach, w.padding + w.inputs) for w in windows]
    unpadded = tuple(window._replace(inputs=size, padding=0) for window, size in zip(windows, space))
    task = Task(unpadded, False, batch, groups, channels, filters, ACTIVATION)
    pixel = groups * channels
    if _is_depthwise(groups, channels, filters):
        groups, filters = 1, groups
    width = panel_width(filters, INT32)
    images, slabs, regions, pairs = plan_pixels(task, width)
    blocks, depth = regions[0, 3:].tolist()
    words = regions[:, 4] = ceil_div(depth, PER_WORD)
    for first_block in regions[:, 2]:
        pairs[first_block : first_block + blocks, 1] = np.arange(blocks) * words * width
    panels, tables = groups * ceil_div(filters, width), (slabs, regions, pairs, len(slabs), images, batch)
    reads_in_place = unpadded == windows and depth % PER_WORD == 0 and ACTIVATION == _UINT8
    return _Plan(
        depth,
        None if reads_in_place else (batch, *space, pixel),
        (slice(None), *[slice(window.padding, window.padding + window.inputs) for window in windows]),
        ceil_div(batch, images) * len(slabs) * panels,
        multiply_cycles(batch * prod(task.target_space) * (blocks * words + 4) * panels * width, INT32),
        (*tables, task.source_image, task.target_image, groups, channels, filters, width),
    )


def _padded(pixels: np.ndarray, zero_point: int, plan: _Plan) -> np.ndarray:
    size = prod(plan.padded_shape or ())
    memory = empty((size + LANES,), ACTIVATION)  # the last word or vector may reach past the last pixel
    if size > pixels.size:
        memory.fill(zero_point)
    copy_into(memory[:size].reshape(plan.padded_shape)[plan.inside], pixels)
    return memory


def _joined_groups(matrices: np.ndarray) -> np.ndarray:
    """Groups with too few filters to fill a vector become one, with zeros between them."""
    groups, taps, channels, filters = matrices.shape
    count = max(count for count in range(1, max(LANES // filters, 1) + 1) if groups % count == 0)
    if count == 1:
        return matrices
    joined = np.zeros((groups // count, taps, count, channels, count, filters), matrices.dtype)
    for member in range(count):
        joined[:, :, member, :, member] = matrices[member::count]
    return joined.reshape(groups // count, taps, count * channels, count * filters)


def _aligned(array: np.ndarray) -> np.ndarray:
    memory = np.empty(array.nbytes + 64, np.uint8)
    result = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % 64)
    result[...] = array
    return result


class IntegerFilters:
    """A layer's int8 weight (filters, channels of a group, *taps), with a float32 scale and bias for each filter."""

    def __init__(self, weight: np.ndarray, scales: np.ndarray, bias: np.ndarray, groups: int) -> None:
        rows = weight.reshape(len(weight), -1)
        sums, positive = rows.sum(1, np.int64), rows.clip(0).sum(1, np.int64)
        if 255 * max(positive.max(), (positive - sums).max()) >= 2**31:
            raise RuntimeError(f"sums over {rows.shape[1]} inputs could overflow int32; leave this layer unquantized")
        matrices = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1).transpose(0, 3, 2, 1)
        is_depthwise = _is_depthwise(groups, *matrices.shape[2:])
        self._matrices = matrices.swapaxes(0, 3) if is_depthwise else _joined_groups(matrices)
        groups, _, channels, filters = self._matrices.shape
        self._sizes = (filters, 1, 1) if is_depthwise else (groups, channels, filters)
        self._sweep, self._filters, self._width = _sweeper(is_depthwise), len(weight), panel_width(filters, INT32)
        margins = ((0, 0), (0, -filters % self._width))
        vectors = sums.astype(INT32), scales.astype(FLOAT32), bias.astype(FLOAT32)
        self._vectors = [np.pad(vector.reshape(groups, filters), margins) for vector in vectors]
        self._packed: dict[int, np.ndarray] = {}

    def _pack(self, depth: int) -> np.ndarray:
        """(groups, panels, blocks, words, width, elements of a word), padded with zeros"""
        groups, _, _, filters = self._matrices.shape
        blocks = self._matrices.astype(WEIGHT).reshape(groups, -1, depth, filters)
        blocks = np.pad(blocks, ((0, 0), (0, 0), (0, -depth % PER_WORD), (0, -filters % self._width)))
        words = blocks.reshape(*blocks.shape[:2], ceil_div(depth, PER_WORD), PER_WORD, -1, self._width)
        return self._packed.setdefault(depth, _aligned(words.transpose(0, 4, 1, 2, 5, 3)))

    def _run(
        self, target: np.ndarray, pixels: np.ndarray, windows: tuple[Window, ...],
        source_grid: Grid, target_grid: Grid | None, relu: bool,
    ) -> None:  # fmt: skip
        """`pixels` is contiguous, of shape (batch, *space, channels)."""
        plan, (scale, zero_point) = _plan(windows, len(pixels), *self._sizes), source_grid
        weights = self._packed[plan.depth] if plan.depth in self._packed else self._pack(plan.depth)
        source = pixels if plan.padded_shape is None else _padded(pixels, zero_point, plan)
        step, shift = target_grid or (1.0, 0)
        floor = shift if relu else 0 if target_grid else -inf
        self._sweep[target.dtype](
            plan.items, plan.cycles, target, source, weights, *self._vectors,
            zero_point, scale / step, 1 / step, float(shift), float(floor), *plan.arguments,
        )  # fmt: skip

    def convolve(
        self, x: np.ndarray, windows: tuple[Window, ...], source_grid: Grid, target_grid: Grid, relu: bool
    ) -> np.ndarray:
        """uint8 (batch, channels, *space) to channels-last uint8 (batch, filters, *space')"""
        target = empty_channels_last((len(x), self._filters, *[window.outputs for window in windows]), _UINT8)
        if target.size:
            pixels = channels_last(x).transpose(0, *range(2, x.ndim), 1)
            self._run(target, pixels, windows, source_grid, target_grid, relu)
        return target

    def linear(self, x: np.ndarray, source_grid: Grid, target_grid: Grid | None, relu: bool) -> np.ndarray:
        """uint8 (*, channels) to (*, filters), which is float32 if it has no grid"""
        target = empty((*x.shape[:-1], self._filters), _UINT8 if target_grid else FLOAT32)
        if rows := target.size // self._filters:
            windows = (Window(rows, rows, 1, 1, 0, 1),)
            self._run(target, contiguous(x).reshape(1, rows, -1), windows, source_grid, target_grid, relu)
        return target
