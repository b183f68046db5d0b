"""Resizing images. Positions are worked out in the input's own precision, as in PyTorch, so both pick alike."""

import functools
import math
import operator
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from distnn.core import dtypes
from distnn.core.tensor import Tensor, common_device
from distnn.nn.functional.pools import adaptive_average
from distnn.ops.resampling import Shape, resample
from distnn_kernels.axis_maps import AxisMap, AxisMaps
from distnn_kernels.interpolation import cubic_weight, tap_weights

__all__ = ["interpolate", "upsample", "upsample_bilinear", "upsample_nearest"]

_NEAREST = ("nearest", "nearest-exact")
_AXES = dict.fromkeys((*_NEAREST, "area"), (1, 2, 3)) | {
    "linear": (1,),
    "bilinear": (2,),
    "bicubic": (2,),
    "lanczos": (2,),
    "trilinear": (3,),
}


# For each mode with antialiasing, its filter's radius and its weight at a distance within that.
_FILTERS: dict[str, tuple[int, Callable[[np.ndarray], np.ndarray]]] = {
    "bilinear": (1, lambda x: 1 - x),
    "bicubic": (2, lambda x: np.where(x < 1, cubic_weight(x, -0.5, True), cubic_weight(x, -0.5, False))),
    "lanczos": (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
}


def _nearest(inputs: int, outputs: int, step: np.float32, exact: bool) -> AxisMap:
    positions = (np.arange(outputs, dtype=np.float32) + 0.5 * exact) * step
    return AxisMap.from_table(inputs, np.minimum(positions.astype(np.int64), inputs - 1))


def _interpolating(inputs: int, positions: np.ndarray, cubic: bool) -> AxisMap:
    positions = positions if cubic else np.maximum(positions, 0)
    below = np.minimum(np.floor(positions), inputs - 1)
    fraction = (positions - below).clip(0, 1)
    taps = range(-1, 3) if cubic else range(2)
    weights = tap_weights(fraction, len(taps))
    return AxisMap.from_table(inputs, np.add.outer(below, taps).clip(0, inputs - 1), np.stack(weights, 1))


def _antialiasing(inputs: int, outputs: int, step: Any, mode: str) -> AxisMap:
    """Shrinking stretches the filter, so that every input counts."""
    (radius, weight_at), stretch = _FILTERS[mode], max(step, 1)
    centres = (np.arange(outputs, dtype=step.dtype)[:, None] + 0.5) * step
    sources = np.floor(centres - radius * stretch + 0.5).clip(0) + np.arange(2 * math.ceil(radius * stretch) + 1)
    distances = np.abs(sources + 0.5 - centres) / stretch
    weights = np.where((distances < radius) & (sources < inputs), weight_at(distances), 0)
    totals = weights.sum(1, keepdims=True)
    return AxisMap.from_table(inputs, sources, weights / np.where(totals, totals, 1))


def _axis_map(
    inputs: int, outputs: int, scale: float | None, mode: str, align_corners: bool, antialias: bool, real: Any
) -> AxisMap:
    step = 1 / scale if scale else inputs / outputs
    if mode in _NEAREST:
        return _nearest(inputs, outputs, np.float32(step), mode == "nearest-exact")
    if inputs == outputs and (antialias or mode != "bicubic"):
        return AxisMap.identity(inputs)
    step = real((inputs - 1) / (outputs - 1) if outputs > 1 else 0) if align_corners else real(step)
    if antialias:
        return _antialiasing(inputs, outputs, step, mode)
    places = np.arange(outputs, dtype=real)
    return _interpolating(inputs, places * step if align_corners else (places + 0.5) * step - 0.5, mode == "bicubic")


@functools.lru_cache(128)
def _maps(shape: Shape, sizes: Shape, scales: tuple[float | None, ...], mode: str, *options: Any) -> AxisMaps:
    if min(*shape, *sizes) < 1:
        raise RuntimeError(
            f"Input and output sizes should be greater than 0, but got input {list(shape)} and output {list(sizes)}"
        )
    if mode == "nearest" and len(sizes) == 2:  # PyTorch ignores a factor that keeps or doubles an image's side
        scales = tuple(None if size in (own, 2 * own) else scale for own, size, scale in zip(shape[1:], sizes, scales))
    return tuple(_axis_map(*axis, mode, *options) for axis in zip(shape[1:], sizes, scales))


def _one_an_axis(value: Any, space: Shape, name: str) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple):
        return (value,) * len(space)
    if len(value) != len(space):
        raise ValueError(
            f"Input and {name} must have the same number of spatial dimensions, "
            f"but got input with spatial dimensions of {list(space)} and {name}={value}"
        )
    return tuple(value)


def _check_mode(mode: str, axes: int, align_corners: bool | None, antialias: bool) -> None:
    if align_corners is not None and mode in (*_NEAREST, "area"):
        raise ValueError(f"align_corners option can only be set with the interpolating modes, not with {mode!r}")
    if antialias and (mode not in _FILTERS or axes != 2):
        raise ValueError(
            f"Anti-alias option needs one of the modes {list(_FILTERS)} and a 4D input, not {mode!r} and {axes + 2}D"
        )
    if mode not in _AXES:
        raise NotImplementedError(f"Unknown interpolation mode {mode!r}; the modes are {list(_AXES)}")
    if axes not in _AXES[mode]:
        needed = " or ".join(f"{count + 2}D" for count in _AXES[mode])
        raise NotImplementedError(f"Got {axes + 2}D input, but {mode} mode needs {needed} input")
    if mode == "lanczos" and (align_corners or not antialias):
        raise ValueError(f"Lanczos mode needs antialias and no align_corners, but got {antialias=}, {align_corners=}")


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize (batch, channels, *space) to `size`, or by `scale_factor`."""
    common_device(input)
    shape, dtype = input._array.shape, input.dtype
    space = shape[2:]
    if (size is None) == (scale_factor is None):
        raise ValueError(f"exactly one of size or scale_factor should be defined, but got {size=}, {scale_factor=}")
    scales: tuple[float | None, ...] = (None,) * len(space)
    if size is None:
        factors = tuple(map(float, _one_an_axis(scale_factor, space, "scale_factor")))
        sizes = tuple([int(extent * factor) for extent, factor in zip(space, factors)])
        scales = scales if recompute_scale_factor else factors
    elif recompute_scale_factor:
        raise ValueError(f"recompute_scale_factor is not meaningful with an explicit size, but got {size=}")
    else:
        sizes = tuple(map(operator.index, _one_an_axis(size, space, "size")))
    _check_mode(mode, len(space), align_corners, antialias)
    if mode == "area":
        return adaptive_average(input, sizes)
    real = np.float64 if dtype is dtypes.float64 else np.float32
    maps = _maps(shape[1:], sizes, scales, mode, bool(align_corners), bool(antialias), real)
    if dtype.is_floating_point or (dtype is dtypes.uint8 and mode in _NEAREST):
        return resample(input, maps)
    if dtype is not dtypes.uint8 or mode not in _FILTERS:
        raise NotImplementedError(f"{mode} interpolation is not implemented for {dtype}")
    return (resample(input.float(), maps) + 0.5).clamp(0, 255).to(dtype)


def _deprecated(name: str, *arguments: Any) -> Tensor:
    warnings.warn(f"`nn.functional.{name}` is deprecated. Use `nn.functional.interpolate` instead.", stacklevel=3)
    return interpolate(*arguments)


def upsample(
    input: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest", align_corners: bool | None = None
) -> Tensor:
    return _deprecated("upsample", input, size, scale_factor, mode, align_corners)


def upsample_nearest(input: Tensor, size: Any = None, scale_factor: Any = None) -> Tensor:
    return _deprecated("upsample_nearest", input, size, scale_factor)


def upsample_bilinear(input: Tensor, size: Any = None, scale_factor: Any = None) -> Tensor:
    return _deprecated("upsample_bilinear", input, size, scale_factor, "bilinear", True)
