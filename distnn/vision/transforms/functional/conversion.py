"""Between Pillow's images, arrays and tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

import distnn
from distnn import Tensor
from distnn.core.devices import CPU
from distnn.core.tensor import wrap

_BYTE_CHANNELS = {"L": 1, "P": 1, "RGB": 3, "RGBA": 4}
_MODES = {1: ("L", "I", "I;16", "F"), 2: ("LA",), 3: ("RGB", "YCbCr", "HSV"), 4: ("RGBA", "CMYK", "RGBX")}
_GREY_MODES = {"uint8": "L", "int16": "I;16", "int32": "I", "float32": "F"}


def is_tensor_image(img: Any) -> bool:
    """False for a Pillow image, and an error for anything else."""
    if isinstance(img, Image.Image):
        return False
    if not isinstance(img, Tensor):
        raise TypeError(f"img should be a PIL Image or a Tensor, but got {type(img)}")
    if img.ndim < 2:
        raise TypeError(f"a tensor of shape {tuple(img.shape)} is not an image")
    return True


def get_dimensions(img: Any) -> list[int]:
    """[channels, height, width]"""
    if is_tensor_image(img):
        return [1, *img.shape][-3:]
    return [len(img.getbands()), img.height, img.width]


def get_image_size(img: Any) -> list[int]:
    """[width, height]"""
    return get_dimensions(img)[:0:-1]


def get_image_num_channels(img: Any) -> int:
    return get_dimensions(img)[0]


def pixels_of(pic: Any) -> np.ndarray:
    """A Pillow image or an array as (height, width, channels). It may be read-only."""
    if isinstance(pic, Image.Image):
        if channels := _BYTE_CHANNELS.get(pic.mode):
            width, height = pic.size
            return np.ndarray((height, width, channels), np.uint8, pic.tobytes())
        pic = np.asarray(pic.convert("L") if pic.mode == "1" else pic)
        if pic.dtype.itemsize == 2:  # there are no tensors of uint16
            pic = pic.astype(np.int32)
    elif not isinstance(pic, np.ndarray):
        raise TypeError(f"pic should be PIL Image or ndarray. Got {type(pic)}")
    if pic.ndim not in (2, 3):
        raise ValueError(f"pic should be 2/3 dimensional. Got {pic.ndim} dimensions.")
    return pic if pic.ndim == 3 else pic[:, :, None]


def _fraction_of_white(level: Any) -> Any:
    return level / 255


def scaled_planes(pixels: np.ndarray) -> Tensor:
    """(..., height, width, channels) as (..., channels, height, width), with bytes scaled to [0, 1]."""
    planes = pixels.swapaxes(-1, -2).swapaxes(-2, -3)
    if planes.dtype != np.uint8:
        return distnn.from_numpy(planes.copy())
    dtype = distnn.get_default_dtype().numpy
    return wrap(CPU.kernels.elementwise(_fraction_of_white, dtype, (np.ascontiguousarray(planes),), dtype))


def to_tensor(pic: Any) -> Tensor:
    """A Pillow image, or an array (height, width, channels), as (channels, height, width). Bytes become [0, 1]."""
    return scaled_planes(pixels_of(pic))


def pil_to_tensor(pic: Any) -> Tensor:
    """(channels, height, width), not scaled."""
    if not isinstance(pic, Image.Image):
        raise TypeError(f"pic should be PIL Image. Got {type(pic)}")
    planes = distnn.from_numpy(pixels_of(pic).transpose(2, 0, 1).copy())
    return planes.bool() if pic.mode == "1" else planes


def to_pil_image(pic: Any, mode: str | None = None) -> Image.Image:
    """From a tensor (channels, height, width) or an array (height, width, channels). Floats in [0, 1] become bytes."""
    if isinstance(pic, Tensor):
        pic = (pic.float() if pic.dtype is distnn.bfloat16 else pic).numpy(force=True)
        pic = pic.transpose(1, 2, 0) if pic.ndim == 3 else pic
    elif not isinstance(pic, np.ndarray):
        raise TypeError(f"pic should be Tensor or ndarray. Got {type(pic)}.")
    pixels = pixels_of(pic)
    height, width, channels = pixels.shape
    if channels not in _MODES:
        raise ValueError(f"pic should have 1 to 4 channels. Got {channels} channels.")
    if pixels.dtype.kind == "f":
        pixels = pixels.astype(np.float32) if mode == "F" else (pixels * 255).astype(np.int64).astype(np.uint8)
    if pixels.dtype.name not in (_GREY_MODES if channels == 1 else ["uint8"]):
        raise TypeError(f"Input type {pixels.dtype} is not supported for {channels} channels")
    permitted = [_GREY_MODES[pixels.dtype.name]] if channels == 1 else _MODES[channels]
    if mode not in (None, *permitted):
        raise ValueError(f"Only modes {permitted} are supported for {channels} channels of {pixels.dtype}, not {mode}")
    return Image.frombytes(mode or permitted[0], (width, height), pixels.tobytes())


def brightest(dtype: distnn.dtype) -> int:
    return 1 if dtype.is_floating_point else distnn.iinfo(dtype).max


def convert_image_dtype(image: Tensor, dtype: distnn.dtype = distnn.float32) -> Tensor:
    """Change the dtype, and rescale: floats run from 0 to 1, and integers from 0 to their largest value."""
    if not isinstance(image, Tensor):
        raise TypeError(f"Input img should be Tensor Image. Got {type(image)}")
    source, before, after = image.dtype, brightest(image.dtype), brightest(dtype)
    if before == after:
        return image.to(dtype)
    if dtype.is_floating_point:
        return image.to(dtype) / float(before)
    if source.is_floating_point:
        if dtype.itemsize >= max(4, source.itemsize):
            raise RuntimeError(f"The cast from {source} to {dtype} cannot be performed safely.")
        return (image * (after + 1 - 1e-3)).to(dtype)
    if before > after:
        return (image // ((before + 1) // (after + 1))).to(dtype)
    return image.to(dtype) * ((after + 1) // (before + 1))


def as_float_batch(function: Callable[[Tensor], Tensor], img: Tensor) -> Tensor:
    """Apply a function of floats (batch, channels, height, width) to any tensor image, and keep its dtype."""
    batch = img.reshape(-1, *get_dimensions(img))
    if img.is_floating_point():
        result = function(batch)
    else:
        result = function(batch.float()).round()
        result = (result.clamp(0, 255) if img.dtype is distnn.uint8 else result).to(img.dtype)
    return result.reshape(*img.shape[:-2], *result.shape[-2:])
