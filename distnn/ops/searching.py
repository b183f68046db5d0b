"""Distinct values, membership, counting into bins, and searching sorted sequences."""

import math
from typing import Any

from distnn.autograd.fusion import fused
from distnn.core import dtypes
from distnn.core.promotion import common_dtype
from distnn.core.size import axis_of
from distnn.core.tensor import Tensor, common_device, wrap
from distnn.ops.creation import as_tensor
from distnn.ops.declaration import op
from distnn.ops.ordering import argsort
from distnn.ops.reductions import at_least_float32, check_floating, untracked
from distnn_kernels.formula import where


def _distinct(input: Tensor, dim: int | None, sorts: bool, return_inverse: bool, return_counts: bool) -> Any:
    """Of the elements, or of the slices along `dim`. NaN equals nothing."""
    device, xp = input._device, input._device.kernels.xp
    wide = at_least_float32(untracked(input))
    if dim is not None:
        axis, count = axis_of(dim, input.ndim), input.size(dim)
        if not input.numel() and (count or input.shape.count(0) > 1):
            raise RuntimeError(f"unique along dim {dim} cannot be applied to shape {list(input.shape)}")
    items = (wide.reshape(-1) if dim is None else wide.movedim(axis, 0))._array
    row_shape, order = (len(items), math.prod(items.shape[1:])), None
    if sorts and dim is None and not return_inverse:
        items = xp.sort(items)
    elif sorts and items.size:
        order = argsort(wrap(items, device))._array if dim is None else xp.lexsort(items.reshape(row_shape).T[::-1])
        items = items[order]
    rows, is_new = items.reshape(row_shape), xp.ones(len(items), bool)
    is_new[1:] = (rows[1:] != rows[:-1]).any(1) if dim is not None else items[1:] != items[:-1]
    starts = xp.flatnonzero(is_new)
    values = wrap(items[starts], device).to(input.dtype)
    results = [values if dim is None else values.movedim(0, axis).contiguous()]
    if return_inverse:
        inverse = xp.cumsum(is_new) - 1
        if order is not None:
            inverse[order] = inverse.copy()
        results.append(wrap(inverse.reshape(input.shape) if dim is None else inverse, device))
    if return_counts:
        results.append(wrap(xp.diff(starts, append=len(items)), device))
    return tuple(results) if len(results) > 1 else results[0]


@op()
def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """Always sorted."""
    return _distinct(input, dim, True, return_inverse, return_counts)


@op()
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    return _distinct(input, dim, False, return_inverse, return_counts)


@op(method=False)
def isin(elements: Any, test_elements: Any, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    operands = (elements, test_elements)
    tensors = [x for x in operands if isinstance(x, Tensor)]
    if not tensors:
        raise TypeError(f"isin() needs a tensor, but got {type(elements).__name__} and {type(test_elements).__name__}")
    if any(x.dtype is dtypes.bool_ for x in tensors):
        raise RuntimeError(f"isin() does not support {dtypes.bool_}")
    device, dtype = common_device(*tensors), common_dtype(operands)
    xp = device.kernels.xp
    arrays = [at_least_float32(as_tensor(x, dtype, device))._array for x in operands]
    return wrap(xp.asarray(xp.isin(*arrays, invert=invert), order="C"), device)


@op()
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    device = common_device(input, weights)
    if input.ndim != 1 or (input.numel() and input.dtype.category != dtypes.INTEGRAL):
        raise RuntimeError(f"bincount only supports 1-d integers, but got {input.dtype} {list(input.shape)}")
    if minlength < 0:
        raise RuntimeError(f"bincount: minlength should be >= 0, but got {minlength}")
    if weights is not None and weights.shape != input.shape:
        raise RuntimeError(f"bincount: weights must have shape {list(input.shape)}, but got {list(weights.shape)}")
    if not input.numel():
        return input.new_zeros(minlength, dtype=dtypes.int64)
    amounts = None if weights is None else weights.double()._array
    try:
        counts = wrap(device.kernels.xp.bincount(input.long()._array, amounts, minlength), device)
    except (ValueError, MemoryError):
        span = f"from {input.min().item()} to {input.max().item()}"
        raise RuntimeError(f"bincount needs non-negative integers whose bins fit in memory, but got {span}") from None
    return counts.float() if weights is not None and weights.dtype is dtypes.float32 else counts


@op()
def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """Counts in equal bins from `min` to `max`, or over the data's range if those are equal."""
    check_floating("histc", input)
    values = at_least_float32(untracked(input)).reshape(-1)
    if min == max and values.numel():
        min, max = values.min().item(), values.max().item()
    if min == max:
        min, max = min - 1, max + 1
    if bins <= 0 or not -math.inf < min < max < math.inf:
        raise RuntimeError(f"histc needs bins > 0 and a finite, rising range, but got {bins} and [{min}, {max}]")
    places = ((values - min) * bins / (max - min)).long().clamp_max(bins - 1)
    return bincount(where((values >= min) & (values <= max), places, bins), None, bins)[:bins].to(input.dtype)


@fused("searchsorted")
def _search(sequences: Tensor, values: Tensor, right: bool) -> Tensor:
    """Bisect (rows, length) for (rows, count) values of the same dtype."""
    length = sequences.shape[1]
    passed = values.new_zeros(values.shape, dtype=dtypes.int64)
    for bit in reversed(range(length.bit_length())):
        further = passed + (1 << bit)
        probe = sequences.gather(1, further.clamp_max(length) - 1)
        passed = where((further > length) | (probe > values if right else probe >= values), passed, further)
    return passed


def _sorted_by(sequence: Tensor, sorter: Tensor) -> Tensor:
    if sorter.shape != sequence.shape or sorter.dtype is not dtypes.int64:
        raise RuntimeError(
            f"searchsorted: sorter must be int64 of shape {list(sequence.shape)}, "
            f"but got {sorter.dtype} {list(sorter.shape)}"
        )
    return sequence.gather(-1, sorter)


@op(method=False)
def searchsorted(
    sorted_sequence: Tensor,
    input: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Where values would be inserted: any shape into (length,), or (*, count) into (*, length)."""
    if side not in (None, "left", "right") or (right and side == "left"):
        raise RuntimeError(f"searchsorted: side must be 'left' or 'right' and agree with right={right}, got {side!r}")
    dtype, sequence = common_dtype((sorted_sequence, input)), untracked(sorted_sequence)
    values = untracked(input) if isinstance(input, Tensor) else as_tensor(input, dtype, sequence._device)
    common_device(sequence, values, sorter)
    leading = sequence.shape[:-1]
    if not sequence.ndim or (leading and values.shape[:-1] != leading):
        raise RuntimeError(
            f"searchsorted: the sequence must have one dimension, or match the values in all but the last, "
            f"but got shapes {list(sequence.shape)} and {list(values.shape)}"
        )
    sequence = sequence if sorter is None else _sorted_by(sequence, sorter)
    rows, count = math.prod(leading), values.shape[-1] if leading else values.numel()
    places = _search(
        sequence.to(dtype).reshape(rows, sequence.shape[-1]),
        values.to(dtype).reshape(rows, count),
        right or side == "right",
    )
    return places.reshape(values.shape).to(dtypes.int32 if out_int32 else dtypes.int64)


@op(method=False)
def bucketize(input: Any, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    if boundaries.ndim != 1:
        raise RuntimeError(f"bucketize: boundaries must have 1 dimension, but got shape {list(boundaries.shape)}")
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)
