"""Sorting, and the elements of given ranks. Equal elements keep their order, and NaN counts as the largest."""

import math
import operator
from typing import Any

from distnn.autograd.fusion import fused
from distnn.autograd.graph import record
from distnn.core import dtypes
from distnn.core.size import axis_of
from distnn.core.tensor import Tensor, same_dtype, wrap
from distnn.ops.autocasting import autocasts_to_float32
from distnn.ops.creation import arange, as_tensor
from distnn.ops.declaration import op
from distnn.ops.reductions import (
    ValuesAndIndices,
    at_least_float32,
    check_not_empty,
    extreme_backward,
    folded,
    picked,
    reduced_axes,
    reduced_shape,
    selected,
    untracked,
)
from distnn.ops.views import along
from distnn_kernels.formula import where


@fused("ranked")
def _ranked(input: Tensor, axis: int, descending: bool, first: int, count: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """The values and indices of `count` ranks from `first` on. The input has a dimension, and those ranks exist."""
    xp, array = input._device.kernels.xp, at_least_float32(input)._array
    if descending:
        order = array.shape[axis] - 1 - xp.flip(xp.argsort(xp.flip(array, axis), axis, kind="stable"), axis)
    else:
        order = xp.argsort(array, axis, kind="stable")
    indices = xp.ascontiguousarray(order[along(axis, slice(first, first + count))])
    return picked(input, axis, wrap(indices, input._device), keepdim)


def _axis_and_length(input: Tensor, dim: int) -> tuple[int, int]:
    shape = input._array.shape
    axis = axis_of(dim, len(shape))
    return axis, shape[axis] if shape else 1


def _ranks(input: Tensor, axis: int, descending: bool, first: int, count: int, keepdim: bool) -> ValuesAndIndices:
    if not input._array.ndim:
        return ValuesAndIndices(input.clone(), input.new_zeros((), dtype=dtypes.int64))
    return selected(input, axis, _ranked(untracked(input), axis, descending, first, count, keepdim))


@op()
def sort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = False) -> ValuesAndIndices:
    """Always stable."""
    axis, length = _axis_and_length(input, dim)
    return _ranks(input, axis, descending, 0, length, True)


@op()
def argsort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Tensor:
    return sort(untracked(input), dim, descending).indices


@op()
def msort(input: Tensor) -> Tensor:
    return sort(input, 0).values


def _check_rank(name: str, input: Tensor, k: int, least: int, length: int) -> None:
    if not least <= k <= length:
        raise RuntimeError(f"{name}(): selected index k out of range: {k} is not between {least} and {length}")
    _check_not_bool(name, input)


def _check_not_bool(name: str, input: Tensor) -> None:
    if input._array.dtype.kind == "b":
        raise NotImplementedError(f"{name} is not implemented for {input.dtype}")


@op()
def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> ValuesAndIndices:
    """Always sorted."""
    (axis, length), k = _axis_and_length(input, -1 if dim is None else dim), operator.index(k)
    _check_rank("topk", input, k, 0, length)
    return _ranks(input, axis, largest, 0, k, True)


@op()
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
    (axis, length), k = _axis_and_length(input, dim), operator.index(k)
    check_not_empty(input, "kthvalue", dim, (axis,))
    _check_rank("kthvalue", input, k, 1, length)
    return _ranks(input, axis, False, k - 1, 1, keepdim)


def _has_nan(input: Tensor) -> bool:
    return input.numel() > 0 and math.isnan(folded(input, "max", reduced_axes(input, None), True).item())


def _median_of_all(input: Tensor, skips_nan: bool) -> Tensor:
    values = at_least_float32(untracked(input)).reshape(-1)
    missing = int(values.isnan().sum()) if _has_nan(input) else 0
    if not input.numel():
        result = as_tensor(math.nan, None, input._device).to(input.dtype)
    else:
        count = input.numel() - missing
        rank = (count - 1) // 2 if count and (skips_nan or not missing) else input.numel() - 1
        result = wrap(input._device.kernels.xp.partition(values._array, rank), input._device)[rank]
        result = result.to(input.dtype, copy=True)
    return record(result, extreme_backward, (input,), input, result, reduced_axes(input, None))


def _median(name: str, input: Tensor, dim: int | None, keepdim: bool) -> Any:
    _check_not_bool(name, input)
    if dim is None:
        return _median_of_all(input, name == "nanmedian")
    axis, length = _axis_and_length(input, dim)
    check_not_empty(input, name, dim, (axis,))
    if not (input.ndim and _has_nan(input)):
        return _ranks(input, axis, False, (length - 1) // 2, 1, keepdim)
    numbers = (input == input).sum(axis, True)  # which is also the rank of the first NaN
    middle = (numbers - 1).clamp_min(0) // 2
    rank = middle if name == "nanmedian" else where(numbers < length, numbers, middle)
    return ValuesAndIndices(*picked(input, axis, argsort(input, axis).gather(axis, rank), keepdim))


@op()
def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower of the two middle elements: of all, or as (values, indices) along `dim`."""
    return _median("median", input, dim, keepdim)


@op()
def nanmedian(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return _median("nanmedian", input, dim, keepdim)


@op()
def mode(input: Tensor, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
    """The smallest of the most frequent values, and the last place where it occurs."""
    axis, length = _axis_and_length(input, dim)
    check_not_empty(input, "mode", dim, (axis,))
    if not input.ndim:
        return sort(input)
    values, order = sort(untracked(input), axis)
    places = arange(length, device=input._device).view(-1, *[1] * (input.ndim - axis - 1))
    run_starts = where(values != values.roll(1, axis), places, 0).cummax(axis).values
    return ValuesAndIndices(*picked(input, axis, order.gather(axis, (places - run_starts).argmax(axis, True)), keepdim))


_INTERPOLATIONS = ("linear", "lower", "higher", "midpoint", "nearest")


def _checked_fractions(name: str, input: Tensor, q: Any, interpolation: str) -> Tensor:
    if input.dtype not in (dtypes.float32, dtypes.float64) or not input.numel():
        raise RuntimeError(f"{name}() needs a non-empty float or double tensor, got {input.dtype} {list(input.shape)}")
    if interpolation not in _INTERPOLATIONS:
        raise RuntimeError(f"{name}() interpolation must be one of {_INTERPOLATIONS}, but got {interpolation!r}")
    fractions = q if isinstance(q, Tensor) else input.new_full((), q)
    same_dtype(name, input, fractions)
    if fractions.ndim > 1 or not ((fractions >= 0) & (fractions <= 1)).all():
        raise RuntimeError(f"{name}() q must be a scalar or a 1D tensor in the range [0, 1], but got {q}")
    return fractions


def _quantile(name: str, input: Tensor, q: Any, dim: int | None, keepdim: bool, interpolation: str) -> Tensor:
    fractions = _checked_fractions(name, input, q, interpolation)
    axes = reduced_axes(input, None if dim is None else axis_of(dim, input.ndim))
    rows = sort(input.movedim(axes[0], -1) if len(axes) == 1 else input.reshape(-1)).values
    last = rows.shape[-1] - 1
    numbers = (rows == rows).sum(-1, True)
    if name == "nanquantile":
        ranks = (fractions.reshape(-1) * (numbers - 1)).clamp_min(0)
    else:
        ranks = where(numbers <= last, last, fractions.reshape(-1) * last)

    def at(whole_ranks: Tensor) -> Tensor:
        return rows.gather(-1, whole_ranks.long().clamp_max(last))  # float32 may round a large rank up

    if interpolation in ("linear", "midpoint"):
        below = ranks.detach().floor()
        result = at(below).lerp(at(ranks.ceil()), ranks - below if interpolation == "linear" else 0.5)
    else:
        result = at({"lower": ranks.floor, "higher": ranks.ceil, "nearest": ranks.round}[interpolation]())
    return result.movedim(-1, 0).reshape(fractions.shape + reduced_shape(input._array.shape, axes, keepdim))


@op()
@autocasts_to_float32
def quantile(
    input: Tensor, q: Any, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    """With several `q`, the result's first dimension runs over them."""
    return _quantile("quantile", input, q, dim, keepdim, interpolation)


@op()
@autocasts_to_float32
def nanquantile(
    input: Tensor, q: Any, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    return _quantile("nanquantile", input, q, dim, keepdim, interpolation)
