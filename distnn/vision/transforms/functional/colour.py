"""Changes to pixels' values."""

import functools
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance

import distnn
from distnn import Tensor
from distnn.nn import functional as F
from distnn.ops.elementwise import Elementwise
from distnn.vision.transforms.functional.conversion import (
    as_float_batch,
    brightest,
    convert_image_dtype,
    get_image_num_channels,
    is_tensor_image,
    pil_to_tensor,
    to_pil_image,
)
from distnn.vision.transforms.functional.geometry import as_pair

_HASHED = (tuple, float, int)  # by value, unlike tensors
_NORMALIZE = Elementwise(
    "normalize",
    lambda x, mean, std: (x - mean) / std,
    lambda grad, std: grad / std,
    lambda grad, std: -grad / std,
    lambda grad, result, std: -grad * result / std,
)


def _statistics(mean: Any, std: Any, channels: int, dtype: Any, device: Any) -> tuple[Tensor, Tensor]:
    centres, spreads = (distnn.as_tensor(part, dtype, device).reshape(-1, 1, 1) for part in (mean, std))
    if len(centres) not in (1, channels) or len(spreads) not in (1, channels):
        raise RuntimeError(f"mean {mean} and std {std} do not match the image's {channels} channels")
    if not spreads.all():
        raise ValueError(f"std {std} evaluated to zero after conversion to {dtype}, leading to division by zero.")
    return centres, spreads


_constant_statistics = functools.lru_cache(64)(_statistics)


def normalize(tensor: Tensor, mean: Any, std: Any, inplace: bool = False) -> Tensor:
    """(tensor - mean) / std, with one mean and one std for each channel, or for all."""
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
        raise TypeError(f"normalize takes a float tensor, but got {getattr(tensor, 'dtype', type(tensor))}")
    shape = tensor._array.shape
    if len(shape) < 3:
        raise ValueError(f"Expected a tensor image of size (..., C, H, W). Got {shape}")
    mean, std = tuple(mean) if type(mean) is list else mean, tuple(std) if type(std) is list else std
    find = _constant_statistics if type(mean) in _HASHED and type(std) in _HASHED else _statistics
    statistics = find(mean, std, shape[-3], tensor.dtype, tensor._device)
    return _NORMALIZE.apply((tensor, *statistics), tensor if inplace else None)


def _check_channels(img: Tensor) -> None:
    if img.ndim < 3 or img.shape[-3] not in (1, 3):
        raise TypeError(f"expected a tensor image (..., 1 or 3, H, W), but got shape {tuple(img.shape)}")


def rgb_to_grayscale(img: Any, num_output_channels: int = 1) -> Any:
    if num_output_channels not in (1, 3):
        raise ValueError(f"num_output_channels should be either 1 or 3, not {num_output_channels}")
    if not is_tensor_image(img):
        return img.convert("L") if num_output_channels == 1 else img.convert("L").convert("RGB")
    _check_channels(img)
    if img.shape[-3] == 3:
        red, green, blue = img.split(1, -3)
        grey = (0.2989 * red + 0.587 * green + 0.114 * blue).to(img.dtype)
    else:
        grey = img.clone()
    return grey if num_output_channels == 1 else distnn.cat([grey] * 3, -3)


to_grayscale = rgb_to_grayscale


def _adjusted(img: Any, factor: float, enhancer: Any, origin: Any) -> Any:
    """Scale the image's distance from `origin(img)`; `enhancer` is Pillow's class for the same."""
    if factor < 0:
        raise ValueError(f"the {enhancer.__name__.lower()} factor must not be negative, but is {factor}")
    if not is_tensor_image(img):
        return enhancer(img).enhance(factor)
    _check_channels(img)
    return (float(factor) * img + (1.0 - factor) * origin(img)).clamp(0, brightest(img.dtype)).to(img.dtype)


def _mean_grey(img: Tensor) -> Tensor:
    grey = rgb_to_grayscale(img)
    return (grey if grey.is_floating_point() else grey.float()).mean((-3, -2, -1), keepdim=True)


def adjust_brightness(img: Any, brightness_factor: float) -> Any:
    return _adjusted(img, brightness_factor, ImageEnhance.Brightness, lambda img: 0)


def adjust_contrast(img: Any, contrast_factor: float) -> Any:
    return _adjusted(img, contrast_factor, ImageEnhance.Contrast, _mean_grey)


def adjust_saturation(img: Any, saturation_factor: float) -> Any:
    if saturation_factor >= 0 and get_image_num_channels(img) == 1:
        return img
    return _adjusted(img, saturation_factor, ImageEnhance.Color, rgb_to_grayscale)


def _with_hue_turned(img: Tensor, turn: float) -> Tensor:
    """Hue is counted in sixths of a turn, from red."""
    (red, green, blue), value = img.split(1, -3), img.amax(-3, keepdim=True)
    chroma = value - img.amin(-3, keepdim=True)
    unit = chroma.where(chroma > 0, 1.0)
    hue = distnn.where(value == green, 2 + (blue - red) / unit, 4 + (red - green) / unit)
    hue = distnn.where(value == red, (green - blue) / unit, hue) + 6 * turn
    phases = (hue + img.new_tensor([5, 3, 1]).view(3, 1, 1)) % 6
    return value - chroma * distnn.minimum(phases, 4 - phases).clamp(0, 1)


def adjust_hue(img: Any, hue_factor: float) -> Any:
    """Turn the colour wheel by a fraction from -0.5 to 0.5."""
    if not -0.5 <= hue_factor <= 0.5:
        raise ValueError(f"hue_factor ({hue_factor}) is not in [-0.5, 0.5].")
    if get_image_num_channels(img) == 1:
        return img
    if is_tensor_image(img):
        _check_channels(img)
        floats = img if img.is_floating_point() else convert_image_dtype(img)
        return convert_image_dtype(_with_hue_turned(floats, hue_factor), img.dtype)
    hue, *rest = img.convert("HSV").split()
    turned = np.asarray(hue) + np.uint8(int(hue_factor * 255) % 256)  # bytes wrap round, as hues do
    return Image.merge("HSV", [Image.fromarray(turned), *rest]).convert(img.mode)


def gaussian_blur(img: Any, kernel_size: Any, sigma: Any = None) -> Any:
    """`kernel_size` and `sigma` are for both directions, or for (x, y). Edges are reflected."""
    sizes = as_pair(kernel_size)
    sigmas = [0.15 * size + 0.35 for size in sizes] if sigma is None else np.broadcast_to(sigma, 2).tolist()
    if min(sizes) < 1 or not all(size % 2 for size in sizes) or min(sigmas) <= 0:
        raise ValueError(f"kernel_size must be odd and positive, and sigma positive, but got {kernel_size} and {sigma}")
    across, down = (np.exp(-0.5 * ((np.arange(size) - size // 2) / width) ** 2) for size, width in zip(sizes, sigmas))

    def blur(batch: Tensor) -> Tensor:
        channels = batch.shape[1]
        batch = F.pad(batch, [sizes[0] // 2] * 2 + [sizes[1] // 2] * 2, "reflect")
        for taps in (across[None], down[:, None]):
            batch = F.conv2d(batch, batch.new_tensor(taps / taps.sum()).repeat(channels, 1, 1, 1), groups=channels)
        return batch

    if is_tensor_image(img):
        return as_float_batch(blur, img)
    return to_pil_image(as_float_batch(blur, pil_to_tensor(img)), img.mode)
