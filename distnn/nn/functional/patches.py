"""Moving elements between the channels and the space of images: shuffles, and cutting into sliding blocks."""

import functools
import operator
from math import prod
from typing import Any

import numpy as np

from distnn.core.size import per_axis
from distnn.core.tensor import Tensor, common_device
from distnn.nn.functional.convolutions import batched
from distnn.ops.resampling import Shape, rearrange, resample
from distnn_kernels.axis_maps import AxisMap, AxisMaps

__all__ = ["channel_shuffle", "fold", "pixel_shuffle", "pixel_unshuffle", "unfold"]


def _shuffled_shape(name: str, input: Tensor, factor: int) -> Shape:
    common_device(input)
    if input._array.ndim < 3 or operator.index(factor) < 1:
        raise RuntimeError(
            f"{name} expects at least 3 dimensions and a positive factor, but got size {list(input.shape)} and {factor}"
        )
    return input._array.shape


def _after(leading: int, order: Shape) -> Shape:
    return (*range(leading), *[leading + axis for axis in order])


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """(*, channels * r * r, height, width) to (*, channels, height * r, width * r)"""
    *batch, deep, height, width = _shuffled_shape("pixel_shuffle", input, upscale_factor)
    side = upscale_factor
    channels, spare = divmod(deep, side * side)
    if spare:
        raise RuntimeError(f"pixel_shuffle: {deep} channels are not divisible by the square of {upscale_factor=}")
    parts, shape = (*batch, channels, side, side, height, width), (*batch, channels, height * side, width * side)
    return rearrange(input, parts, _after(len(batch) + 1, (2, 0, 3, 1)), shape)


def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """(*, channels, height * r, width * r) to (*, channels * r * r, height, width)"""
    *batch, channels, height, width = _shuffled_shape("pixel_unshuffle", input, downscale_factor)
    side = downscale_factor
    if height % side or width % side:
        raise RuntimeError(f"pixel_unshuffle: {height=} and {width=} must be divisible by {downscale_factor=}")
    height, width = height // side, width // side
    parts, shape = (*batch, channels, height, side, width, side), (*batch, channels * side * side, height, width)
    return rearrange(input, parts, _after(len(batch) + 1, (1, 3, 0, 2)), shape)


def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    """Interleave the `groups` of channels of (batch, channels, *space)."""
    batch, channels, *space = shape = _shuffled_shape("channel_shuffle", input, groups)
    if channels % groups:
        raise RuntimeError(f"Number of channels must be divisible by groups, but got {channels} and {groups}")
    return rearrange(input, (batch, groups, channels // groups, *space), (0, 2, 1, *range(3, len(shape) + 1)), shape)


@functools.lru_cache(128)
def _blocks(space: Shape, kernel_size: Shape, dilation: Shape, padding: Shape, stride: Shape) -> tuple[Shape, AxisMaps]:
    """((taps, blocks) of each axis, flattened; the maps from each axis to its (taps, blocks))"""
    if min(*kernel_size, *dilation, *stride) < 1 or min(padding) < 0:
        raise RuntimeError(
            f"kernel_size, dilation and stride must be positive and padding non-negative, "
            f"but got {kernel_size=}, {dilation=}, {stride=}, {padding=}"
        )
    parts, maps = [], []
    for size, taps, gap, pad, step in zip(space, kernel_size, dilation, padding, stride):
        starts = np.arange(-pad, size + pad - (taps - 1) * gap, step)
        if not starts.size or size < 1:
            raise RuntimeError(
                f"An image of size {list(space)} has no sliding block of {kernel_size=}, {dilation=}, {padding=}"
            )
        sources = np.add.outer(np.arange(taps) * gap, starts).reshape(-1, 1)
        parts += [taps, len(starts)]
        maps.append(AxisMap.from_table(size, sources, (sources >= 0) & (sources < size)))
    return tuple(parts), tuple(maps)


def _pairs(**sizes: Any) -> list[Shape]:
    return [per_axis(value, 2, name) for name, value in sizes.items()]


_SWAP = (0, 1, 2, 4, 3, 5)  # between (..., taps, blocks, taps, blocks) and (..., taps, taps, blocks, blocks)


def unfold(input: Tensor, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Tensor:
    """The sliding blocks of (batch, channels, height, width), as (batch, channels * taps, blocks)."""
    images = batched(input, 2, "unfold")
    batch, channels, *space = images._array.shape
    if not channels:
        raise RuntimeError(f"unfold expects at least one channel, but got input of size {list(input.shape)}")
    window = _pairs(kernel_size=kernel_size, dilation=dilation, padding=padding, stride=stride)
    parts, maps = _blocks(tuple(space), *window)
    images._exposed()  # the result is planar, and the input is the smaller one to convert
    shape = (*input._array.shape[:-3], channels * prod(parts[::2]), prod(parts[1::2]))
    return rearrange(resample(images, maps), (batch, channels, *parts), _SWAP, shape)


def fold(
    input: Tensor, output_size: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Tensor:
    """Sum the blocks of (batch, channels * taps, blocks) into (batch, channels, *output_size)."""
    blocks = batched(input, 1, "fold")
    batch, rows, count = blocks._array.shape
    parts, maps = _blocks(
        *_pairs(output_size=output_size, kernel_size=kernel_size, dilation=dilation, padding=padding, stride=stride)
    )
    channels, spare = divmod(rows, prod(parts[::2]))
    if spare or not channels or count != prod(parts[1::2]):
        raise RuntimeError(
            f"fold expects a multiple of {prod(parts[::2])} rows and {parts[1]} * {parts[3]} sliding blocks, "
            f"but got input of size {list(input.shape)}"
        )
    shape = (batch, channels, maps[0].outputs, maps[1].outputs)
    spread = rearrange(blocks, (batch, channels, *parts[::2], *parts[1::2]), _SWAP, shape)
    result = resample(spread, tuple(axis.transposed for axis in maps))
    return result if blocks is input else result.squeeze(0)
