"""Transforms that move pixels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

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
from distnn.vision.transforms.functional.geometry import InterpolationMode, as_pair

Box = tuple[int, int, int, int]  # top, left, height, width


class Resize(Transform):
    """To (height, width), or so that the shorter edge has this length and the longer at most `max_size`."""

    def __init__(
        self,
        size: Any,
        interpolation: Any = InterpolationMode.BILINEAR,
        max_size: int | None = None,
        antialias: bool | None = True,
    ) -> None:
        super().__init__()
        as_pair(size)
        self.size, self.max_size, self.antialias = size, max_size, antialias
        self.interpolation = InterpolationMode(interpolation)

    def forward(self, img: Any) -> Any:
        return F.resize(img, self.size, self.interpolation, self.max_size, self.antialias)


class CenterCrop(Transform):
    def __init__(self, size: Any) -> None:
        super().__init__()
        self.size = as_pair(size)

    def forward(self, img: Any) -> Any:
        return F.center_crop(img, self.size)


class Pad(Transform):
    def __init__(self, padding: Any, fill: Any = 0, padding_mode: str = "constant") -> None:
        super().__init__()
        self.padding, self.fill, self.padding_mode = padding, fill, padding_mode

    def forward(self, img: Any) -> Any:
        return F.pad(img, self.padding, self.fill, self.padding_mode)


class RandomCrop(Transform):
    """Pad, and then crop at a random place."""

    def __init__(
        self, size: Any, padding: Any = None, pad_if_needed: bool = False, fill: Any = 0, padding_mode: str = "constant"
    ) -> None:
        super().__init__()
        self.size, self.padding, self.pad_if_needed = as_pair(size), padding, pad_if_needed
        self.fill, self.padding_mode = fill, padding_mode

    @staticmethod
    def get_params(img: Any, output_size: Sequence[int]) -> Box:
        (_, *before), (height, width) = F.get_dimensions(img), output_size
        spare = before[0] - height, before[1] - width
        if min(spare) < 0:
            raise ValueError(f"Required crop size {(height, width)} is larger than input image size {tuple(before)}")
        top, left = draw_corner(*spare) if any(spare) else spare
        return top, left, height, width

    def forward(self, img: Any) -> Any:
        if self.padding is not None:
            img = F.pad(img, self.padding, self.fill, self.padding_mode)
        if self.pad_if_needed:
            lacking = [max(0, needed - size) for needed, size in zip(self.size[::-1], F.get_image_size(img))]
            img = F.pad(img, lacking, self.fill, self.padding_mode)
        return F.crop(img, *self.get_params(img, self.size))


class RandomResizedCrop(Transform):
    """Crop a fraction `scale` of the area, with width / height in `ratio`, and resize it."""

    def __init__(
        self,
        size: Any,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: Any = InterpolationMode.BILINEAR,
        antialias: bool | None = True,
    ) -> None:
        super().__init__()
        self.size, self.scale, self.ratio = as_pair(size), checked_range("scale", scale), checked_range("ratio", ratio)
        self.interpolation, self.antialias = InterpolationMode(interpolation), antialias

    @staticmethod
    def get_params(img: Any, scale: Sequence[float], ratio: Sequence[float]) -> Box:
        _, rows, columns = F.get_dimensions(img)
        for width, height in draw_boxes(rows * columns, scale, ratio):
            if 0 < height <= rows and 0 < width <= columns:
                return *draw_corner(rows - height, columns - width), height, width
        height, width = min(rows, round(columns / min(ratio))), min(columns, round(rows * max(ratio)))
        return (rows - height) // 2, (columns - width) // 2, height, width

    def forward(self, img: Any) -> Any:
        box = self.get_params(img, self.scale, self.ratio)
        return F.resized_crop(img, *box, self.size, self.interpolation, self.antialias)


class RandomHorizontalFlip(Sometimes):
    def _change(self, img: Any) -> Any:
        return F.hflip(img)


class RandomVerticalFlip(Sometimes):
    def _change(self, img: Any) -> Any:
        return F.vflip(img)


class RandomRotation(Transform):
    """`degrees` is a range, or how far to turn either way."""

    def __init__(
        self,
        degrees: Any,
        interpolation: Any = InterpolationMode.NEAREST,
        expand: bool = False,
        center: Sequence[float] | None = None,
        fill: Any = 0,
    ) -> None:
        super().__init__()
        self.degrees, self.interpolation = range_about(0, "degrees", degrees), InterpolationMode(interpolation)
        self.expand, self.center, self.fill = expand, center, fill

    get_params = staticmethod(draw_between)

    def forward(self, img: Any) -> Any:
        return F.rotate(img, self.get_params(self.degrees), self.interpolation, self.expand, self.center, self.fill)


class RandomAffine(Transform):
    """`translate` is the largest shift, as fractions of (width, height). `shear` is a range for x, or two for x, y."""

    def __init__(
        self,
        degrees: Any,
        translate: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
        shear: Any = None,
        interpolation: Any = InterpolationMode.NEAREST,
        fill: Any = 0,
        center: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        if translate is not None and (len(translate) != 2 or not all(0 <= part <= 1 for part in translate)):
            raise ValueError(f"translate should be two fractions between 0 and 1, but got {translate}")
        self.degrees, self.translate = range_about(0, "degrees", degrees), translate
        self.scale = None if scale is None else checked_range("scale", scale)
        self.shear = shear if shear is None or np.size(shear) == 4 else range_about(0, "shear", shear)
        self.interpolation, self.fill, self.center = InterpolationMode(interpolation), fill, center

    @staticmethod
    def get_params(degrees: Any, translate: Any, scale_ranges: Any, shears: Any, img_size: Any) -> tuple[Any, ...]:
        angle, shift, shear = draw_between(degrees), [0, 0], [0.0, 0.0]
        if translate is not None:
            shift = [round(draw_between((-part * size, part * size))) for part, size in zip(translate, img_size)]
        scale = 1.0 if scale_ranges is None else draw_between(scale_ranges)
        for axis in range(0 if shears is None else len(shears) // 2):
            shear[axis] = draw_between(shears[2 * axis : 2 * axis + 2])
        return angle, tuple(shift), scale, tuple(shear)

    def forward(self, img: Any) -> Any:
        size = F.get_image_size(img)
        angle, shift, scale, shear = self.get_params(self.degrees, self.translate, self.scale, self.shear, size)
        return F.affine(img, angle, shift, scale, shear, self.interpolation, self.fill, self.center)
