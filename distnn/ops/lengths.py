"""Norms of vectors and matrices, and distances."""

import math
from typing import Any

from distnn.autograd.fusion import fused
from distnn.autograd.graph import record
from distnn.autograd.modes import mode
from distnn.core import dtypes
from distnn.core.size import axes_of, axis_of, broadcast
from distnn.core.tensor import Tensor, common_device, same_dtype, wrap
from distnn.ops.autocasting import autocasts_to_float32
from distnn.ops.creation import ones_like
from distnn.ops.declaration import op
from distnn.ops.elementwise import Elementwise, zero_gradient
from distnn.ops.joining import cat
from distnn.ops.reductions import (
    Shape,
    amax,
    amin,
    at_least_float32,
    check_floating,
    reduced_axes,
    reduced_count,
    reduced_shape,
    total,
)
from distnn.ops.statistics import ROOT_OF_SQUARES
from distnn_kernels.formula import where

_IS_NONZERO = Elementwise("norm", lambda x: where(x != 0, 1, 0), zero_gradient)
_POWER_OF_SIZE = Elementwise(
    "norm",
    lambda x, p: x.abs() ** p,
    lambda grad, x, p, result: where(x == 0, 0, grad * p * result / where(x == 0, 1, x)),
)
_ROOT = Elementwise(
    "norm",
    lambda x, inverse: x**inverse,
    lambda grad, x, inverse, result: where(x == 0, 0, grad * inverse * result / where(x == 0, 1, x)),
)


@fused("vector_norm")
def _vector_norm(input: Tensor, order: float, axes: Shape, keepdim: bool) -> Tensor:
    wide = at_least_float32(input)
    if math.isinf(order):
        result = (amax if order > 0 else amin)(wide.abs(), axes, keepdim)
    elif order in (0, 1):
        result = total(wide.abs() if order else _IS_NONZERO(wide), axes, keepdim)
    elif order == 2:
        result = ROOT_OF_SQUARES(total(wide.square(), axes, keepdim))
    else:
        result = _ROOT(total(_POWER_OF_SIZE(wide, order), axes, keepdim), 1 / order)
    return result.to(input.dtype)


def _widened_to(input: Tensor, dtype: Any, name: str) -> Tensor:
    check_floating(name, input)
    if dtype is None:
        return input
    if dtypes.promote_types(input.dtype, dtype) is not dtype:
        raise RuntimeError(f"{name}(): {input.dtype} cannot be converted to dtype={dtype} without narrowing")
    return input.to(dtype)


def vector_norm(x: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """`sum(abs(x) ** ord) ** (1 / ord)` over `dim`, or over everything. Order 0 counts the nonzero elements."""
    x, axes, order = _widened_to(x, dtype, "vector_norm"), reduced_axes(x, dim), float(ord)
    if not x._array.size and (order < 0 or order == math.inf) and not reduced_count(x._array.shape, axes):
        raise RuntimeError(f"the norm of order {ord} has no value on an empty dimension of shape {list(x.shape)}")
    return _vector_norm(x, order, axes, keepdim)


def svdvals_backward(grad: Tensor, needs: Any, matrices: Tensor) -> tuple[Tensor]:
    if mode.enabled:
        raise NotImplementedError("singular values have no second derivative here; do not pass create_graph=True")
    device = matrices._device
    left, _, right = device.kernels.xp.linalg.svd(matrices._array, full_matrices=False)
    return ((wrap(left, device) * grad.unsqueeze(-2)) @ wrap(right, device),)


def _singular_values(matrices: Tensor) -> Tensor:
    device = matrices._device
    values = device.kernels.xp.linalg.svd(matrices._array, compute_uv=False)
    return record(wrap(values, device), svdvals_backward, (matrices,), matrices)


def matrix_norm(
    input: Tensor, ord: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    """Of the matrices whose rows and columns run along the two dimensions `dim`."""
    input = _widened_to(input, dtype, "matrix_norm")
    if input.ndim < 2 or len(axes := axes_of(dim, input.ndim)) != 2:
        raise RuntimeError(f"matrix_norm(): expected two dimensions of shape {list(input.shape)}, but got dim={dim}")
    if ord == "fro":
        return vector_norm(input, 2, axes, keepdim)
    if ord not in ("nuc", 1, -1, 2, -2, math.inf, -math.inf):
        raise RuntimeError(f"matrix_norm(): order {ord!r} is not supported")
    matrices = at_least_float32(input).movedim(axes, (-2, -1))
    if ord in ("nuc", 2, -2):
        sizes = _singular_values(matrices)
    else:
        sizes = vector_norm(matrices, 1, -2 if abs(ord) == 1 else -1)
    if ord == "nuc" or (ord > 0 and not sizes.shape[-1]):
        result = total(sizes, -1)
    else:
        result = (amax if ord > 0 else amin)(sizes, -1)
    return result.reshape(reduced_shape(input._array.shape, axes, keepdim)).to(input.dtype)


@op()
def norm(input: Tensor, p: Any = "fro", dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """A vector norm over any dimensions, unless `p` is "nuc"."""
    if p == "nuc":
        return matrix_norm(input, p, tuple(range(input.ndim)) if dim is None else dim, keepdim, dtype=dtype)
    if isinstance(p, str) and p != "fro":
        raise RuntimeError(f"norm(): p must be a number, 'fro' or 'nuc', but got {p!r}")
    return vector_norm(input, 2 if p is None or p == "fro" else p, dim, keepdim, dtype=dtype)


@op()
def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    return vector_norm(input - other, p)


@op(in_place=True)
def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """Shrink each slice along `dim` whose norm exceeds `maxnorm`."""
    if p <= 0 or maxnorm < 0 or input.ndim < 2:
        raise RuntimeError(
            f"renorm needs p > 0, maxnorm >= 0 and 2 or more dimensions, but got {p}, {maxnorm} and {input.ndim}"
        )
    axis, wide = axis_of(dim, input.ndim), at_least_float32(input)
    sizes = vector_norm(wide, p, [other for other in range(input.ndim) if other != axis], True)
    return (wide * where(sizes > maxnorm, maxnorm / (sizes + 1e-7), 1)).to(input.dtype)


# For each `compute_mode`, the number of points above which Euclidean distances come from a matrix product.
_PRODUCT_ABOVE = {
    "use_mm_for_euclid_dist_if_necessary": 25,
    "use_mm_for_euclid_dist": -1,
    "donot_use_mm_for_euclid_dist": math.inf,
}


@fused("cdist")
def _distances(x1: Tensor, x2: Tensor, p: float) -> Tensor:
    """The batch shapes are equal."""
    differences = x1.unsqueeze(-2) - x2.unsqueeze(-3)
    return vector_norm(differences, p, -1) if x1.shape[-1] else total(differences, -1)


@op(method=False)
@autocasts_to_float32
def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "use_mm_for_euclid_dist_if_necessary") -> Tensor:
    """The distance between every two points: (*, P, M) and (*, R, M) give (*, P, R)."""
    common_device(x1, x2)
    check_floating("cdist", x1)
    same_dtype("cdist", x1, x2)
    if compute_mode not in _PRODUCT_ABOVE:
        raise ValueError(f"{compute_mode} is not a valid value for compute_mode")
    if min(x1.ndim, x2.ndim) < 2 or x1.shape[-1] != x2.shape[-1] or p < 0:
        raise RuntimeError(
            f"cdist needs p >= 0 and matrices with equally many columns, "
            f"but got p={p} and shapes {list(x1.shape)} and {list(x2.shape)}"
        )
    if p != 2 or max(x1.shape[-2], x2.shape[-2]) <= _PRODUCT_ABOVE[compute_mode]:
        batch = broadcast((x1.shape[:-2], x2.shape[:-2]))
        x1, x2 = (x if x.shape[:-2] == batch else x.expand(*batch, -1, -1) for x in (x1, x2))
        return _distances(x1, x2, float(p))
    a, b = at_least_float32(x1), at_least_float32(x2)
    a_squares, b_squares = total(a.square(), -1, True), total(b.square(), -1, True)
    # Two more columns make one product give |a|^2 - 2 a.b + |b|^2.
    left, right = cat([-2 * a, a_squares, ones_like(a_squares)], -1), cat([b, ones_like(b_squares), b_squares], -1)
    return ROOT_OF_SQUARES(left @ right.mT).to(x1.dtype)
