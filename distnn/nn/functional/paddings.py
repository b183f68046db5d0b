"""Padding with a constant, or with the tensor's own elements."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from distnn.autograd import modes
from distnn.core import dtypes
from distnn.core.size import integers
from distnn.core.tensor import Tensor, common_device
from distnn.ops.autocasting import call_cast
from distnn.ops.creation import number_for
from distnn.ops.resampling import Margins, Shape, constant_pad, resample
from distnn_kernels.axis_maps import AxisMap, AxisMaps

__all__ = ["pad"]


def _reflected(size: int, before: int, after: int) -> np.ndarray:
    if max(before, after) >= size:
        raise RuntimeError(
            f"Padding size should be less than the corresponding input dimension, "
            f"but got padding ({before}, {after}) at a dimension of size {size}"
        )
    return size - 1 - np.abs(size - 1 - np.abs(np.arange(-before, size + after)))


def _replicated(size: int, before: int, after: int) -> np.ndarray:
    return np.arange(-before, size + after).clip(0, size - 1)


def _wrapped(size: int, before: int, after: int) -> np.ndarray:
    """Negative padding crops first, and what is left wraps round."""
    kept = np.arange(max(-before, 0), size + min(after, 0))
    if max(before, after) > len(kept):
        raise RuntimeError(
            f"Padding value causes wrapping around more than once: ({before}, {after}) at a dimension of size {size}"
        )
    return kept.take(np.arange(-max(before, 0), len(kept) + max(after, 0)), mode="wrap")


_SOURCES: dict[str, Callable[[int, int, int], np.ndarray]] = {
    "reflect": _reflected,
    "replicate": _replicated,
    "circular": _wrapped,
}


@functools.lru_cache(1024)
def _margins(shape: Shape, pad: Shape) -> Margins:
    if len(pad) % 2 or len(pad) > 2 * len(shape):
        raise RuntimeError(
            f"Padding length must be divisible by 2 and at most twice the number of dimensions, "
            f"but got {list(pad)} for an input of size {list(shape)}"
        )
    return ((0, 0),) * (len(shape) - len(pad) // 2) + tuple(zip(pad[::2], pad[1::2]))[::-1]


@functools.lru_cache(1024)
def _cropping_margins(shape: Shape, pad: Shape) -> Margins:
    margins = _margins(shape, pad)
    if any(size + min(before, 0) + min(after, 0) < 0 for size, (before, after) in zip(shape, margins)):
        raise RuntimeError(f"The input size {list(shape)}, plus negative padding {list(pad)}, gives a negative size")
    return margins


@functools.lru_cache(128)
def _maps(shape: Shape, pad: Shape, mode: str) -> AxisMaps:
    margins, count = _margins(shape, pad), len(pad) // 2
    if mode not in _SOURCES:
        raise NotImplementedError(f"Unrecognised padding mode {mode!r}; the modes are {['constant', *_SOURCES]}")
    if not 1 <= count <= 3 or len(shape) - count not in (1, 2):
        raise NotImplementedError(
            f"Padding size {len(pad)} is not supported for a {len(shape)}D input: {mode} padding covers the last "
            "1, 2 or 3 dimensions, which follow the channels and an optional batch"
        )
    axes = [(size, *margin) for size, margin in zip(shape[-count:], margins[-count:])]
    least = 0 if mode == "circular" else 1
    if (least and 0 in shape[-count - 1 :]) or min(map(sum, axes)) < least:
        raise RuntimeError(f"{mode} padding {list(pad)} of an input of size {list(shape)} leaves an empty image")
    return tuple(AxisMap.from_table(axis[0], _SOURCES[mode](*axis)) for axis in axes)


def _extended(input: Tensor, maps: AxisMaps) -> Tensor:
    if input._array.ndim == len(maps) + 2:
        return resample(input, maps)
    return resample(input.unsqueeze(0), maps).squeeze(0)


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """`pad` holds (before, after) for the last dimension, then for the one before it, and so on. Negatives crop.

    The modes are "constant", "reflect", "replicate" and "circular".
    """
    common_device(input)
    if not isinstance(pad, tuple | list):
        raise TypeError(f"pad(): argument 'pad' must be a tuple of ints, not {type(pad).__name__}")
    shape, sizes = input._array.shape, integers((pad,))
    if mode == "constant":
        return constant_pad(
            input, _cropping_margins(shape, sizes), number_for(input.dtype, 0 if value is None else value)
        )
    if value:
        raise RuntimeError(f'Padding mode "{mode}" doesn\'t take in value argument, but got {value}')
    maps = _maps(shape, sizes, mode)
    if modes.mode.autocast and (mode == "replicate" or (mode == "reflect" and len(maps) < 3)):  # PyTorch's choice
        return call_cast(_extended, (input, maps), {}, dtypes.float32)
    return _extended(input, maps)
