"""Pooling in one, two and three dimensions. Inputs are (batch, channels, *space), or lack the batch."""

import functools
import operator
from collections.abc import Callable
from math import inf, prod
from typing import Any

import numpy as np

from distnn.core import dtypes
from distnn.core.size import integers, per_axis
from distnn.core.tensor import Tensor, common_device, wrap_result
from distnn.nn.functional.convolutions import batched, for_each_rank
from distnn.ops.autocasting import autocasts_to_float32
from distnn.ops.indexing import grid_indices, put_at
from distnn.ops.pooling import max_pool
from distnn.ops.quantized import QuantizedTensor
from distnn.ops.reductions import mean
from distnn.ops.resampling import Shape, resample
from distnn_kernels.axis_maps import AxisMap, AxisMaps
from distnn_kernels.windows import Spans

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d",
    "adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d",
    "avg_pool1d", "avg_pool2d", "avg_pool3d",
    "lp_pool1d", "lp_pool2d", "lp_pool3d",
    "max_pool1d", "max_pool2d", "max_pool3d",
    "max_unpool1d", "max_unpool2d", "max_unpool3d",
]  # fmt: skip


def _window(count: int, kernel_size: Any, stride: Any, padding: Any) -> tuple[Shape, Shape, Shape]:
    taps = per_axis(kernel_size, count, "kernel_size")
    unset = stride is None or (isinstance(stride, tuple | list) and not stride)
    steps = taps if unset else per_axis(stride, count, "stride")
    return taps, steps, per_axis(padding, count, "padding")


def _starts(
    shape: Shape, kernel_size: Shape, stride: Shape, padding: Shape, dilation: Shape, ceil_mode: bool
) -> list[np.ndarray]:
    """For each spatial axis of (channels, *space), where each window starts."""
    if min(*kernel_size, *stride, *dilation) < 1:
        raise RuntimeError(
            f"kernel_size, stride and dilation must be positive, but got {kernel_size=}, {stride=}, {dilation=}"
        )
    if any(not 0 <= pad <= taps // 2 for pad, taps in zip(padding, kernel_size)):
        raise RuntimeError(
            f"pad should be non-negative and at most half of kernel size, but got {padding=} and {kernel_size=}"
        )
    starts = []
    for size, taps, step, pad, gap in zip(shape[1:], kernel_size, stride, padding, dilation):
        count = (size + 2 * pad - (taps - 1) * gap - 1 + (step - 1) * ceil_mode) // step + 1
        if ceil_mode and (count - 1) * step >= size + pad:  # the last window must start before the end
            count -= 1
        if 0 in shape or count < 1:
            raise RuntimeError(
                f"Given input size {list(shape)} and {kernel_size=}, {padding=}, the output size is too small"
            )
        starts.append(np.arange(count) * step - pad)
    return starts


@functools.lru_cache(256)
def _spans(shape: Shape, kernel_size: Shape, stride: Shape, padding: Shape, dilation: Shape, ceil_mode: bool) -> Spans:
    axes = zip(_starts(shape, kernel_size, stride, padding, dilation, ceil_mode), shape[1:], kernel_size, dilation)
    bounds = [
        (np.maximum(starts, starts % gap), np.minimum(starts + (taps - 1) * gap + 1, size))
        for starts, size, taps, gap in axes
    ]
    return Spans(shape[1:], bounds, dilation)


@functools.lru_cache(128)
def _averages(
    shape: Shape,
    kernel_size: Shape,
    stride: Shape,
    padding: Shape,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> AxisMaps:
    all_starts = _starts(shape, kernel_size, stride, padding, (1,) * len(stride), ceil_mode)
    maps: list[AxisMap] = []
    for starts, size, taps, pad in zip(all_starts, shape[1:], kernel_size, padding):
        stops = np.minimum(starts + taps, size + pad)
        first, last = starts.clip(0), stops.clip(None, size)
        counts = stops - starts if counts_padding else last - first
        maps.append(AxisMap.from_ranges(size, first, last, counts if divisor is None else 1 if maps else divisor))
    return tuple(maps)


def _adaptive_bounds(shape: Shape, sizes: Shape) -> list[tuple[np.ndarray, np.ndarray]]:
    if 0 in shape[1:] or min(sizes) < 0:
        raise RuntimeError(
            f"adaptive pooling needs a non-empty space and non-negative output sizes, "
            f"but got input {list(shape)} and output_size={list(sizes)}"
        )
    edges = [(np.arange(count + 1) * size, max(count, 1)) for size, count in zip(shape[1:], sizes)]
    return [(scaled[:-1] // count, -(-scaled[1:] // count)) for scaled, count in edges]


@functools.lru_cache(256)
def _adaptive_spans(shape: Shape, sizes: Shape) -> Spans:
    if not shape[0]:
        raise RuntimeError(f"adaptive max pooling needs at least one channel, but got input {list(shape)}")
    return Spans(shape[1:], _adaptive_bounds(shape, sizes), (1,) * len(sizes))


@functools.lru_cache(128)
def _adaptive_averages(shape: Shape, sizes: Shape) -> AxisMaps:
    axes = zip(shape[1:], _adaptive_bounds(shape, sizes))
    return tuple(AxisMap.from_ranges(size, starts, stops, stops - starts) for size, (starts, stops) in axes)


def _output_size(output_size: Any, space: Shape) -> Shape:
    """None keeps an axis as it is."""
    if not isinstance(output_size, tuple | list):
        return (operator.index(output_size),) * len(space)
    if len(output_size) != len(space):
        raise RuntimeError(f"output_size must have {len(space)} elements, but got {list(output_size)}")
    return tuple([own if size is None else operator.index(size) for size, own in zip(output_size, space)])


def _with_autocast(pool: Callable[..., Any], count: int) -> Callable[..., Any]:
    """PyTorch pools volumes in float32, and anything else in its own dtype."""
    return autocasts_to_float32(pool) if count == 3 else pool


def _maxima(input: Tensor, images: Tensor, spans: Spans, return_indices: bool) -> Any:
    if input._array.dtype.kind == "b":
        raise NotImplementedError(f"max pooling is not implemented for {input.dtype}")
    if images._array.itemsize == 1 and not return_indices:
        values = wrap_result(images._device.kernels.max_pool_bytes(images._array, spans), images._device)
        return values if images is input else values.squeeze(0)
    values, winners = max_pool(images, spans)
    if images is not input:
        values, winners = values.squeeze(0), winners.squeeze(0)
    return (values, winners.long()) if return_indices else values


def _max_pool(count: int, name: str) -> Callable[..., Any]:
    def pool(
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        """The maximum of each window; indices count over the flattened space."""
        if type(input) is QuantizedTensor and input.has_one_scale and not return_indices:
            return input.with_codes(pool(input._codes, kernel_size, stride, padding, dilation, ceil_mode))
        images, window = batched(input, count, name), _window(count, kernel_size, stride, padding)
        spans = _spans(images._array.shape[1:], *window, per_axis(dilation, count, "dilation"), bool(ceil_mode))
        return _maxima(input, images, spans, return_indices)

    return _with_autocast(pool, count)


def _adaptive_max_pool(count: int, name: str) -> Callable[..., Any]:
    def pool(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
        """The maxima of as many even windows as `output_size` asks for."""
        images = batched(input, count, name)
        shape = images._array.shape[1:]
        return _maxima(input, images, _adaptive_spans(shape, _output_size(output_size, shape[1:])), return_indices)

    return _with_autocast(pool, count)


def _avg_pool(count: int, name: str) -> Callable[..., Tensor]:
    def pool(
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        """The mean of each window, or its sum over `divisor_override`."""
        images = batched(input, count, name)
        if divisor_override == 0:
            raise RuntimeError(f"{name}: divisor must be not zero")
        geometry = images._array.shape[1:], *_window(count, kernel_size, stride, padding), bool(ceil_mode)
        maps = _averages(*geometry, bool(count_include_pad), divisor_override)
        if input.is_floating_point():
            result = resample(images, maps)
        elif input.dtype is dtypes.int64:
            sums = resample(images, _averages(*geometry, True, 1))
            shares = functools.reduce(np.multiply.outer, [axis.weights[axis.starts()[:-1]] for axis in maps])
            result = sums.div(sums.new_tensor(np.rint(1 / shares)), rounding_mode="trunc")
        else:
            raise NotImplementedError(f"{name} is not implemented for {input.dtype}")
        return result if images is input else result.squeeze(0)

    return _with_autocast(pool, count)


def adaptive_average(images: Tensor, sizes: Shape) -> Tensor:
    if not images.is_floating_point():
        raise NotImplementedError(f"adaptive average pooling is not implemented for {images.dtype}")
    if sizes.count(1) == len(sizes):
        return mean(images, tuple(range(2, 2 + len(sizes))), True)
    return resample(images, _adaptive_averages(images._array.shape[1:], sizes))


def _adaptive_avg_pool(count: int, name: str) -> Callable[..., Tensor]:
    def pool(input: Tensor, output_size: Any) -> Tensor:
        """The means of as many even windows as `output_size` asks for."""
        images = batched(input, count, name)
        result = adaptive_average(images, _output_size(output_size, images._array.shape[2:]))
        return result if images is input else result.squeeze(0)

    return _with_autocast(pool, count)


def _lp_pool(count: int, name: str) -> Callable[..., Tensor]:
    def pool(input: Tensor, norm_type: float, kernel_size: Any, stride: Any = None, ceil_mode: bool = False) -> Tensor:
        """The root of the sum of the powers in each window."""
        if norm_type == 0:
            raise ValueError(f"{name}: norm_type must be a non-zero value")
        if abs(norm_type) == inf:
            sign = 1 if norm_type > 0 else -1
            return sign * _MAX_POOLS[count - 1](sign * input.abs(), kernel_size, stride, ceil_mode=ceil_mode)
        means = _AVERAGE_POOLS[count - 1](input.pow(norm_type), kernel_size, stride, 0, ceil_mode)
        # This is `means`, but its gradient is zero at zero, where that of the root is infinite.
        guarded = means.sign() * means.abs().relu()
        return (guarded * prod(per_axis(kernel_size, count, "kernel_size"))).pow(1 / norm_type)

    return _with_autocast(pool, count)


def _unpooled_size(space: Shape, window: tuple[Shape, Shape, Shape], output_size: Any) -> Shape:
    natural = tuple((size - 1) * step + taps - 2 * pad for size, taps, step, pad in zip(space, *window))
    if output_size is None:
        return natural
    sizes = integers((output_size,))
    sizes = sizes[2:] if len(sizes) == len(space) + 2 else sizes
    if len(sizes) != len(space) or any(abs(size - own) >= step for size, own, step in zip(sizes, natural, window[1])):
        raise ValueError(
            f"invalid output_size {list(output_size)}: it must be within a stride {list(window[1])} of {list(natural)}"
        )
    return sizes


def _max_unpool(count: int, name: str) -> Callable[..., Tensor]:
    @autocasts_to_float32
    def unpool(
        input: Tensor, indices: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, output_size: Any = None
    ) -> Tensor:
        """Zeros, with each value of `input` at the index that max pooling gave for it."""
        common_device(input, indices)
        space = batched(input, count, name)._array.shape[2:]
        sizes = _unpooled_size(space, _window(count, kernel_size, stride, padding), output_size)
        if indices.dtype is not dtypes.int64 or indices.shape != input.shape:
            raise RuntimeError(
                f"{name}: expected int64 indices of shape {list(input.shape)}, "
                f"but got {indices.dtype} {list(indices.shape)}"
            )
        for index in (int(indices.min()), int(indices.max())) if indices.numel() else ():
            if not 0 <= index < prod(sizes):
                raise RuntimeError(f"Found an invalid max index: {index} (output volumes are of size {list(sizes)})")
        planes = prod(input.shape[:-count])
        places, values = (x.reshape(planes, prod(space)) for x in (indices, input))
        result = put_at(input.new_zeros(planes, prod(sizes)), (0, 1), grid_indices(places, 1), values, False)
        return result.view(*input.shape[:-count], *sizes)

    return unpool


max_pool1d, max_pool2d, max_pool3d = _MAX_POOLS = for_each_rank(_max_pool)
avg_pool1d, avg_pool2d, avg_pool3d = _AVERAGE_POOLS = for_each_rank(_avg_pool)
lp_pool1d, lp_pool2d, lp_pool3d = for_each_rank(_lp_pool)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = for_each_rank(_adaptive_max_pool)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = for_each_rank(_adaptive_avg_pool)
max_unpool1d, max_unpool2d, max_unpool3d = for_each_rank(_max_unpool)
