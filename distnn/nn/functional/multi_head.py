"""Attention with several heads, between its projections."""

from collections.abc import Sequence
from typing import Any

from distnn.core import dtypes
from distnn.core.tensor import Tensor, common_device, same_dtype
from distnn.nn.functional.attention import (
    Order,
    Settings,
    additive_mask,
    attention,
    attention_scores,
    drop_weights,
    inverse,
    self_attention,
)
from distnn.ops.autocasting import autocasts_to_half
from distnn.ops.joining import cat
from distnn.ops.matmul import linear

__all__ = ["multi_head_attention_forward"]

_BATCH_FIRST, _LENGTH_FIRST = (0, 2, 1, 3), (1, 2, 0, 3)


def hiding_mask(mask: Tensor | None, name: str, dtype: dtypes.dtype) -> Tensor | None:
    """The additive form of a layer's mask. Unlike in `scaled_dot_product_attention`, true means hidden."""
    if mask is None or mask.is_floating_point():
        return mask
    if mask.dtype is not dtypes.bool_:
        raise AssertionError(f"only bool and floating types of {name} are supported, but got {mask.dtype}")
    return additive_mask(mask, dtype, true_hides=True)


def _check_ranks(query: Tensor, key: Tensor, value: Tensor, padding: Tensor | None, mask: Tensor | None) -> None:
    rank = query._array.ndim
    if rank not in (2, 3):
        raise AssertionError(f"query should be unbatched 2D or batched 3D tensor but received {rank}-D query tensor")
    for name, tensor, allowed in (
        ("key", key, (rank,)),
        ("value", value, (rank,)),
        ("key_padding_mask", padding, (rank - 1,)),
        ("attn_mask", mask, (2, 3)),
    ):
        if tensor is not None and tensor._array.ndim not in allowed:
            wanted = " or ".join(f"{count}-D" for count in allowed)
            raise AssertionError(f"For a {rank}-D query, expected {name} to be {wanted} but found {tensor.ndim}-D")


def _merged_mask(
    mask: Tensor | None, padding: Tensor | None, shape: tuple[int, ...], is_batched: bool
) -> Tensor | None:
    """One mask that broadcasts to `shape`, (batch, heads, queries, keys)."""
    batch, heads, queries, keys = shape
    if mask is not None:
        wanted = (batch * heads, queries, keys)[-mask.ndim :]
        if mask._array.shape != wanted:
            error = RuntimeError if is_batched or mask.ndim == 2 else AssertionError
            raise error(f"The shape of the {mask.ndim}D attn_mask is {tuple(mask.shape)}, but should be {wanted}.")
        mask = mask.reshape(shape if mask.ndim == 3 else (1, 1, queries, keys))
    if padding is None:
        return mask
    wanted = (batch, keys)[-padding.ndim :]
    if padding._array.shape != wanted:
        raise AssertionError(f"The shape of key_padding_mask is {tuple(padding.shape)}, but should be {wanted}.")
    padding = padding.reshape(batch, 1, 1, keys)
    return padding if mask is None else mask + padding


def _project(inputs: Sequence[Tensor], weight: Tensor | None, separate: Any, bias: Tensor | None) -> list[Tensor]:
    """Queries, keys and values, by the three `separate` weights if there are any."""
    query, key, value = inputs
    if separate is None and weight is not None and key is value:
        width = len(weight) // 3
        biases: Sequence[Any] = (None, None) if bias is None else bias.split([width, 2 * width])
        for_query, for_others = weight.split([width, 2 * width])
        return [linear(query, for_query, biases[0]), *linear(key, for_others, biases[1]).chunk(2, 2)]
    weights = weight.chunk(3) if separate is None and weight is not None else separate
    return list(map(linear, inputs, weights, (None,) * 3 if bias is None else bias.chunk(3)))


def _check_projections(
    inputs: Sequence[Tensor], weight: Tensor | None, separate: Any, embedding: int, width: int, heads: int
) -> None:
    query, key, value = (x._array.shape for x in inputs)
    if query[2] != embedding:
        raise AssertionError(f"was expecting embedding dimension of {embedding}, but got {query[2]}")
    if width % heads:
        raise AssertionError(f"embed_dim {width} not divisible by num_heads {heads}")
    if key[:2] != value[:2] or (separate is None and key != value):
        raise AssertionError(f"key shape {list(key)} does not match value shape {list(value)}")
    found = [None if x is None else x._array.shape for x in separate or (weight,)]
    wanted = [(3 * width, embedding)] if separate is None else [(width, shape[2]) for shape in (query, key, value)]
    if found != wanted:
        raise AssertionError(f"expecting projection weights of shapes {wanted}, but got {found}")


def _as_heads(x: Tensor, static: Tensor | None, extras: Sequence[Tensor], heads: int, order: Order) -> Tensor:
    """Projected queries, keys or values with an axis for heads. `extras` each add a position to every sequence."""
    x = x.reshape(*x.shape[:2], heads, x.shape[2] // heads)
    batch, depth = x.shape[order[0]], x.shape[3]
    if static is not None:
        if static.ndim != 3 or (static.shape[0], static.shape[2]) != (batch * heads, depth):
            raise AssertionError(f"expecting static keys or values ({batch * heads}, *, {depth}), got {static.shape}")
        x = static.reshape(batch, heads, static.shape[1], depth).permute(inverse(order))
    if not extras:
        return x
    rows = [extra.reshape(1, heads, 1, depth).expand(batch, -1, -1, -1).permute(inverse(order)) for extra in extras]
    return cat([x, *rows], order[2])


@autocasts_to_half
def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
    *,
    batch_first: bool = False,
    head_dim: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """A query (L, N, E) and keys and values (S, N, E) give (L, N, E), and weights (N, L, S) or (N, heads, L, S).

    N may be left out, or come first. `key_padding_mask` is (N, S), and `attn_mask` (L, S) or (N * heads, L, S); each
    is added to the scores, or hides keys where it is true. `is_causal` promises that `attn_mask` is the causal one.
    With `head_dim`, the heads together need not be as wide as E.
    """
    common_device(query, key, value, key_padding_mask, attn_mask, static_k, static_v)
    _check_ranks(query, key, value, key_padding_mask, attn_mask)
    is_batched, heads = query._array.ndim == 3, num_heads
    width = embed_dim_to_check if head_dim is None else heads * head_dim
    inputs = [query, key, value]
    if not is_batched:
        batched = {id(x): x.unsqueeze(0) for x in inputs}
        inputs = [batched[id(x)] for x in inputs]
    order = _BATCH_FIRST if batch_first or not is_batched else _LENGTH_FIRST
    separate = (q_proj_weight, k_proj_weight, v_proj_weight) if use_separate_proj_weight else None
    _check_projections(inputs, in_proj_weight, separate, embed_dim_to_check, width, heads)
    batch, queries = inputs[0]._array.shape[order[0]], inputs[0]._array.shape[order[2]]
    if inputs[1]._array.shape[order[0]] != batch:
        raise RuntimeError(f"query {list(query.shape)} and key {list(key.shape)} differ in batch size")
    if (bias_k is None) != (bias_v is None) or (bias_k is not None and (static_k is not None or static_v is not None)):
        raise AssertionError("bias_k and bias_v must be given together, and not with static keys or values")

    if is_causal and attn_mask is None:
        raise RuntimeError("Need attn_mask if specifying the is_causal hint; see generate_square_subsequent_mask.")
    causal = is_causal and key_padding_mask is None and not need_weights
    keys = inputs[1]._array.shape[order[2]] if static_k is None else static_k.size(1)
    mask = _merged_mask(
        None if causal else hiding_mask(attn_mask, "attn_mask", query.dtype),
        hiding_mask(key_padding_mask, "key_padding_mask", query.dtype),
        (batch, heads, queries, keys),
        is_batched,
    )
    settings = Settings.drawn(causal, (width // heads) ** -0.5, dropout_p if training else 0.0)

    weights = None
    is_plain = separate is None and bias_k is None and static_k is None and static_v is None and not add_zero_attn
    if query is key and key is value and in_proj_weight is not None and is_plain and not need_weights:
        mixed = self_attention(linear(inputs[0], in_proj_weight, in_proj_bias), mask, heads, order, settings)
    else:
        q, k, v = _project(inputs, in_proj_weight, separate, in_proj_bias)
        zero = [q.new_zeros(width)] * bool(add_zero_attn)
        q = _as_heads(q, None, (), heads, order)
        k = _as_heads(k, static_k, zero if bias_k is None else [bias_k, *zero], heads, order)
        v = _as_heads(v, static_v, zero if bias_v is None else [bias_v, *zero], heads, order)
        mixed, weights = _attend(q, k, v, mask, order, settings, need_weights)
        if weights is not None:
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if is_batched else weights.squeeze(0)
    return linear(mixed if is_batched else mixed.squeeze(0), out_proj_weight, out_proj_bias), weights


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, order: Order, settings: Settings, need_weights: bool
) -> tuple[Tensor, Tensor | None]:
    """(the heads' results side by side, the weights if needed)"""
    same_dtype("multi_head_attention_forward", q, k, v)
    if k.shape != v.shape:
        raise RuntimeError(f"there are {k.shape[order[2]]} keys but {v.shape[order[2]]} values")
    if mask is not None and (added := k.shape[order[2]] - mask.shape[3]):
        mask = cat([mask, mask.new_zeros((*mask.shape[:3], added))], 3)
    if not need_weights:
        return attention(q, k, v, mask, order, settings).flatten(2), None
    scores = attention_scores(q.permute(order), k.permute(order), mask, settings)
    weights = drop_weights(scores.softmax(-1).to(q.dtype), settings)
    return (weights @ v.permute(order)).permute(inverse(order)).flatten(2), weights
