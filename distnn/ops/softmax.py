"""Softmax and its logarithm."""

from typing import Any

from distnn.autograd.fusion import fused
from distnn.core.size import axis_of
from distnn.core.tensor import Tensor
from distnn.ops.declaration import op
from distnn.ops.normalization import widened


def _shifted(input: Tensor, axis: int) -> Tensor:
    """At least float32, and with a maximum of zero, so that no exponential overflows."""
    wide = widened(input)
    return wide - wide.detach().amax(axis, keepdim=True) if wide.numel() else wide


@fused("softmax")
def _softmax(input: Tensor, axis: int) -> Tensor:
    powers = _shifted(input, axis).exp()
    return (powers / powers.sum(axis, keepdim=True)).to(input.dtype)


@fused("log_softmax")
def _log_softmax(input: Tensor, axis: int) -> Tensor:
    shifted = _shifted(input, axis)
    return (shifted - shifted.exp().sum(axis, keepdim=True).log()).to(input.dtype)


def _checked(input: Tensor, dim: int, dtype: Any) -> tuple[Tensor, int]:
    input = input if dtype is None else input.to(dtype)
    if not input.is_floating_point():
        raise NotImplementedError(f"softmax is not implemented for {input.dtype}")
    return input, axis_of(dim, input.ndim)


@op()
def softmax(input: Tensor, dim: int, dtype: Any = None) -> Tensor:
    return _softmax(*_checked(input, dim, dtype))


@op()
def log_softmax(input: Tensor, dim: int, dtype: Any = None) -> Tensor:
    return _log_softmax(*_checked(input, dim, dtype))
