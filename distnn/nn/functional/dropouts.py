"""Dropout. A mask is a function of each element's position and a key, so backward recomputes it."""

from typing import Any

from distnn.core.random import default_generator
from distnn.core.tensor import Tensor
from distnn.ops.elementwise import FLOAT_ONLY, Elementwise, same_op
from distnn_kernels.formula import Bits, Position, where

__all__ = ["dropout"]


def _dropped(x: Any, p: Any, scale: Any, position: Any, key: Any) -> Any:
    return x * where(position.uniform(key) < p, 0, scale)


_DROPOUT = Elementwise("dropout", _dropped, same_op, domain=FLOAT_ONLY)


def check_probability(p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """While training, zero each element with probability `p` and scale the others by 1 / (1 - p)."""
    check_probability(p)
    if not training or p == 0:
        return input
    if not input.is_floating_point():
        raise RuntimeError(f"dropout needs a floating point input, but got {input.dtype}")
    scale, key = 1 / (1 - p) if p < 1 else 0.0, Bits(default_generator.next_mask_key())
    return _DROPOUT(input, float(p), scale, Position(input._array.shape), key, into=input if inplace else None)
