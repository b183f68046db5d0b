"""Tiled attention, on three arrays or on one that packs all three.

An `order` is what `transpose` would take to give an array the axes (batch, heads, length, depth).
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from distnn_kernels.cpu.attention_backward import attend_backward
from distnn_kernels.cpu.attention_forward import attend, attend_singly
from distnn_kernels.cpu.attention_tiles import MAX_DEPTH
from distnn_kernels.cpu.jit import LANES
from distnn_kernels.cpu.mapping import copy, copy_into
from distnn_kernels.cpu.memory import empty, zeros
from distnn_kernels.cpu.precision import NATIVE_FLOATS
from distnn_kernels.cpu.tile import PANEL_BYTES, multiply_cycles
from distnn_kernels.fusion import Fused
from distnn_kernels.layout import broadcast_strides, ceil_div, dense_strides

_Shape = tuple[int, ...]
_FEW_QUERIES = LANES // 4
_PAGE_BYTES = 4096
_MANY_QUERIES = 128  # more than this read each key often enough to pay for a copy


class _Plan(NamedTuple):
    table: np.ndarray
    result_shape: _Shape
    scores_shape: _Shape
    statistics_shape: _Shape
    key_matrices: int
    cycles: int  # of one product
    has_few_dense_queries: bool


def _in_elements(itemsize: int, order: _Shape, *strides: _Shape) -> list[int]:
    return [own[axis] // itemsize for own in strides for axis in order]


@functools.lru_cache(1024)
def _plan(
    dtype: np.dtype, order: _Shape, causal: bool, q_shape: _Shape, v_shape: _Shape, mask: _Shape, *strides: _Shape
) -> _Plan | None:
    """`mask` is the mask's strides, and `strides` are those of the queries, keys and values."""
    batch, heads, length, depth = (q_shape[axis] for axis in order)
    _, key_heads, keys, value_depth = (v_shape[axis] for axis in order)
    if dtype not in NATIVE_FLOATS or max(depth, value_depth) > MAX_DEPTH or 0 in q_shape + v_shape:
        return None
    size, result_shape = dtype.itemsize, (*q_shape[:3], value_depth)
    table = [heads, heads // key_heads, length, keys, depth, value_depth, causal, *_in_elements(size, order, *strides)]
    table += _in_elements(size, (0, 1, 2, 3), mask) + _in_elements(1, order, dense_strides(result_shape, range(4), 1))
    width = PANEL_BYTES // size
    return _Plan(
        np.array(table, np.int64),
        result_shape,
        (batch, heads, length, keys),
        (batch * heads * ceil_div(length, width), 2, width),
        batch * key_heads,
        multiply_cycles(batch * heads * (length + 8) * (keys + 8) * (depth + value_depth), dtype) // 4,
        length <= _FEW_QUERIES and all(own[3] == size for own in strides),
    )


@functools.lru_cache(1024)
def _backward_table(forward_table: bytes, itemsize: int, order: _Shape, *strides: _Shape) -> np.ndarray:
    return np.append(np.frombuffer(forward_table, np.int64), _in_elements(itemsize, order, *strides))


def _roomy(x: np.ndarray, order: _Shape) -> np.ndarray:
    """`x`; or, if its rows would crowd into few of the cache's sets, a blank with each head's rows together."""
    if math.gcd(x.strides[order[2]], _PAGE_BYTES) <= 2 * x.shape[3] * x.itemsize:
        return x
    return empty(x.shape, x.dtype, dense_strides(x.shape, order, x.itemsize))


def _for_rereading(x: np.ndarray, order: _Shape) -> np.ndarray:
    if (place := _roomy(x, order)) is not x:
        copy_into(place, x)
    return place


def _forward(q: np.ndarray, k: np.ndarray, v: np.ndarray, mask: Any, order: _Shape, settings: Sequence[Any]) -> Any:
    causal, scale, chance, seed = settings
    dtype, mask_strides = q.dtype, (0, 0, 0, 0)
    if mask is not None:
        keys = k.shape[order[2]]
        if mask.shape[3] != keys or mask.strides[3] != mask.itemsize:
            mask = copy(np.broadcast_to(mask, (*mask.shape[:3], keys)))
        mask_strides = broadcast_strides(mask, mask.shape)  # type: ignore[assignment]
    if q.shape[order[2]] > _MANY_QUERIES:
        k, v = _for_rereading(k, order), _for_rereading(v, order)
    plan = _plan(dtype, order, causal, q.shape, v.shape, mask_strides, q.strides, k.strides, v.strides)
    if plan is None:
        return None
    result, statistics = empty(plan.result_shape, dtype), empty(plan.statistics_shape, dtype)
    arrays, rest = (q, k, v, mask, result), (statistics, scale, chance, 1 / (1 - chance) if chance < 1 else 0.0, seed)
    if plan.has_few_dense_queries and not chance:
        queries = len(statistics) * plan.scores_shape[2]
        attend_singly[dtype](queries, 2 * plan.cycles, plan.table, *arrays, statistics, scale)
    else:
        attend[dtype](len(statistics), 2 * plan.cycles, plan.table, *arrays, *rest)
    return result, (plan, order, arrays, rest)


def _backward(grad: np.ndarray, dq: np.ndarray, dk: np.ndarray, dv: np.ndarray, mask_needs: Any, kept: Any) -> Any:
    """Fills `dq`, `dk` and `dv`, and returns the mask's gradient."""
    plan, order, arrays, rest = kept
    targets = sums = dk, dv
    if plan.scores_shape[2] > _MANY_QUERIES:
        dk, dv = sums = _roomy(dk, order), _roomy(dv, order)
    strides = grad.strides, dq.strides, dk.strides, dv.strides
    table = _backward_table(plan.table.tobytes(), grad.itemsize, order, *strides)
    dmask = zeros(plan.scores_shape, grad.dtype) if mask_needs else None
    attend_backward[grad.dtype](plan.key_matrices, 5 * plan.cycles, table, *arrays, grad, dq, dk, dv, dmask, *rest)
    for target, total in zip(targets, sums):
        if total is not target:
            copy_into(target, total)
    return dmask


class Attention:
    reads: tuple[int | str, ...] = (0, 1, 2, 3, "result")

    def forward(self, needs: Sequence[Any], /, *arguments: Any) -> tuple[Any, Any] | None:
        return _forward(*arguments)

    def backward(self, gradient: Any, needs: Sequence[Any], kept: Any, /) -> Sequence[Any]:
        dq, dk, dv = [empty(x.shape, x.dtype) for x in kept[2][:3]]
        return dq, dk, dv, _backward(gradient, dq, dk, dv, needs[3], kept)


def _unpacked(packed: np.ndarray, heads: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    parts = packed.reshape(*packed.shape[:2], 3, heads, packed.shape[2] // (3 * heads))
    return parts[:, :, 0], parts[:, :, 1], parts[:, :, 2]


class PackedAttention:
    """The gradients of queries, keys and values are written side by side, where the projection needs them."""

    reads: tuple[int | str, ...] = (0, 1, "result")

    def forward(self, needs: Sequence[Any], /, *arguments: Any) -> tuple[Any, Any] | None:
        packed, mask, heads, order, settings = arguments
        outcome = _forward(*_unpacked(packed, heads), mask, order, settings)
        return outcome and (outcome[0].reshape(*packed.shape[:2], -1), (outcome[1], packed.shape, heads))

    def backward(self, gradient: Any, needs: Sequence[Any], kept: Any, /) -> Sequence[Any]:
        kept, shape, heads = kept
        target = empty(shape, gradient.dtype)
        return target, _backward(gradient.reshape(*shape[:2], heads, -1), *_unpacked(target, heads), needs[1], kept)


KERNELS: dict[str, Fused] = {"attention": Attention(), "packed_attention": PackedAttention()}
