"""The linear primitives under padding, average pools, interpolation and shuffles. Each is its own kind of gradient.

Their arguments are trusted; `nn.functional` checks them. A private input gives a result in the same layout.
"""

import functools
from typing import Any

from distnn.autograd.graph import record
from distnn.core.tensor import Tensor, wrap_result
from distnn_kernels.axis_maps import AxisMaps
from distnn_kernels.layout import axis_order, dense_strides

Shape = tuple[int, ...]
Margins = tuple[tuple[int, int], ...]  # (before, after) for every axis

_FILLED_WHOLE = 1 << 15  # elements; a smaller result is filled in one call rather than border by border


def resample(input: Tensor, maps: AxisMaps) -> Tensor:
    """Apply one map along each spatial axis of (batch, channels, *space)."""
    result = wrap_result(input._device.kernels.resample(input._array, maps), input._device)
    return record(result, resample_backward, (input,), maps)


def resample_backward(grad: Tensor, needs: Any, maps: AxisMaps) -> tuple[Tensor]:
    return (resample(grad, tuple([axis.transposed for axis in maps])),)


@functools.lru_cache(1024)
def _strides_like(shape: Shape, model_shape: Shape, model_strides: Shape, itemsize: int) -> Shape:
    return dense_strides(shape, axis_order(model_shape, [model_strides]), itemsize)


def _empty_in_layout_of(input: Tensor, shape: Shape) -> Any:
    array = input._array
    alike = input._private and len(shape) == array.ndim
    strides = _strides_like(shape, array.shape, array.strides, array.itemsize) if alike else None
    return input._device.kernels.empty(shape, array.dtype, strides)


@functools.lru_cache(1024)
def _frame(shape: Shape, margins: Margins) -> tuple[Shape, Any, Any, list[Any]]:
    """(padded shape, key of what is kept, key of where that goes, keys of the borders)"""
    padded = tuple(size + before + after for size, (before, after) in zip(shape, margins))
    kept = tuple(slice(max(-before, 0), size + min(after, 0)) for size, (before, after) in zip(shape, margins))
    inside = tuple(slice(max(before, 0), size - max(after, 0)) for size, (before, after) in zip(padded, margins))
    borders = [
        (*inside[:axis], border)
        for axis, (part, size) in enumerate(zip(inside, padded))
        for border in (slice(0, part.start), slice(part.stop, size))
        if border.start < border.stop
    ]
    return padded, (*kept, ...), (*inside, ...), borders


def constant_pad(input: Tensor, margins: Margins, value: bool | int | float = 0) -> Tensor:
    """Negative margins crop."""
    kernels = input._device.kernels
    shape, kept, inside, borders = _frame(input._array.shape, margins)
    array = _empty_in_layout_of(input, shape)
    for border in [...] if borders and array.size < _FILLED_WHOLE else borders:
        kernels.copy_into(array[border], value)
    kernels.copy_into(array[inside], input._array[kept])
    return record(wrap_result(array, input._device), constant_pad_backward, (input,), margins)


def constant_pad_backward(grad: Tensor, needs: Any, margins: Margins) -> tuple[Tensor]:
    return (constant_pad(grad, tuple([(-before, -after) for before, after in margins])),)


def rearrange(input: Tensor, parts: Shape, order: Shape, shape: Shape) -> Tensor:
    """A copy of `input.reshape(parts).permute(order).reshape(shape)`. `parts` split the axes of `shape`."""
    array, source = _empty_in_layout_of(input, shape), input._array.reshape(parts).transpose(order)
    input._device.kernels.interleave_into(array.reshape(source.shape), source)
    result = wrap_result(array, input._device)
    return record(result, rearrange_backward, (input,), source.shape, order, input._array.shape)


def rearrange_backward(grad: Tensor, needs: Any, parts: Shape, order: Shape, shape: Shape) -> tuple[Tensor]:
    return (rearrange(grad, parts, tuple(map(order.index, range(len(order)))), shape),)
