"""Max pooling whose windows lie at random steps, drawn anew for each channel of each image."""

from collections.abc import Callable
from math import prod
from typing import Any

from distnn.core.size import per_axis
from distnn.core.tensor import Tensor, same_dtype
from distnn.nn.functional.convolutions import batched
from distnn.ops.autocasting import autocasts_to_float32
from distnn.ops.creation import arange
from distnn.ops.random import rand

__all__ = ["fractional_max_pool2d", "fractional_max_pool3d"]


def _window_places(samples: Tensor, size: int, taps: int, outputs: int) -> Tensor:
    """(batch, channels, outputs, taps), for `samples` of shape (batch, channels, 1)."""
    step, order = (size - taps) / max(outputs - 1, 1), arange(outputs, device=samples.device)
    starts = ((order + samples) * step).long() - (samples * step).long()
    return starts.where(order < outputs - 1, size - taps)[..., None] + arange(taps, device=samples.device)


def _fractional_max_pool(count: int) -> Callable[..., Any]:
    name = f"fractional_max_pool{count}d"

    def pool(
        input: Tensor,
        kernel_size: Any,
        output_size: Any = None,
        output_ratio: Any = None,
        return_indices: bool = False,
        _random_samples: Tensor | None = None,
    ) -> Any:
        """(batch, channels, *space) to a space of `output_size`, or of `output_ratio` times the input's."""
        images, taps = batched(input, count, name), per_axis(kernel_size, count, "kernel_size")
        batch, channels, *space = images.shape
        if output_size is None:
            if output_ratio is None:
                raise ValueError(f"{name} requires specifying either an output_size or an output_ratio")
            ratios = output_ratio if isinstance(output_ratio, tuple | list) else (output_ratio,) * count
            output_size = [int(size * ratio) for size, ratio in zip(space, ratios, strict=True)]
        sizes = per_axis(output_size, count, "output_size")
        if min(*taps, *sizes) < 1 or any(outputs + own - 1 > size for outputs, own, size in zip(sizes, taps, space)):
            raise RuntimeError(f"{name}: {list(sizes)} windows of size {list(taps)} do not fit a space of {space}")
        samples = _random_samples
        if samples is None:
            samples = rand(batch, channels, count, dtype=input.dtype, device=input.device)
        same_dtype(name, input, samples)
        if samples.shape != (batch, channels, count):
            raise RuntimeError(
                f"{name}: expected samples of size {[batch, channels, count]}, not {list(samples.shape)}"
            )
        draws = samples.detach().split(1, 2)
        pixels: Any = 0
        for axis, draw in enumerate(draws[::-1] if count == 2 else draws):  # PyTorch's order
            shape = [1] * (2 * count)
            shape[axis], shape[count + axis] = sizes[axis], taps[axis]
            places = _window_places(draw, space[axis], taps[axis], sizes[axis])
            pixels = pixels * space[axis] + places.view(batch, channels, *shape)
        pixels = pixels.view(*input.shape[:-count], *sizes, prod(taps))
        windows = images.flatten(2).gather(2, pixels.view(batch, channels, prod(sizes + taps)))
        values, winners = windows.view(pixels.shape).max(-1)
        return (values, pixels.gather(-1, winners[..., None]).squeeze(-1)) if return_indices else values

    pool.__name__ = pool.__qualname__ = name
    return autocasts_to_float32(pool)


fractional_max_pool2d, fractional_max_pool3d = map(_fractional_max_pool, (2, 3))
