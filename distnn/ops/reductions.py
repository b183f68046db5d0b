"""Sums and extremes."""

import functools
import math
import operator
from typing import Any, NamedTuple

from distnn.autograd.aliasing import record_view
from distnn.autograd.fusion import fused
from distnn.autograd.graph import record
from distnn.core import dtypes
from distnn.core.binding import method
from distnn.core.size import axes_of, axis_of
from distnn.core.tensor import Tensor, wrap
from distnn.ops.arithmetic import maximum, minimum
from distnn.ops.declaration import op
from distnn.ops.elementwise import Elementwise, same_op
from distnn.ops.operands import first_tensor
from distnn.ops.scattering import gather, gather_backward
from distnn.ops.views import reshaped
from distnn_kernels.formula import where

Shape = tuple[int, ...]


class ValuesAndIndices(NamedTuple):
    values: Tensor
    indices: Tensor


class Extremes(NamedTuple):
    min: Tensor
    max: Tensor


def at_least_float32(input: Tensor) -> Tensor:
    return input.float() if input._array.itemsize == 2 and input._array.dtype in dtypes.FLOATS else input


def untracked(input: Tensor) -> Tensor:
    """For reading within an op. Unlike `detach`, it leaves a private layout as it is."""
    result = wrap(input._array, input._device)
    result._private = input._private
    return result


def check_floating(name: str, input: Tensor) -> None:
    if input._array.dtype not in dtypes.FLOATS:
        raise RuntimeError(f"{name}(): the input's dtype must be a floating point one, but got {input.dtype}")


def reduced_count(shape: Shape, axes: Shape) -> int:
    return math.prod([shape[axis] for axis in axes])


def reduced_axes(input: Tensor, dim: Any) -> Shape:
    """The rising axes that a `dim` argument names; None and an empty list name all."""
    ndim = input._array.ndim
    if type(dim) is int and -ndim <= dim < ndim:
        return (dim % ndim,)
    if dim is None or (isinstance(dim, tuple | list) and not dim):
        return tuple(range(ndim))
    return tuple(sorted(axes_of(dim, ndim)))[:ndim]


@functools.lru_cache(4096)
def reduced_shape(shape: Shape, axes: Shape, keepdim: bool) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape) if keepdim or axis not in axes)


def folded(input: Tensor, name: str, axes: Shape, keepdim: bool) -> Tensor:
    """A kernel's reduction, outside the graph."""
    array = input._device.kernels.reduce(input._array, name, axes)
    return wrap(array if keepdim else array.squeeze(axes), input._device)


def sum_backward(grad: Tensor, needs: Any, shape: Shape, axes: Shape) -> tuple[Tensor]:
    """A view that repeats the gradient along the summed axes."""
    array = grad._exposed()
    keepdim, strides = array.ndim == len(shape), list(array.strides)
    for axis in axes:
        strides[axis : axis + keepdim] = (0,)
    return (record_view(grad, grad._device.kernels.restrided(array, shape, strides), repeat_backward, axes, keepdim),)


def repeat_backward(grad: Tensor, needs: Any, axes: Shape, keepdim: bool) -> tuple[Tensor]:
    return (total(grad, axes, keepdim),)


def accumulating(input: Tensor, dtype: Any) -> Tensor:
    """The input in the dtype that sums and products of it have."""
    if dtype is None:
        return input if input._array.dtype in dtypes.FLOATS else input.long()
    return input.to(dtype)


@op("sum")
def total(input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    input, axes = accumulating(input, dtype), reduced_axes(input, dim)
    return record(folded(input, "sum", axes, keepdim), sum_backward, (input,), input._array.shape, axes)


@functools.lru_cache(1024)
def _broadcast_axes(shape: Shape, target: Shape) -> Shape:
    added = len(shape) - len(target)
    if added < 0 or any(size not in (1, own) for size, own in zip(target, shape[added:])):
        raise RuntimeError(f"size {list(target)} is not expandable to size {list(shape)}")
    return tuple(axis for axis, size in enumerate((1,) * added + target) if size == 1)


def sum_to_backward(grad: Tensor, needs: Any, shape: Shape) -> tuple[Tensor]:
    return (grad.expand(shape),)


@method()
def _sum_to(self: Tensor, shape: Shape) -> Tensor:
    """Undo broadcasting from `shape`."""
    array = self._array
    summed = self._device.kernels.reduce(array, "sum", _broadcast_axes(array.shape, shape)).reshape(shape)
    return record(wrap(summed, self._device), sum_to_backward, (self,), array.shape)


def mean_backward(grad: Tensor, needs: Any, shape: Shape, axes: Shape) -> tuple[Tensor]:
    return sum_backward(grad / reduced_count(shape, axes), needs, shape, axes)


@op()
def mean(input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    input, axes = input if dtype is None else input.to(dtype), reduced_axes(input, dim)
    check_floating("mean", input)
    return record(folded(input, "mean", axes, keepdim), mean_backward, (input,), input._array.shape, axes)


def check_not_empty(input: Tensor, name: str, dim: Any, axes: Shape) -> None:
    if not input._array.size and not reduced_count(input._array.shape, axes):
        error = RuntimeError if dim is None or dim == () else IndexError
        raise error(f"{name}(): cannot reduce over an empty dimension (dim={dim}) of shape {list(input.shape)}")


_IS_WINNER = Elementwise("max", lambda x, best: where((x == best) | ((x != x) & (best != best)), 1, 0))
_SHARE = Elementwise("max", lambda share, winners: where(winners != 0, share, 0), same_op)


def extreme_backward(grad: Tensor, needs: Any, input: Tensor, result: Tensor, axes: Shape) -> tuple[Tensor]:
    """Ties share the gradient evenly."""
    kept = reduced_shape(input._array.shape, axes, True)
    winners = _IS_WINNER(at_least_float32(untracked(input)), reshaped(untracked(result), kept))
    return (_SHARE(reshaped(grad, kept) / folded(winners, "sum", axes, True), winners),)


def _extreme(name: str, input: Tensor, dim: Any, keepdim: bool) -> Tensor:
    axes = reduced_axes(input, dim)
    check_not_empty(input, name, dim, axes)
    result = folded(input, name, axes, keepdim)
    return record(result, extreme_backward, (input,), input, result, axes)


@op()
def amax(input: Tensor, dim: Any = (), keepdim: bool = False) -> Tensor:
    return _extreme("max", input, dim, keepdim)


@op()
def amin(input: Tensor, dim: Any = (), keepdim: bool = False) -> Tensor:
    return _extreme("min", input, dim, keepdim)


@op()
def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Extremes:
    return Extremes(_extreme("min", input, dim, keepdim), _extreme("max", input, dim, keepdim))


def _located(name: str, input: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    array, axes = input._array, reduced_axes(input, None if dim is None else operator.index(dim))
    check_not_empty(input, f"arg{name}", dim or 0, axes)
    kernels = input._device.kernels
    rows, axis = (array, axes[0]) if len(axes) == 1 else (kernels.contiguous(array).reshape(-1), 0)
    found = kernels.locate(rows, name, axis)
    return wrap(found.reshape(reduced_shape(array.shape, axes, keepdim)), input._device)


def _not_bool(input: Tensor, name: str) -> Tensor:
    if input._array.dtype.kind == "b":
        raise RuntimeError(f"{name}() does not support bool input")
    return input


@op()
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _located("max", _not_bool(input, "argmax"), dim, keepdim)


@op()
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _located("min", _not_bool(input, "argmin"), dim, keepdim)


def picked(input: Tensor, axis: int, indices: Tensor, keepdim: bool) -> tuple[Tensor, Tensor]:
    """The elements at `indices` along an axis, and those indices. Without `keepdim`, that axis of size one goes."""
    values = gather(input, axis, indices)
    return (values, indices) if keepdim else (values.squeeze(axis), indices.squeeze(axis))


def selection_backward(grad: Tensor, needs: Any, shape: Shape, axis: int, indices: Tensor) -> tuple[Tensor]:
    if grad._array.ndim < len(shape):
        kept = reduced_shape(shape, (axis,), True)
        grad, indices = reshaped(grad, kept), reshaped(indices, kept)
    return gather_backward(grad, needs, shape, axis, indices, False) if shape else (grad,)


def selected(input: Tensor, axis: int, found: tuple[Tensor, Tensor]) -> ValuesAndIndices:
    """Join to the graph the (values, indices) that were found along an axis of the `untracked` input."""
    values, indices = found
    return ValuesAndIndices(record(values, selection_backward, (input,), input._array.shape, axis, indices), indices)


@fused("extreme_along")
def _extreme_along(input: Tensor, name: str, axis: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    return picked(input, axis, _located(name, input, axis, True), keepdim)


def _extreme_with_indices(name: str, input: Tensor, dim: int, keepdim: bool) -> ValuesAndIndices:
    axis = axis_of(dim, input._array.ndim)
    check_not_empty(input, name, dim, (axis,))
    return selected(input, axis, _extreme_along(untracked(input), name, axis, keepdim))


def _either_form(name: str, input: Tensor, dim: Any, keepdim: bool, other: Tensor | None) -> Any:
    first_tensor(name, input, dim)
    if other is not None or isinstance(dim, Tensor):
        return (maximum if name == "max" else minimum)(input, dim if other is None else other)
    return _extreme(name, input, None, False) if dim is None else _extreme_with_indices(name, input, dim, keepdim)


@op("max")
def largest(input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Tensor | None = None) -> Any:
    """Of all elements; or (values, indices) along `dim`; or, given a tensor, elementwise."""
    return _either_form("max", input, dim, keepdim, other)


@op("min")
def smallest(input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Tensor | None = None) -> Any:
    """Of all elements; or (values, indices) along `dim`; or, given a tensor, elementwise."""
    return _either_form("min", input, dim, keepdim, other)


def _logical(name: str, input: Tensor, dim: Any, keepdim: bool) -> Tensor:
    axes = () if isinstance(dim, tuple | list) and not dim else reduced_axes(input, dim)
    result = folded(input.bool(), name, axes, keepdim)
    return result.byte() if input.dtype is dtypes.uint8 else result


@op("all")
def all_true(input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return _logical("prod", input, dim, keepdim)


@op("any")
def any_true(input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return _logical("sum", input, dim, keepdim)


@op()
def count_nonzero(input: Tensor, dim: Any = None) -> Tensor:
    return total(input.bool(), dim)
