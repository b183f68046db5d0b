"""Scaled dot-product attention."""

import functools
import math
from typing import NamedTuple

from distnn.autograd.fusion import fused
from distnn.core import dtypes
from distnn.core.random import default_generator
from distnn.core.size import broadcast
from distnn.core.tensor import Tensor, common_device, same_dtype
from distnn.nn.functional.dropouts import _DROPOUT
from distnn.ops.autocasting import autocasts_to_half
from distnn.ops.creation import arange, full
from distnn.ops.elementwise import WHERE
from distnn.ops.views import permuted, reshaped
from distnn_kernels.formula import Bits, Position
from distnn_kernels.layout import axis_order

__all__ = ["scaled_dot_product_attention"]

# An order is what `permute` takes to give a tensor the axes (batch, heads, length, depth).
Order = tuple[int, ...]
_HEADS_FIRST = (0, 1, 2, 3)


class Settings(NamedTuple):
    causal: bool
    scale: float
    dropout: float
    seed: int

    @staticmethod
    def drawn(causal: bool, scale: float, dropout: float) -> "Settings":
        if not 0 <= dropout <= 1:
            raise RuntimeError(f"dropout probability has to be between 0 and 1, but got {dropout}")
        return Settings(bool(causal), float(scale), float(dropout), default_generator.next_mask_key() if dropout else 0)


def inverse(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))


def _arranged(x: Tensor, order: Order) -> Tensor:
    return x if order == _HEADS_FIRST else permuted(x, order)


def _repeat_heads(x: Tensor, heads: int) -> Tensor:
    *batch, own, length, depth = x.shape
    if own == heads:
        return x
    return x.unsqueeze(-3).expand(*batch, own, heads // own, length, depth).flatten(-4, -3)


def additive_mask(mask: Tensor, dtype: dtypes.dtype, true_hides: bool) -> Tensor:
    """What to add to the scores."""
    if mask.dtype is not dtypes.bool_:
        return mask.to(dtype)
    hidden = full((), -math.inf, dtype=dtype, device=mask._device)
    return WHERE(mask, hidden, 0.0) if true_hides else WHERE(mask, 0.0, hidden)


def attention_scores(q: Tensor, k: Tensor, mask: Tensor | None, settings: Settings) -> Tensor:
    scores = (q * settings.scale) @ k.mT
    if mask is not None:
        scores = scores + mask
    if settings.causal:
        queries, keys = (arange(count, device=q._device) for count in scores.shape[-2:])
        scores = scores.masked_fill(keys > queries.unsqueeze(1), -math.inf)
    return scores


def drop_weights(weights: Tensor, settings: Settings) -> Tensor:
    chance = settings.dropout
    if not chance:
        return weights
    boost = 1 / (1 - chance) if chance < 1 else 0.0
    return _DROPOUT(weights, chance, boost, Position(weights._array.shape), Bits(settings.seed))


@fused("attention")
def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, order: Order, settings: Settings) -> Tensor:
    """The result is contiguous, with its axes in the inputs' order. Keys and values may have fewer heads.

    The mask is added to the scores, and broadcasts to (batch, heads, queries, keys).
    """
    q, k, v = (_arranged(x, order) for x in (q, k, v))
    scores = attention_scores(q, _repeat_heads(k, q.shape[1]), mask, settings)
    if mask is None:
        weights = scores.softmax(-1)
    else:
        blind = (scores == -math.inf).all(-1, True)
        weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    mixed = drop_weights(weights, settings) @ _repeat_heads(v, q.shape[1])
    return _arranged(mixed, inverse(order)).contiguous()


@fused("packed_attention")
def _packed_attention(packed: Tensor, mask: Tensor | None, heads: int, order: Order, settings: Settings) -> Tensor:
    q, k, v = packed.reshape(*packed.shape[:2], 3, heads, packed.shape[2] // (3 * heads)).unbind(2)
    return _attention(q, k, v, mask, order, settings).flatten(2)


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, order: Order, settings: Settings) -> Tensor:
    """For checked queries, keys and values of four dimensions; see `_attention`."""
    if q._array.itemsize == 2:
        return attention(q.float(), k.float(), v.float(), mask, order, settings).to(q.dtype)
    return _attention(q, k, v, mask if mask is None else mask.to(q.dtype), order, settings)


def self_attention(packed: Tensor, mask: Tensor | None, heads: int, order: Order, settings: Settings) -> Tensor:
    """The last axis of `packed` holds queries, keys and values, each with all its heads. The result's holds heads."""
    if packed._array.itemsize == 2:
        return self_attention(packed.float(), mask, heads, order, settings).to(packed.dtype)
    return _packed_attention(packed, mask if mask is None else mask.to(packed.dtype), heads, order, settings)


@functools.lru_cache(1024)
def _memory_order(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[Order, Order]:
    """(the permutation that sorts the leading axes by stride, its inverse)"""
    stored = (*axis_order(shape[:3], [strides]), 3)
    return stored, inverse(stored)


def _check_inputs(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> None:
    common_device(query, key, value, mask)
    same_dtype("scaled_dot_product_attention", query, key, value)
    if not query.is_floating_point():
        raise RuntimeError(f"scaled_dot_product_attention needs floating point inputs, but got {query.dtype}")
    q, k, v = query._array.shape, key._array.shape, value._array.shape
    if min(len(q), len(k), len(v)) < 2 or q[-1] != k[-1] or k[-2] != v[-2]:
        raise RuntimeError(
            "Expected query (*, L, E), key (*, S, E) and value (*, S, Ev), "
            f"but got shapes {list(q)}, {list(k)} and {list(v)}"
        )
    if mask is not None and mask.dtype not in (dtypes.bool_, dtypes.float32, query.dtype):
        raise RuntimeError(f"Expected attn_mask to be bool, float32 or {query.dtype} like the query, not {mask.dtype}")


def _broadcast_inputs(query: Tensor, key: Tensor, value: Tensor, shares_heads: bool) -> tuple[Tensor, Tensor, Tensor]:
    """With equal leading dimensions, except that keys and values may both have a divisor of the query's heads."""
    if shares_heads:
        heads, key_heads, value_heads = (x.size(-3) for x in (query, key, value))
        if not key_heads or not value_heads or heads % key_heads or heads % value_heads:
            raise RuntimeError(
                f"The numbers of heads in key ({key_heads}) and value ({value_heads}) must divide the query's ({heads})"
            )
        if key_heads != value_heads:
            key, value = _repeat_heads(key, heads), _repeat_heads(value, heads)
    own = -3 if shares_heads else -2
    batch = broadcast([x._array.shape[:own] for x in (query, key, value)])
    query, key, value = (x if x.shape[:own] == batch else x.expand(batch + x.shape[own:]) for x in (query, key, value))
    return query, key, value


def _with_four_axes(x: Tensor) -> Tensor:
    shape = x._array.shape
    if len(shape) == 4:
        return x
    return reshaped(x, (math.prod(shape[:-3]), *((1, 1, 1) + shape)[-3:]))


def _checked_mask(mask: Tensor, scores_shape: tuple[int, ...], dtype: dtypes.dtype) -> Tensor:
    shape = mask._array.shape
    if broadcast((shape, scores_shape)) != scores_shape:
        raise RuntimeError(f"attn_mask {list(shape)} does not broadcast to the scores' shape {list(scores_shape)}")
    if mask.dtype is dtypes.bool_:
        mask = additive_mask(mask, dtype, true_hides=False)
    if len(scores_shape) > 4 and math.prod(shape[:-3]) != 1:
        mask = mask.expand(scores_shape[:-3] + shape[-3:])
    return _with_four_axes(mask)


@autocasts_to_half
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`softmax(scale * query @ key.mT + mask) @ value`: (*, L, E), (*, S, E) and (*, S, Ev) give (*, L, Ev).

    A boolean mask is true where a query may see a key. A query that sees none gives zeros.
    With `enable_gqa`, each head (dimension -3) of keys and values serves a run of the query's heads.
    """
    if query._spread is not None:
        attend = functools.partial(
            scaled_dot_product_attention, dropout_p=dropout_p, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
        )
        return query._spread.by_heads(attend, key, value, attn_mask)
    _check_inputs(query, key, value, attn_mask)
    given = query._array.shape
    if enable_gqa or not given[:-2] == key._array.shape[:-2] == value._array.shape[:-2]:
        query, key, value = _broadcast_inputs(query, key, value, enable_gqa)
    (*leading, depth), value_depth = query._array.shape, value._array.shape[-1]
    if attn_mask is not None:
        attn_mask = _checked_mask(attn_mask, (*leading, key._array.shape[-2]), query.dtype)
    settings = Settings.drawn(is_causal, max(depth, 1) ** -0.5 if scale is None else scale, dropout_p)

    if len(leading) != 3:
        query, key, value = map(_with_four_axes, (query, key, value))
    array = query._array
    if query.is_contiguous():
        result = attention(query, key, value, attn_mask, _HEADS_FIRST, settings)
    else:  # in the query's memory order, `result.transpose(1, 2).view(...)` and its gradient need no copies
        stored, order = _memory_order(array.shape, array.strides)
        query, key, value = (_arranged(x, stored) for x in (query, key, value))
        result = _arranged(attention(query, key, value, attn_mask, order, settings), order)
    if given == array.shape and not dropout_p and depth == value_depth:
        return result
    # Here PyTorch's result is contiguous, and may be changed in place although the kernel's gradient reads it.
    result = result.clone() if result.requires_grad and result.is_contiguous() else result.contiguous()
    return reshaped(result, (*leading, value_depth))
