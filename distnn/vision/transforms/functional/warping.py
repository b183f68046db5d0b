"""Rotations and other affine maps. Points are (x, y) from the image's top left corner."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

import distnn
from distnn import Tensor
from distnn.nn import functional as F
from distnn.vision.transforms.functional.conversion import as_float_batch, get_image_size, is_tensor_image
from distnn.vision.transforms.functional.geometry import InterpolationMode, pillow_fill


def _shift(offset: Any) -> np.ndarray:
    return np.array([[1, 0, offset[0]], [0, 1, offset[1]], [0, 0, 1]], float)


def _about(centre: Any, angle: float, scale: float = 1, shear: Sequence[float] = (0, 0)) -> np.ndarray:
    """The 3x3 map that shears along x, then along y, scales, and turns clockwise. Angles are in degrees."""
    cos, sin = (round(function(math.radians(angle)), 15) for function in (math.cos, math.sin))
    along_x, along_y = np.tan(np.radians(shear))
    linear = np.eye(3)
    linear[:2, :2] = scale * np.array([[cos, -sin], [sin, cos]]) @ [[1, 0], [-along_y, 1]] @ [[1, -along_x], [0, 1]]
    return _shift(centre) @ linear @ _shift(np.negative(centre))


def _warped(img: Any, forward: np.ndarray, size: Sequence[int], mode: InterpolationMode, fill: Any) -> Any:
    """The image under a map, on a canvas of (width, height)."""
    (width, height), sources = size, np.linalg.inv(forward)[:2]
    if not is_tensor_image(img):
        coefficients = sources.ravel().tolist()
        return img.transform(size, Image.Transform.AFFINE, coefficients, mode.pillow, fillcolor=pillow_fill(fill, img))
    x, y = np.arange(0.5, width)[:, None], np.arange(0.5, height)[:, None, None]
    places = (x * sources[:, 0] + y * sources[:, 1] + sources[:, 2]) * 2 / get_image_size(img) - 1

    def sample(batch: Tensor) -> Tensor:
        grid, colour = (
            batch.new_tensor(places).expand(len(batch), -1, -1, -1),
            batch.new_tensor(fill or 0).view(-1, 1, 1),
        )
        planes = distnn.cat([batch, distnn.ones_like(batch[:, :1])], 1)  # the last shows what the image covers
        values, cover = F.grid_sample(planes, grid, mode.value, align_corners=False).split([batch.shape[1], 1], 1)
        return values if fill is None else values * cover + colour * (1 - cover)

    return as_float_batch(sample, img)


def affine(
    img: Any,
    angle: float,
    translate: Sequence[int],
    scale: float,
    shear: Any,
    interpolation: Any = InterpolationMode.NEAREST,
    fill: Any = None,
    center: Sequence[float] | None = None,
) -> Any:
    """Shear, scale and turn clockwise about the centre, then shift. `shear` is along x, or along (x, y)."""
    shears = np.ravel(shear).tolist() if np.ndim(shear) else [shear, 0]
    if scale <= 0 or len(translate) != 2 or len(shears) not in (1, 2):
        raise ValueError(
            f"expected a positive scale, 2 shifts and 1 or 2 shears, but got {scale}, {translate}, {shear}"
        )
    size = get_image_size(img)
    linear = _about(np.divide(size, 2) if center is None else center, angle, scale, (shears[0], shears[-1]))
    return _warped(img, _shift(translate) @ linear, size, InterpolationMode(interpolation), fill)


def rotate(
    img: Any,
    angle: float,
    interpolation: Any = InterpolationMode.NEAREST,
    expand: bool = False,
    center: Sequence[float] | None = None,
    fill: Any = None,
) -> Any:
    """Turn anticlockwise, by degrees. `expand` enlarges the canvas to hold a turn about the middle."""
    mode, size = InterpolationMode(interpolation), get_image_size(img)
    if not is_tensor_image(img):
        return img.rotate(angle, mode.pillow, expand, center, fillcolor=pillow_fill(fill, img))
    forward = _about(np.divide(size, 2) if center is None else center, -angle)
    if expand:
        corners = (forward @ [[0, size[0]] * 2, [0, 0, size[1], size[1]], [1] * 4])[:2].round(4)
        canvas = np.ceil(corners.max(1)) - np.floor(corners.min(1))
        forward, size = _shift((canvas - size) / 2) @ forward, canvas.astype(int).tolist()
    return _warped(img, forward, size, mode, fill)
