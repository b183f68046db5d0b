"""Resizing, cropping, padding and flipping."""

import enum
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from distnn import Tensor
from distnn.nn import functional as F
from distnn.vision.transforms.functional.conversion import as_float_batch, get_dimensions, is_tensor_image

_PADDING_MODES = ("constant", "edge", "reflect", "symmetric")


class InterpolationMode(enum.Enum):
    """Calling it also converts Pillow's constants."""

    NEAREST = "nearest"
    NEAREST_EXACT = "nearest-exact"
    BILINEAR = "bilinear"
    BICUBIC = "bicubic"
    BOX = "box"
    HAMMING = "hamming"
    LANCZOS = "lanczos"

    @classmethod
    def _missing_(cls, value: Any) -> "InterpolationMode":
        return cls[Image.Resampling(value).name]

    @property
    def pillow(self) -> Image.Resampling:
        return Image.Resampling[self.name.removesuffix("_EXACT")]


def _listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, Iterable) else [values]


def as_pair(size: Any) -> tuple[int, int]:
    sizes = _listed(size)
    if len(sizes) not in (1, 2):
        raise ValueError(f"Please provide only two dimensions (h, w) for size, not {size}")
    return int(sizes[0]), int(sizes[-1])


def pillow_fill(fill: Any, img: Image.Image) -> Any:
    """A colour for the image's mode, from a number or from one for each channel."""
    channels, convert = len(img.getbands()), float if img.mode == "F" else int
    values = _listed(0 if fill is None else fill)
    if len(values) not in (1, channels):
        raise ValueError(f"fill {fill} does not match the image's {channels} channels")
    colour = tuple(map(convert, values * (channels // len(values))))
    return colour if channels > 1 else colour[0]


def _resized_size(height: int, width: int, size: Any, max_size: int | None) -> tuple[int, int]:
    if len(_listed(size)) != 1:
        if max_size is not None:
            raise ValueError(f"max_size needs size to be the length of the shorter edge, but size is {size}")
        return as_pair(size)
    short = as_pair(size)[0]
    long = short * max(height, width) // min(height, width)
    if max_size is not None and max_size <= short:
        raise ValueError(f"max_size = {max_size} must be greater than the shorter edge's size = {size}")
    if max_size is not None and long > max_size:
        short, long = max_size * short // long, max_size
    return (long, short) if width <= height else (short, long)


def resize(
    img: Any,
    size: Any,
    interpolation: Any = InterpolationMode.BILINEAR,
    max_size: int | None = None,
    antialias: bool | None = True,
) -> Any:
    """To (height, width), or so that the shorter edge has this length. Pillow always antialiases."""
    _, *before = get_dimensions(img)
    (height, width), mode = _resized_size(before[0], before[1], size, max_size), InterpolationMode(interpolation)
    if [height, width] == before:
        return img
    if not is_tensor_image(img):
        return img.resize((width, height), mode.pillow)
    smooths = bool(antialias) and mode.pillow != Image.Resampling.NEAREST
    return as_float_batch(lambda batch: F.interpolate(batch, (height, width), mode=mode.value, antialias=smooths), img)


def _margins(padding: Any) -> list[int]:
    """Left, top, right and bottom."""
    sides = _listed(padding)
    if len(sides) not in (1, 2, 4):
        raise ValueError(f"Padding must be an int or a 1, 2, or 4 element tuple, not {padding}")
    return sides * (4 // len(sides))


def pad(img: Any, padding: Any, fill: Any = 0, padding_mode: str = "constant") -> Any:
    """`padding` is for all sides, for (left and right, top and bottom), or (left, top, right, bottom)."""
    if padding_mode not in _PADDING_MODES:
        raise ValueError(f"Padding mode should be one of {_PADDING_MODES}, not {padding_mode!r}")
    left, top, right, bottom = margins = _margins(padding)
    if padding_mode == "constant":
        if is_tensor_image(img):
            return F.pad(img, (left, right, top, bottom), value=fill)
        return ImageOps.expand(img, (left, top, right, bottom), pillow_fill(fill, img))
    _, height, width = get_dimensions(img)
    rows, columns = (
        np.pad(np.arange(max(-before, 0), size + min(after, 0)), (max(before, 0), max(after, 0)), padding_mode)  # type: ignore[call-overload]
        for size, (before, after) in ((height, margins[1::2]), (width, margins[::2]))
    )
    if is_tensor_image(img):
        return img[..., rows, :][..., columns]
    pixels = np.asarray(img).take(rows, 0).take(columns, 1)
    padded = img.crop((0, 0, len(columns), len(rows)))  # it has the image's mode and palette
    padded.frombytes(pixels.tobytes(), "raw", "1;8" if img.mode == "1" else img.mode)
    return padded


def crop(img: Any, top: int, left: int, height: int, width: int) -> Any:
    """What lies outside the image is zero."""
    if not is_tensor_image(img):
        return img.crop((left, top, left + width, top + height))
    beyond = (-left, -top, left + width - img.shape[-1], top + height - img.shape[-2])
    if max(beyond) > 0:
        img, top, left = pad(img, [max(margin, 0) for margin in beyond]), max(top, 0), max(left, 0)
    return img[..., top : top + height, left : left + width]


def center_crop(img: Any, output_size: Any) -> Any:
    (height, width), (_, *sizes) = as_pair(output_size), get_dimensions(img)
    spares = (sizes[0] - height, sizes[1] - width)
    top, left = (round(spare / 2) if spare >= 0 else -(-spare // 2) for spare in spares)
    return crop(img, top, left, height, width)


def resized_crop(
    img: Any,
    top: int,
    left: int,
    height: int,
    width: int,
    size: Any,
    interpolation: Any = InterpolationMode.BILINEAR,
    antialias: bool | None = True,
) -> Any:
    return resize(crop(img, top, left, height, width), size, interpolation, antialias=antialias)


def hflip(img: Any) -> Any:
    return img.flip(-1) if is_tensor_image(img) else img.transpose(Image.Transpose.FLIP_LEFT_RIGHT)


def vflip(img: Any) -> Any:
    return img.flip(-2) if is_tensor_image(img) else img.transpose(Image.Transpose.FLIP_TOP_BOTTOM)


def erase(img: Tensor, i: int, j: int, h: int, w: int, v: Any, inplace: bool = False) -> Tensor:
    """Write `v` over the `h` by `w` pixels from row `i` and column `j`."""
    if not isinstance(img, Tensor):
        raise TypeError(f"img should be Tensor Image. Got {type(img)}")
    img = img if inplace else img.clone()
    img[..., i : i + h, j : j + w] = v
    return img
