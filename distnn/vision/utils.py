"""Several images as one."""

from collections.abc import Sequence
from typing import Any

import distnn
from distnn import Tensor
from distnn.vision.transforms.functional import to_pil_image


def _stretched(images: Tensor, value_range: tuple[float, float] | None) -> Tensor:
    low, high = value_range or (float(images.min()), float(images.max()))
    return (images.clamp(low, high) - low) / max(high - low, 1e-5)


@distnn.no_grad()
def make_grid(
    tensor: Tensor | Sequence[Tensor],
    nrow: int = 8,
    padding: int = 2,
    normalize: bool = False,
    value_range: tuple[float, float] | None = None,
    scale_each: bool = False,
    pad_value: float = 0.0,
) -> Tensor:
    """Images (count, channels, H, W) in rows of `nrow`, as one (channels, height, width). Grey becomes RGB."""
    images = tensor.detach() if isinstance(tensor, Tensor) else distnn.stack(tensor)
    if not 2 <= images.ndim <= 4 or not images.numel() or nrow < 1:
        raise ValueError(f"cannot make a grid with nrow={nrow} of images of shape {tuple(images.shape)}")
    images = images[(None,) * (4 - images.ndim)]
    if images.shape[1] == 1:
        images = images.repeat(1, 3, 1, 1)
    if normalize:
        images = distnn.cat([_stretched(part, value_range) for part in (images.split(1) if scale_each else [images])])
    count, channels, height, width = images.shape
    if count == 1:
        return images[0]
    rows, columns = -(-count // nrow), min(nrow, count)
    down, across = height + padding, width + padding
    grid = images.new_full((channels, rows * down + padding, columns * across + padding), pad_value)
    for number, image in enumerate(images):
        top, left = padding + number // columns * down, padding + number % columns * across
        grid[:, top : top + height, left : left + width] = image
    return grid


def save_image(tensor: Tensor | Sequence[Tensor], fp: Any, format: str | None = None, **kwargs: Any) -> None:
    """Write `make_grid(tensor, **kwargs)`, of values from 0 to 1, to a path or a file object."""
    levels = (make_grid(tensor, **kwargs).float() * 255 + 0.5).clamp(0, 255)
    to_pil_image(levels.to(distnn.uint8)).save(fp, format=format)
