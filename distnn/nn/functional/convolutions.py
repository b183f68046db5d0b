"""Convolutions in one, two and three dimensions."""

import functools
from collections.abc import Callable
from typing import Any

from distnn.core.size import per_axis
from distnn.core.tensor import Tensor, common_device, same_dtype
from distnn.ops.convolution import Windows, convolve
from distnn_kernels.windows import Window

__all__ = ["conv1d", "conv2d", "conv3d"]

Shape = tuple[int, ...]


def _paddings(padding: Shape | str, reaches: list[int], stride: Shape) -> list[tuple[int, int]]:
    """(before, after) for each axis"""
    if not isinstance(padding, str):
        return [(size, size) for size in padding]
    if padding not in ("same", "valid"):
        raise RuntimeError(f"Invalid padding string: {padding!r}; it should be 'valid' or 'same'")
    if padding == "same" and max(stride) > 1:
        raise RuntimeError(f"padding='same' is not supported for strided convolutions, but stride is {list(stride)}")
    return [((reach - 1) // 2, reach // 2) if padding == "same" else (0, 0) for reach in reaches]


@functools.lru_cache(1024)
def _windows(input: Shape, weight: Shape, stride: Shape, padding: Shape | str, dilation: Shape, groups: int) -> Windows:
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
    if input[1] != weight[1] * groups:
        raise RuntimeError(
            f"Given groups={groups}, weight of size {list(weight)}, expected input{list(input)} "
            f"to have {weight[1] * groups} channels, but got {input[1]} channels instead"
        )
    reaches = [(taps - 1) * step + 1 for taps, step in zip(weight[2:], dilation)]
    paddings = _paddings(padding, reaches, stride)
    padded = [size + sum(pair) for size, pair in zip(input[2:], paddings)]
    if any(reach > size for reach, size in zip(reaches, padded)) or (0 in input[2:] and input[0]):
        raise RuntimeError(
            f"Calculated padded input size per channel: {padded}. Kernel size: {reaches}. "
            "Kernel size can't be greater than actual input size"
        )
    outputs = [(size - reach) // step + 1 for size, reach, step in zip(padded, reaches, stride)]
    return tuple(map(Window, input[2:], outputs, weight[2:], stride, [before for before, _ in paddings], dilation))


def batched(input: Tensor, count: int, name: str) -> Tensor:
    """An input of `count` spatial axes, with a batch axis whether or not it had one."""
    ndim = input._array.ndim
    if ndim not in (count + 1, count + 2):
        raise RuntimeError(
            f"Expected {count + 1}D (unbatched) or {count + 2}D (batched) input to {name}, "
            f"but got input of size: {list(input.shape)}"
        )
    return input if ndim == count + 2 else input.unsqueeze(0)


def _convolution(count: int) -> Callable[..., Tensor]:
    name = f"conv{count}d"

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
        same_dtype(name, input, weight, bias)
        images = batched(input, count, name)
        padding = padding if isinstance(padding, str) else per_axis(padding, count, "padding")
        stride, dilation = per_axis(stride, count, "stride"), per_axis(dilation, count, "dilation")
        windows = _windows(images._array.shape, weight._array.shape, stride, padding, dilation, groups)
        if bias is not None and bias._array.shape != weight._array.shape[:1]:
            raise RuntimeError(
                f"Given weight of size {list(weight.shape)}, expected a bias of size [{len(weight)}], "
                f"but got {list(bias.shape)}"
            )
        if not input.is_floating_point():
            raise NotImplementedError(f"{name} is not implemented for {input.dtype}")
        result = convolve(images, weight, bias, windows, groups)
        return result if images is input else result.squeeze(0)

    convolution.__name__ = convolution.__qualname__ = name
    return convolution


conv1d, conv2d, conv3d = map(_convolution, (1, 2, 3))
