"""Transforms that change pixels' values."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import distnn
from distnn import Tensor
from distnn.vision.transforms import functional as F
from distnn.vision.transforms.base import (
    Sometimes,
    Transform,
    checked_range,
    draw_between,
    draw_boxes,
    draw_corner,
    range_about,
)
from distnn.vision.transforms.functional.geometry import as_pair

_ADJUSTMENTS = (F.adjust_brightness, F.adjust_contrast, F.adjust_saturation, F.adjust_hue)


class Normalize(Transform):
    """(tensor - mean) / std, with one mean and one std for each channel, or for all."""

    def __init__(self, mean: Any, std: Any, inplace: bool = False) -> None:
        super().__init__()
        self.mean, self.std, self.inplace = mean, std, inplace

    def forward(self, tensor: Tensor) -> Tensor:
        return F.normalize(tensor, self.mean, self.std, self.inplace)


class Grayscale(Transform):
    def __init__(self, num_output_channels: int = 1) -> None:
        super().__init__()
        self.num_output_channels = num_output_channels

    def forward(self, img: Any) -> Any:
        return F.rgb_to_grayscale(img, self.num_output_channels)


class RandomGrayscale(Sometimes):
    def __init__(self, p: float = 0.1) -> None:
        super().__init__(p)

    def _change(self, img: Any) -> Any:
        return F.rgb_to_grayscale(img, F.get_image_num_channels(img))


def _jitter_range(name: str, spread: Any, centre: float, least: float, most: float) -> tuple[float, float] | None:
    """None if it would change nothing."""
    low, high = range_about(centre, name, spread)
    low = low if np.ndim(spread) else max(low, least)
    if low < least or high > most:
        raise ValueError(f"{name} values should be between {least} and {most}, but got {spread}")
    return None if low == high == centre else (low, high)


class ColorJitter(Transform):
    """Four adjustments in a random order. Each argument is a range of factors, or how far they go either way."""

    def __init__(self, brightness: Any = 0, contrast: Any = 0, saturation: Any = 0, hue: Any = 0) -> None:
        super().__init__()
        self.brightness = _jitter_range("brightness", brightness, 1, 0, math.inf)
        self.contrast = _jitter_range("contrast", contrast, 1, 0, math.inf)
        self.saturation = _jitter_range("saturation", saturation, 1, 0, math.inf)
        self.hue = _jitter_range("hue", hue, 0, -0.5, 0.5)

    @staticmethod
    def get_params(brightness: Any, contrast: Any, saturation: Any, hue: Any) -> tuple[Any, ...]:
        """The order, and then the four factors."""
        return distnn.randperm(4), *[
            bounds and draw_between(bounds) for bounds in (brightness, contrast, saturation, hue)
        ]

    def forward(self, img: Any) -> Any:
        order, *factors = self.get_params(self.brightness, self.contrast, self.saturation, self.hue)
        for kind in order.tolist():
            if factors[kind] is not None:
                img = _ADJUSTMENTS[kind](img, factors[kind])
        return img


class GaussianBlur(Transform):
    """`sigma` is a number, or a range to draw it from."""

    def __init__(self, kernel_size: Any, sigma: Any = (0.1, 2.0)) -> None:
        super().__init__()
        self.kernel_size, self.sigma = as_pair(kernel_size), checked_range("sigma", np.broadcast_to(sigma, 2))

    def forward(self, img: Any) -> Any:
        return F.gaussian_blur(img, self.kernel_size, draw_between(self.sigma))


class RandomErasing(Sometimes):
    """Overwrite a fraction `scale` of a tensor's area, with height / width in `ratio`.

    `value` is a number, one for each channel, or "random" for normal noise.
    """

    def __init__(
        self,
        p: float = 0.5,
        scale: Sequence[float] = (0.02, 0.33),
        ratio: Sequence[float] = (0.3, 3.3),
        value: Any = 0,
        inplace: bool = False,
    ) -> None:
        super().__init__(p)
        self.scale, self.ratio = checked_range("scale", scale), checked_range("ratio", ratio)
        if scale[0] < 0 or scale[1] > 1:
            raise ValueError(f"scale should be between 0 and 1, but got {scale}")
        if isinstance(value, str) and value != "random":
            raise ValueError(f"If value is str, it should be 'random', not {value!r}")
        self.value, self.inplace = value, inplace

    def _values(self, channels: int, height: int, width: int) -> Tensor:
        if isinstance(self.value, str):
            return distnn.randn(channels, height, width, dtype=distnn.float32)
        if np.size(self.value) not in (1, channels):
            raise ValueError(f"value {self.value} does not match the image's {channels} channels")
        return distnn.tensor(self.value).view(-1, 1, 1)

    def _change(self, img: Any) -> Any:
        channels, rows, columns = F.get_dimensions(img)
        for height, width in draw_boxes(rows * columns, self.scale, self.ratio):
            if height < rows and width < columns:
                values = self._values(channels, height, width)
                return F.erase(img, *draw_corner(rows - height, columns - width), height, width, values, self.inplace)
        return img
