"""Convolutions in one, two and three dimensions."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from distnn.core.size import per_axis
from distnn.core.tensor import Tensor, common_device, same_dtype
from distnn.ops.autocasting import autocasts_to_half
from distnn.ops.convolution import Windows, convolve
from distnn_kernels.windows import Window

__all__ = ["conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"]

Shape = tuple[int, ...]


def paddings_of(padding: Shape | str, reaches: list[int], stride: Shape) -> list[tuple[int, int]]:
    """(before, after) for each axis"""
    if not isinstance(padding, str):
        return [(size, size) for size in padding]
    if padding not in ("same", "valid"):
        raise RuntimeError(f"Invalid padding string: {padding!r}; it should be 'valid' or 'same'")
    if padding == "same" and max(stride) > 1:
        raise RuntimeError(f"padding='same' is not supported for strided convolutions, but stride is {list(stride)}")
    return [((reach - 1) // 2, reach // 2) if padding == "same" else (0, 0) for reach in reaches]


def _check_options(
    input: Shape, weight: Shape, stride: Shape, padding: Shape | str, dilation: Shape, groups: int
) -> None:
    if len(weight) != len(input):
        raise RuntimeError(f"Expected a weight of {len(input)} dimensions, but got one of size {list(weight)}")
    if min(*stride, *dilation, groups) < 1 or (not isinstance(padding, str) and min(padding) < 0):
        raise RuntimeError(
            f"stride, dilation and groups must be positive and padding non-negative, "
            f"but got {stride=}, {dilation=}, {groups=}, {padding=}"
        )
    if weight[0] < groups or weight[0] % groups or 0 in weight[2:]:
        raise RuntimeError(
            f"Given groups={groups}, expected a non-empty weight whose dimension 0 they divide, "
            f"but got size {list(weight)}"
        )


def _check_channels(input: Shape, weight: Shape, groups: int, expected: int) -> None:
    if input[1] != expected:
        raise RuntimeError(
            f"Given groups={groups}, weight of size {list(weight)}, expected input{list(input)} "
            f"to have {expected} channels, but got {input[1]} channels instead"
        )


@functools.lru_cache(1024)
def _windows(input: Shape, weight: Shape, stride: Shape, padding: Shape | str, dilation: Shape, groups: int) -> Windows:
    _check_options(input, weight, stride, padding, dilation, groups)
    _check_channels(input, weight, groups, weight[1] * groups)
    reaches = [(taps - 1) * step + 1 for taps, step in zip(weight[2:], dilation)]
    paddings = paddings_of(padding, reaches, stride)
    padded = [size + sum(pair) for size, pair in zip(input[2:], paddings)]
    if any(reach > size for reach, size in zip(reaches, padded)) or (0 in input[2:] and input[0]):
        raise RuntimeError(
            f"Calculated padded input size per channel: {padded}. Kernel size: {reaches}. "
            "Kernel size can't be greater than actual input size"
        )
    outputs = [(size - reach) // step + 1 for size, reach, step in zip(padded, reaches, stride)]
    return tuple(map(Window, input[2:], outputs, weight[2:], stride, [before for before, _ in paddings], dilation))


@functools.lru_cache(1024)
def _transposed_windows(
    input: Shape, weight: Shape, stride: Shape, padding: Shape, output_padding: Shape, dilation: Shape, groups: int
) -> Windows:
    """Those of the plain convolution that maps the result back to the input."""
    _check_options(input, weight, stride, padding, dilation, groups)
    _check_channels(input, weight, groups, weight[0])
    if any(not 0 <= extra < max(step, gap) for extra, step, gap in zip(output_padding, stride, dilation)):
        raise RuntimeError(
            f"output padding must be non-negative and smaller than either stride or dilation, "
            f"but got {output_padding=}, {stride=}, {dilation=}"
        )
    sizes = [
        sum(pair) for pair in zip(transposed_size(input[2:], weight[2:], stride, padding, dilation), output_padding)
    ]
    if min(sizes) < 1 or (0 in input[2:] and input[0]):
        raise RuntimeError(f"Given input size {list(input)}, the calculated output size {sizes} is too small")
    return tuple(map(Window, sizes, input[2:], weight[2:], stride, padding, dilation))


def transposed_size(space: Shape, kernel_size: Shape, stride: Shape, padding: Shape, dilation: Shape) -> list[int]:
    """The space of a transposed convolution's result, before any output padding."""
    axes = zip(space, kernel_size, stride, padding, dilation)
    return [(size - 1) * step - 2 * pad + (taps - 1) * gap + 1 for size, taps, step, pad, gap in axes]


def batched(input: Tensor, count: int, name: str) -> Tensor:
    """An input of `count` spatial axes, with a batch axis whether or not it had one."""
    if not isinstance(input, Tensor):
        raise TypeError(f"{name}() takes a Tensor, not {type(input).__name__}")
    ndim = input._array.ndim
    if ndim not in (count + 1, count + 2):
        raise RuntimeError(
            f"Expected {count + 1}D (unbatched) or {count + 2}D (batched) input to {name}, "
            f"but got input of size: {list(input.shape)}"
        )
    return input if ndim == count + 2 else input.unsqueeze(0)


def for_each_rank(make: Callable[[int, str], Callable[..., Any]]) -> list[Callable[..., Any]]:
    """What `_family(count, name)` makes for one, two and three axes, named `family1d` and so on."""
    functions = []
    for count in (1, 2, 3):
        name = f"{make.__name__.lstrip('_')}{count}d"
        functions.append(make(count, name))
        functions[-1].__name__ = functions[-1].__qualname__ = name
    return functions


def _check_operands(name: str, input: Tensor, weight: Tensor, bias: Tensor | None, filters: int) -> None:
    same_dtype(name, input, weight, bias)
    if bias is not None and bias._array.shape != (filters,):
        raise RuntimeError(
            f"Given weight of size {list(weight.shape)}, expected a bias of size [{filters}], "
            f"but got {list(bias.shape)}"
        )
    if input._array.dtype.kind == "b":
        raise NotImplementedError(f"{name} is not implemented for {input.dtype}")


def _conv(count: int, name: str) -> Callable[..., Tensor]:
    @autocasts_to_half
    def convolution(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        """Input (batch, in, *space), weight (out, in / groups, *kernel) and bias (out,) give (batch, out, *space')."""
        common_device(input, weight, bias)
        images, shape = batched(input, count, name), weight._array.shape
        padding = padding if isinstance(padding, str) else per_axis(padding, count, "padding")
        stride, dilation = per_axis(stride, count, "stride"), per_axis(dilation, count, "dilation")
        windows = _windows(images._array.shape, shape, stride, padding, dilation, operator.index(groups))
        _check_operands(name, input, weight, bias, shape[0])
        result = convolve(images, weight, bias, windows, groups)
        return result if images is input else result.squeeze(0)

    return convolution


def _conv_transpose(count: int, name: str) -> Callable[..., Tensor]:
    @autocasts_to_half
    def convolution(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> Tensor:
        """Input (batch, in, *space), weight (in, out / groups, *kernel) and bias (out,) give (batch, out, *space')."""
        common_device(input, weight, bias)
        images, shape = batched(input, count, name), weight._array.shape
        stride, dilation = per_axis(stride, count, "stride"), per_axis(dilation, count, "dilation")
        margins = per_axis(padding, count, "padding"), per_axis(output_padding, count, "output_padding")
        windows = _transposed_windows(images._array.shape, shape, stride, *margins, dilation, operator.index(groups))
        _check_operands(name, input, weight, bias, shape[1] * groups)
        result = convolve(images, weight, bias, windows, groups, transposed=True)
        return result if images is input else result.squeeze(0)

    return convolution


conv1d, conv2d, conv3d = for_each_rank(_conv)
conv_transpose1d, conv_transpose2d, conv_transpose3d = for_each_rank(_conv_transpose)
