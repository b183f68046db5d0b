"""Dropout. A mask is a function of each element's position and a key, so backward recomputes it."""

import warnings
from typing import Any

from distnn.core.random import default_generator
from distnn.core.tensor import Tensor
from distnn.ops.activations import SELU_ALPHA, SELU_SCALE
from distnn.ops.elementwise import FLOAT_ONLY, Elementwise, same_op
from distnn.ops.normalization import widened
from distnn_kernels.formula import Bits, Position, where

__all__ = ["alpha_dropout", "dropout", "dropout1d", "dropout2d", "dropout3d", "feature_alpha_dropout"]

_SELU_FLOOR = -SELU_SCALE * SELU_ALPHA


def _dropped(x: Any, p: Any, scale: Any, position: Any, key: Any) -> Any:
    return x * where(position.uniform(key) < p, 0, scale)


_DROPOUT = Elementwise("dropout", _dropped, same_op, domain=FLOAT_ONLY)


def check_probability(p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")


def _drops(input: Tensor, p: float, training: bool) -> bool:
    check_probability(p)
    if not training or p == 0:
        return False
    if not input.is_floating_point():
        raise RuntimeError(f"dropout needs a floating point input, but got {input.dtype}")
    return True


def _masked(input: Tensor, p: float, scale: float, inplace: bool, mask_axes: int | None = None) -> Tensor:
    """With `mask_axes`, only that many leading axes have random draws; the others share them."""
    if mask_axes is None and input._spread is not None:
        return input._spread.each_part(lambda x: _masked(x, p, scale, inplace), inplace)
    if mask_axes is None:
        position, key = Position(input._array.shape), Bits(default_generator.next_mask_key())
        return _DROPOUT(input, float(p), scale, position, key, into=input if inplace else None)
    if input.ndim < mask_axes:
        raise RuntimeError(f"dropping channels needs at least {mask_axes} dimensions, but got {list(input.shape)}")
    ones = widened(input.new_ones(input.shape[:mask_axes] + (1,) * (input.ndim - mask_axes)))
    factors = _masked(ones, p, scale, True)
    return input.mul_(factors) if inplace else (input * factors).to(input.dtype)


def _dropout(input: Tensor, p: float, training: bool, inplace: bool, mask_axes: int | None) -> Tensor:
    if not _drops(input, p, training):
        return input
    return _masked(input, p, 1 / (1 - p) if p < 1 else 0.0, inplace, mask_axes)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """While training, zero each element with probability `p` and scale the others by 1 / (1 - p)."""
    return _dropout(input, p, training, inplace, None)


def dropout1d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Drop whole channels of ([batch,] channels, length)."""
    if input.ndim not in (2, 3):
        raise RuntimeError(f"dropout1d: expected a 2D or 3D input, but got shape {list(input.shape)}")
    return _dropout(input, p, training, inplace, input.ndim - 1)


def dropout2d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Drop whole channels of (batch, channels, height, width). The first axis is always the batch."""
    if input.ndim != 4:
        warnings.warn(f"dropout2d reads its {input.ndim}D input as (batch, channels, *); it expects 4D.", stacklevel=2)
    return _dropout(input, p, training, inplace, 2)


def dropout3d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Drop whole channels of ([batch,] channels, depth, height, width)."""
    if input.ndim not in (4, 5):
        warnings.warn(f"dropout3d reads its {input.ndim}D input as (channels, *); it expects 4D or 5D.", stacklevel=2)
    return _dropout(input, p, training, inplace, 2 if input.ndim == 5 else 1)


def _alpha_dropout(input: Tensor, p: float, training: bool, inplace: bool, mask_axes: int | None) -> Tensor:
    if p == 1 or not _drops(input, p, training):
        return _dropout(input, p, training, inplace, mask_axes)
    # Dropped elements fall to SELU's floor; then a scale and a shift restore a mean of 0 and a variance of 1.
    scale = ((1 - p) * (1 + p * _SELU_FLOOR**2)) ** -0.5
    result = _masked(widened(input) - _SELU_FLOOR, p, scale, True, mask_axes).add_(scale * _SELU_FLOOR * (1 - p))
    return input.copy_(result) if inplace else result.to(input.dtype)


def alpha_dropout(input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False) -> Tensor:
    """Dropout for SELU networks: it keeps the mean and the variance of a standardised input."""
    return _alpha_dropout(input, p, training, inplace, None)


def feature_alpha_dropout(input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False) -> Tensor:
    """`alpha_dropout` of whole channels of (batch, channels, *)."""
    return _alpha_dropout(input, p, training, inplace, 2)
