"""Running sums, products and extremes along a dimension; products; differences."""

from collections.abc import Callable
from typing import Any

from distnn.autograd.fusion import fused
from distnn.autograd.graph import record
from distnn.core import dtypes
from distnn.core.size import axis_of
from distnn.core.tensor import Tensor, wrap
from distnn.ops.autocasting import autocasts_to_float32
from distnn.ops.creation import arange
from distnn.ops.declaration import op
from distnn.ops.joining import cat
from distnn.ops.reductions import (
    Shape,
    ValuesAndIndices,
    accumulating,
    at_least_float32,
    check_floating,
    folded,
    picked,
    reduced_axes,
    reduced_shape,
    selected,
    untracked,
)
from distnn.ops.transcendental import logaddexp
from distnn.ops.views import reshaped
from distnn_kernels.formula import where


def _accumulated(input: Tensor, name: str, axis: int, backwards: bool = False) -> Tensor:
    """The array library's "cumsum" or "cumprod", outside the graph. Floats accumulate in float64."""
    kernels, array = input._device.kernels, input._array
    direction = (slice(None),) * axis + (slice(None, None, -1 if backwards else 1),)
    wide = kernels.copy(array, dtypes.float64.numpy) if input.is_floating_point() else array
    running = getattr(kernels.xp, name)(wide[direction], axis, wide.dtype)[direction]
    return wrap(kernels.copy(kernels.xp.ascontiguousarray(running), array.dtype), input._device)


def cumsum_backward(grad: Tensor, needs: Any, axis: int, backwards: bool) -> tuple[Tensor]:
    return (_cumsum(grad, axis, not backwards),)


@fused("cumsum")
def _cumsum(input: Tensor, axis: int, backwards: bool) -> Tensor:
    return record(_accumulated(input, "cumsum", axis, backwards), cumsum_backward, (input,), axis, backwards)


@op(in_place=True)
def cumsum(input: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    input, axis = accumulating(input, dtype), axis_of(dim, input._array.ndim)
    return _cumsum(input, axis, False) if input._array.ndim else input.clone()


def _doubling_scan(input: Tensor, axis: int, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """A scan of any associative `combine(earlier, later)`, in a logarithmic number of differentiable steps."""
    length, reach = input.shape[axis], 1
    while reach < length:
        combined = combine(input.narrow(axis, 0, length - reach), input.narrow(axis, reach, length - reach))
        input, reach = cat([input.narrow(axis, 0, reach), combined], axis), 2 * reach
    return input


def _products_before(input: Tensor, axis: int) -> Tensor:
    head = input.narrow(axis, 0, 1)
    return _cumprod(cat([head.new_ones(head.shape), input.narrow(axis, 0, input.shape[axis] - 1)], axis), axis)


def cumprod_backward(grad: Tensor, needs: Any, input: Tensor, result: Tensor, axis: int) -> tuple[Tensor]:
    if input.all():
        return (_cumsum(grad * result, axis, True) / input,)
    # Without dividing: later[k] = grad[k] + input[k + 1] * later[k + 1], solved by doubling.
    length, reach, later = input.shape[axis], 1, grad
    links = input.narrow(axis, 1, length - 1)
    while reach < length:
        count = length - reach
        reached = later.narrow(axis, 0, count) + links * later.narrow(axis, reach, count)
        later = cat([reached, later.narrow(axis, count, reach)], axis)
        if count > reach:
            links = links.narrow(axis, 0, count - reach) * links.narrow(axis, reach, count - reach)
        reach *= 2
    return (later * _products_before(input, axis),)


@fused("running_product")
def _running_product(input: Tensor, axis: int) -> Tensor:
    return _accumulated(input, "cumprod", axis)


def _cumprod(input: Tensor, axis: int) -> Tensor:
    result = _running_product(untracked(input), axis)
    return record(result, cumprod_backward, (input,), input, result, axis)


@op(in_place=True)
def cumprod(input: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    input, axis = accumulating(input, dtype), axis_of(dim, input._array.ndim)
    return _cumprod(input, axis) if input._array.ndim else input.clone()


def prod_backward(grad: Tensor, needs: Any, input: Tensor, result: Tensor, axes: Shape) -> tuple[Tensor]:
    kept = reduced_shape(input._array.shape, axes, True)
    grad = reshaped(grad, kept)
    if input.all():
        return (grad * (reshaped(result, kept) / input),)
    rows, axis = (input, axes[0]) if len(axes) == 1 else (input.reshape(-1), 0)
    others = _products_before(rows, axis) * _products_before(rows.flip(axis), axis).flip(axis)
    return (grad * others.reshape(input.shape),)


@op()
@autocasts_to_float32
def prod(input: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    input, axes = accumulating(input, dtype), reduced_axes(input, None if dim is None else axis_of(dim, input.ndim))
    result = folded(input, "prod", axes, keepdim)
    return record(result, prod_backward, (input,), input, result, axes)


@op()
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    check_floating("logcumsumexp", input)
    axis = axis_of(dim, input.ndim)
    if not input.ndim or input.shape[axis] < 2:
        return input.clone()
    return _doubling_scan(at_least_float32(input), axis, logaddexp).to(input.dtype)


@fused("running_extreme")
def _running_extreme(input: Tensor, name: str, axis: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """The latest of equal elements wins, and NaN beats every number."""
    best = _doubling_scan(input, axis, Tensor.maximum if name == "max" else Tensor.minimum)
    places = arange(input.shape[axis], device=input._device).view(-1, *[1] * (input.ndim - axis - 1))
    indices = _doubling_scan(where((input == best) | input.isnan(), places, 0), axis, Tensor.maximum)
    return picked(input, axis, indices, keepdim)


def _cumulative(name: str, input: Tensor, dim: int) -> ValuesAndIndices:
    axis = axis_of(dim, input.ndim)
    if not input.ndim or not input.numel():
        return ValuesAndIndices(input.clone(), input.new_zeros(input.shape, dtype=dtypes.int64))
    return selected(input, axis, _running_extreme(untracked(input), name, axis, True))


@op()
def cummax(input: Tensor, dim: int) -> ValuesAndIndices:
    return _cumulative("max", input, dim)


@op()
def cummin(input: Tensor, dim: int) -> ValuesAndIndices:
    return _cumulative("min", input, dim)


@op()
def diff(
    input: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    parts = [part for part in (prepend, input, append) if part is not None]
    if n < 0 or not input.ndim or any(part.ndim != input.ndim for part in parts):
        raise RuntimeError(
            f"diff needs n >= 0 and tensors with the same nonzero number of dimensions, "
            f"but got n={n} and shapes {[list(part.shape) for part in parts]}"
        )
    if n == 0:
        return input.clone()
    result = cat(parts, dim) if len(parts) > 1 else input
    for _ in range(min(n, max(1, result.size(dim)))):
        count = max(0, result.shape[dim] - 1)
        earlier, later = result.narrow(dim, 0, count), result.narrow(dim, result.shape[dim] - count, count)
        result = later ^ earlier if result.dtype is dtypes.bool_ else later - earlier
    return result


@op("trapezoid", "trapz", method=False)
def trapezoid(y: Tensor, x: Tensor | None = None, *, dx: float = 1.0, dim: int = -1) -> Tensor:
    """The integral of samples `y`, taken at the points `x` or else `dx` apart."""
    axis = axis_of(dim, y.ndim)
    count = max(0, y.size(axis) - 1)
    heights = y.narrow(axis, 0, count) + y.narrow(axis, y.shape[axis] - count, count)
    if x is None:
        return heights.sum(axis) * (dx / 2)
    if x.ndim == 1 and len(x) != y.shape[axis]:
        raise RuntimeError(f"trapezoid: there must be one x for each of {y.shape[axis]} samples, but got {len(x)}")
    points = x.view(-1, *[1] * (y.ndim - axis - 1)) if x.ndim == 1 else x
    return (heights * diff(points, 1, axis - y.ndim)).sum(axis) / 2
