"""Reducing bags of a table's rows."""

import math
from typing import Any

from distnn.autograd.fusion import fused
from distnn.core.tensor import Tensor, common_device, same_dtype
from distnn.nn.functional.embeddings import as_indices, check_rows, look_up, padding_row, renormalize
from distnn.ops.creation import arange
from distnn.ops.indexing import put_at, take_at
from distnn.ops.joining import cat

__all__ = ["embedding_bag"]


def _members(indices: Tensor, bounds: Tensor, padding: int | None) -> tuple[Tensor, Tensor]:
    """(bags, longest): each bag's places among the indices, and whether they count."""
    longest = int((bounds[1:] - bounds[:-1]).max()) if len(bounds) > 1 else 0
    places = bounds[:-1, None] + arange(longest, device=bounds.device)
    counts = places < bounds[1:, None]
    places = places * counts
    return places, counts if padding is None else counts & (indices[places] != padding)


def _embedding_bag(
    table: Tensor, factors: Tensor | None, indices: Tensor, bounds: Tensor, padding: int | None, mode: str
) -> Tensor:
    """Bag i holds `indices[bounds[i] : bounds[i + 1]]`."""
    wide = table.float() if table.element_size() == 2 else table
    places, counts = _members(indices, bounds, padding)
    if mode == "max" and places.numel():
        rows = take_at(wide, (0,), (indices[places],))
        largest = rows.masked_fill(~counts.unsqueeze(2), -math.inf).max(1).values
        return largest.masked_fill(~counts.any(1, True), 0).to(table.dtype)
    places, bags = places[counts], counts.nonzero(as_tuple=True)[0]
    rows = take_at(wide, (0,), (indices[places],))
    rows = rows if factors is None else rows * factors[places].unsqueeze(1)
    totals = put_at(wide.new_zeros((len(counts), wide.shape[1])), (0,), (bags,), rows, accumulate=True)
    return (totals / counts.sum(1, True).clamp(min=1) if mode == "mean" else totals).to(table.dtype)


# Only the factors' gradient needs the table's values. Otherwise `max_norm` may change them before backward.
_with_fixed_factors = fused("embedding_bag")(_embedding_bag)
_with_learned_factors = fused("learned_embedding_bag")(_embedding_bag)


def _bounds(input: Tensor, offsets: Any, include_last_offset: bool) -> Tensor:
    total = input._array.size
    if input.ndim == 2:
        if offsets is not None:
            raise ValueError("if input is 2D, then offsets has to be None: each of its rows is a bag")
        length = input._array.shape[1]
        return arange(0, total + 1, length, device=input._device)
    if input.ndim != 1:
        raise ValueError(f"input has to be 1D or 2D Tensor, but got Tensor of dimension {input.ndim}")
    if offsets is None or offsets.ndim != 1:
        raise ValueError(f"offsets has to be a 1D Tensor but got {offsets if offsets is None else list(offsets.shape)}")
    offsets = as_indices(offsets, "offsets")
    if include_last_offset and not len(offsets):
        raise RuntimeError("include_last_offset: number of offsets should be at least 1")
    array = offsets._array
    if array.size and (array[0] != 0 or array[-1] > total or (array[1:] < array[:-1]).any()):
        raise RuntimeError(f"offsets must start at 0 and rise to at most the input's length {total}, but got {array}")
    return offsets if include_last_offset else cat([offsets, offsets.new_full((1,), total)])


def _check_mode(mode: str, scale_grad_by_freq: bool, sparse: bool, is_weighted: bool) -> None:
    if mode not in ("sum", "mean", "max"):
        raise ValueError(f"mode has to be one of sum, mean or max, but got {mode!r}")
    if mode == "max" and (scale_grad_by_freq or sparse):
        raise ValueError(f"max mode supports neither option, but got {scale_grad_by_freq=} and {sparse=}")
    if is_weighted and mode != "sum":
        raise NotImplementedError(f"per_sample_weights is only supported for mode='sum', but got {mode=}")


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The sum, mean or maximum of each bag's rows of `weight`: (bags, width). An empty bag gives zeros.

    `input` is (bags, length), or flat with `offsets` saying where each bag starts. `padding_idx` is left out.
    """
    common_device(input, weight, offsets, per_sample_weights)
    factors, shape = per_sample_weights, weight._array.shape
    if factors is not None and factors.shape != input.shape:
        raise ValueError(
            f"per_sample_weights {list(factors.shape)} must have the same shape as the input {list(input.shape)}"
        )
    if len(shape) != 2:
        raise ValueError(f"weight has to be a 2D Tensor, but got Tensor of dimension {len(shape)}")
    bounds = _bounds(input, offsets, include_last_offset)
    _check_mode(mode, scale_grad_by_freq, sparse, factors is not None)
    if not weight.is_floating_point():
        raise RuntimeError(f"embedding_bag needs a floating point weight, but got {weight.dtype}")
    same_dtype("embedding_bag", weight, factors)
    padding, indices = padding_row(padding_idx, shape[0], RuntimeError), as_indices(input, "indices").flatten()
    check_rows(indices, shape[0], RuntimeError if max_norm is None else IndexError)
    if max_norm is not None:
        renormalize(weight, indices, max_norm, norm_type)
    if scale_grad_by_freq or sparse:  # a plain lookup applies these, and its result serves as the table
        weight = look_up(weight, indices, padding, scale_grad_by_freq, sparse)
        places = arange(len(indices), device=indices.device)
        indices, padding = (places, None) if padding is None else (places.masked_fill(indices == padding, -1), -1)
    reduce = _with_learned_factors if factors is not None and factors.requires_grad else _with_fixed_factors
    return reduce(weight, None if factors is None else factors.flatten(), indices, bounds, padding, mode)
