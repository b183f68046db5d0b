"""Transforms between kinds of image."""

from typing import Any

import distnn
from distnn import Tensor
from distnn.vision.transforms import functional as F
from distnn.vision.transforms.base import Transform


class ToTensor(Transform):
    """A Pillow image, or an array (height, width, channels), as (channels, height, width). Bytes become [0, 1]."""

    def forward(self, pic: Any) -> Tensor:
        return F.to_tensor(pic)


class PILToTensor(Transform):
    """A Pillow image as (channels, height, width), not scaled."""

    def forward(self, pic: Any) -> Tensor:
        return F.pil_to_tensor(pic)


class ToPILImage(Transform):
    def __init__(self, mode: str | None = None) -> None:
        super().__init__()
        self.mode = mode

    def forward(self, pic: Any) -> Any:
        return F.to_pil_image(pic, self.mode)


class ConvertImageDtype(Transform):
    def __init__(self, dtype: distnn.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, image: Tensor) -> Tensor:
        return F.convert_image_dtype(image, self.dtype)
