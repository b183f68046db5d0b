"""Variances, and the sums that skip NaN or work on logarithms."""

import math
import warnings
from typing import Any

from distnn.autograd.fusion import fused
from distnn.core import dtypes
from distnn.core.tensor import Tensor
from distnn.ops.declaration import op
from distnn.ops.elementwise import Elementwise
from distnn.ops.reductions import (
    Shape,
    at_least_float32,
    check_floating,
    folded,
    mean,
    reduced_axes,
    reduced_count,
    total,
)
from distnn_kernels.formula import where

# The root of a sum of squares, which rounding may have made negative. At zero its gradient is taken to be zero.
ROOT_OF_SQUARES = Elementwise(
    "sqrt",
    lambda x: where(x < 0, 0, x).sqrt(),
    lambda grad, result: where(result == 0, 0, grad / (2 * where(result == 0, 1, result))),
)


@fused("spread")
def _spread(input: Tensor, axes: Shape, keepdim: bool, divisor: float, root: bool, with_mean: bool) -> Any:
    wide = at_least_float32(input)
    centre = mean(wide, axes, True)
    variance = total((wide - centre).square(), axes, keepdim) / divisor
    spread = (ROOT_OF_SQUARES(variance) if root else variance).to(input.dtype)
    return (spread, centre.reshape(spread.shape).to(input.dtype)) if with_mean else spread


def _spread_op(name: str, root: bool, with_mean: bool) -> Any:
    def spread(
        input: Tensor,
        dim: Any = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Any:
        """The divisor is the number of elements less `correction`, which is 1 unless `unbiased` is False."""
        check_floating(name, input)
        if isinstance(dim, bool):
            dim, unbiased = None, dim
        if unbiased is not None and correction is not None:
            raise TypeError(f"{name}() takes unbiased or correction, but got {unbiased} and {correction}")
        if correction is None:
            correction = 1 if unbiased is None or unbiased else 0
        axes = reduced_axes(input, dim)
        count = reduced_count(input._array.shape, axes)
        if count <= correction:
            warnings.warn(
                f"{name}(): degrees of freedom is <= 0: {count} elements with a correction of {correction}",
                stacklevel=3,
            )
        return _spread(input, axes, keepdim, float(max(0, count - correction)), root, with_mean)

    spread.__name__ = spread.__qualname__ = name
    return op(method=not with_mean)(spread)


var = _spread_op("var", root=False, with_mean=False)
std = _spread_op("std", root=True, with_mean=False)
var_mean = _spread_op("var_mean", root=False, with_mean=True)
std_mean = _spread_op("std_mean", root=True, with_mean=True)

_ZERO_FOR_NAN = Elementwise("nansum", lambda x: where(x != x, 0, x), lambda grad, x: where(x != x, 0, grad))


@op()
def nansum(input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return total(_ZERO_FOR_NAN(input), dim, keepdim, dtype=dtype)


@op()
def nanmean(input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    check_floating("nanmean", input)
    input = input if dtype is None else input.to(dtype)
    check_floating("nanmean", input)
    return (nansum(at_least_float32(input), dim, keepdim) / total(input == input, dim, keepdim)).to(input.dtype)


@fused("logsumexp")
def _logsumexp(input: Tensor, axes: Shape, keepdim: bool) -> Tensor:
    wide = at_least_float32(input)
    if not wide.numel():
        return total(wide, axes, keepdim).log().to(input.dtype)
    top = folded(wide, "max", axes, True)
    top.masked_fill_(top.abs() == math.inf, 0)
    return (total((wide - top).exp(), axes, keepdim).log() + (top if keepdim else top.squeeze(axes))).to(input.dtype)


@op()
def logsumexp(input: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    input = input if input.is_floating_point() else input.to(dtypes.get_default_dtype())
    return _logsumexp(input, reduced_axes(input, dim), keepdim)


def _checked_weights(weights: Tensor | None, name: str, count: int, floating: bool) -> Tensor | None:
    if weights is None:
        return None
    if weights.ndim > 1 or weights.numel() != count or weights.is_floating_point() != floating:
        kind = "floats" if floating else "integers"
        raise RuntimeError(f"cov(): {name} must be {count} {kind}, but got {weights.dtype} {list(weights.shape)}")
    if count and weights.min() < 0:
        raise RuntimeError(f"cov(): {name} cannot be negative, but got {weights.min().item()}")
    return weights


@op()
def cov(
    input: Tensor, *, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None
) -> Tensor:
    """(variables, observations) gives (variables, variables). The weights are frequencies and importances."""
    if input.ndim > 2 or input.dtype is dtypes.bool_:
        raise RuntimeError(f"cov(): expected numbers in at most 2 dimensions, got {input.dtype} {list(input.shape)}")
    rows = input if input.ndim == 2 else input.reshape(1, input.numel())
    rows = rows if rows.is_floating_point() else rows.to(dtypes.get_default_dtype())
    weights = rows.new_ones(rows.shape[1])
    for name, given in (("fweights", fweights), ("aweights", aweights)):
        if _checked_weights(given, name, rows.shape[1], name == "aweights") is not None:
            weights = weights * given
    mass = weights.sum()
    centred = rows - (rows * weights).sum(1, True) / mass
    freedom = mass - (correction if aweights is None else correction * (weights * aweights).sum() / mass)
    return (centred @ (centred * weights).t() / freedom.clamp_min(0)).squeeze()


@op()
def corrcoef(input: Tensor) -> Tensor:
    covariance = cov(input)
    if not covariance.ndim:
        return covariance / covariance
    deviation = covariance.diagonal().sqrt()
    return (covariance / deviation[:, None] / deviation).clamp(-1, 1)
