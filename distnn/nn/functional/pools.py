"""Pooling in one, two and three dimensions."""

import functools
from collections.abc import Callable
from typing import Any

from distnn.core.size import per_axis
from distnn.core.tensor import Tensor, common_device
from distnn.nn.functional.convolutions import batched
from distnn.ops.pooling import max_pool
from distnn_kernels.windows import Spans

__all__ = ["max_pool1d", "max_pool2d", "max_pool3d"]

Shape = tuple[int, ...]


def _axis_spans(size: int, taps: int, stride: int, padding: int, dilation: int, ceil_mode: bool) -> tuple[range, ...]:
    reach = (taps - 1) * dilation + 1
    count = (size + 2 * padding - reach + (stride - 1) * ceil_mode) // stride + 1
    if ceil_mode and (count - 1) * stride >= size + padding:  # the last window must start before the end
        count -= 1
    starts = range(-padding, count * stride - padding, stride)
    return tuple(
        range(start % dilation if start < 0 else start, min(start + reach, size), dilation) for start in starts
    )


@functools.lru_cache(256)
def _spans(shape: Shape, kernel_size: Shape, stride: Shape, padding: Shape, dilation: Shape, ceil_mode: bool) -> Spans:
    if min(*kernel_size, *stride, *dilation) < 1:
        raise RuntimeError(
            f"kernel_size, stride and dilation must be positive, but got {kernel_size=}, {stride=}, {dilation=}"
        )
    if any(not 0 <= pad <= taps // 2 for pad, taps in zip(padding, kernel_size)):
        raise RuntimeError(
            f"pad should be non-negative and at most half of kernel size, but got {padding=} and {kernel_size=}"
        )
    spans = tuple(_axis_spans(*axis, ceil_mode) for axis in zip(shape[1:], kernel_size, stride, padding, dilation))
    if 0 in shape or not all(spans):
        raise RuntimeError(
            f"Given input size {list(shape)} and {kernel_size=}, {padding=}, the output size is too small"
        )
    return spans


def _max_pool(count: int) -> Callable[..., Any]:
    name = f"max_pool{count}d"

    def pool(
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        """The maximum of each window of (batch, channels, *space); indices count over the flattened space."""
        common_device(input)
        if input._array.dtype.kind == "b":
            raise NotImplementedError(f"{name} is not implemented for {input.dtype}")
        images = batched(input, count, name)
        sizes = {
            "kernel_size": kernel_size,
            "stride": kernel_size if stride in (None, (), []) else stride,
            "padding": padding,
            "dilation": dilation,
        }
        spans = _spans(
            images._array.shape[1:], *[per_axis(size, count, key) for key, size in sizes.items()], bool(ceil_mode)
        )
        values, winners = max_pool(images, spans)
        results = [
            x if images is input else x.squeeze(0) for x in ((values, winners.long()) if return_indices else (values,))
        ]
        return tuple(results) if return_indices else results[0]

    pool.__name__ = pool.__qualname__ = name
    return pool


max_pool1d, max_pool2d, max_pool3d = map(_max_pool, (1, 2, 3))
