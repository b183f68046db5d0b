"""Tiled attention, on three arrays or on one that packs all three."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from distnn_kernels.cpu.attention_backward import attend_backward
from distnn_kernels.cpu.attention_forward import attend, attend_singly
from distnn_kernels.cpu.attention_tiles import MAX_DEPTH
from distnn_kernels.cpu.jit import LANES
from distnn_kernels.cpu.mapping import copy
from distnn_kernels.cpu.memory import empty, zeros
from distnn_kernels.cpu.precision import NATIVE_FLOATS
from distnn_kernels.cpu.tile import PANEL_BYTES, multiply_cycles
from distnn_kernels.fusion import Fused
from distnn_kernels.layout import ceil_div

_Shape = tuple[int, ...]
_NO_STRIDES = (0, 0, 0, 0)
_FEW_QUERIES = LANES // 4


@functools.lru_cache(1024)
def _plan(dtype: np.dtype, q_shape: _Shape, v_shape: _Shape, causal: bool, *strides: _Shape) -> tuple[Any, ...]:
    """(the kernels' table, the shape of their statistics, the cycles that one of their products takes)"""
    (batch, heads, length, depth), (_, key_heads, keys, value_depth) = q_shape, v_shape
    table = [heads, heads // key_heads, length, keys, depth, value_depth, causal]
    table += [stride // dtype.itemsize for four in strides for stride in four]
    width = PANEL_BYTES // dtype.itemsize
    blocks = batch * heads * ceil_div(length, width)
    cycles = multiply_cycles(batch * heads * (length + 8) * (keys + 8) * (depth + value_depth), dtype) // 4
    return np.array(table, np.int64), (blocks, 2, width), cycles


def _with_dense_rows(mask: np.ndarray, keys: int) -> np.ndarray:
    if mask.shape[3] == keys and (mask.strides[3] == mask.itemsize or keys == 1):
        return mask
    return copy(np.broadcast_to(mask, (*mask.shape[:3], keys)))


def _strides(*arrays: np.ndarray | None) -> list[_Shape]:
    return [_NO_STRIDES if array is None else array.strides for array in arrays]


def _forward(inputs: Sequence[np.ndarray], mask: Any, order: _Shape, settings: Sequence[Any]) -> Any:
    """`inputs` are (batch, heads, length, depth). The result is dense, and gets those axes by `transpose(order)`."""
    q, k, v = inputs
    causal, scale, chance, seed = settings
    dtype, shape = q.dtype, (*q.shape[:3], v.shape[3])
    if dtype not in NATIVE_FLOATS or max(q.shape[3], v.shape[3]) > MAX_DEPTH or not (q.size and v.size):
        return None
    if mask is not None:
        mask = np.broadcast_to(_with_dense_rows(mask, k.shape[2]), (*shape[:3], k.shape[2]))
    result = empty([shape[order.index(axis)] for axis in range(4)], dtype)
    arrays = (q, k, v, mask, result.transpose(order))
    table, statistics_shape, cycles = _plan(dtype, q.shape, v.shape, causal, *_strides(*arrays))
    rest = (empty(statistics_shape, dtype), scale, chance, 1 / (1 - chance) if chance < 1 else 0.0, seed)
    if shape[2] <= _FEW_QUERIES and not chance and q.strides[3] == k.strides[3] == v.strides[3] == dtype.itemsize:
        attend_singly[dtype](statistics_shape[0] * shape[2], 2 * cycles, table, *arrays, *rest[:2])
    else:
        attend[dtype](statistics_shape[0], 2 * cycles, table, *arrays, *rest)
    return result, (arrays, order, causal, rest)


def _backward(gradient: np.ndarray, targets: Sequence[np.ndarray], mask_needs: Any, kept: Any) -> np.ndarray | None:
    """Fills `targets`, and returns the mask's gradient."""
    arrays, order, causal, rest = kept
    q, _, v, mask, _ = arrays
    arrays = (*arrays, gradient.transpose(order), *targets)
    table, _, cycles = _plan(q.dtype, q.shape, v.shape, causal, *_strides(*arrays))
    for_mask = zeros(mask.shape, q.dtype) if mask_needs else None
    attend_backward[q.dtype](v.shape[0] * v.shape[1], 5 * cycles, table, *arrays, for_mask, *rest)
    return for_mask


class Attention:
    reads: tuple[int | str, ...] = (0, 1, 2, 3, "result")

    def forward(self, needs: Sequence[Any], /, *arguments: Any) -> tuple[Any, Any] | None:
        q, k, v, mask, order, settings = arguments
        outcome = _forward([x.transpose(order) for x in (q, k, v)], mask, order, settings)
        return outcome and (outcome[0], (outcome[1], order, (q.shape, k.shape, v.shape)))

    def backward(self, gradient: Any, needs: Sequence[Any], kept: Any, /) -> Sequence[Any]:
        kept, order, shapes = kept
        targets = [empty(shape, gradient.dtype) for shape in shapes]
        return *targets, _backward(gradient, [target.transpose(order) for target in targets], needs[3], kept)


def _unpacked(packed: np.ndarray, heads: int, order: _Shape) -> list[np.ndarray]:
    parts = packed.reshape(*packed.shape[:2], 3, heads, packed.shape[2] // (3 * heads))
    return [parts[:, :, part].transpose(order) for part in range(3)]


class PackedAttention:
    """The gradients of queries, keys and values are written side by side, where the projection needs them."""

    reads: tuple[int | str, ...] = (0, 1, "result")

    def forward(self, needs: Sequence[Any], /, *arguments: Any) -> tuple[Any, Any] | None:
        packed, mask, heads, order, settings = arguments
        outcome = _forward(_unpacked(packed, heads, order), mask, order, settings)
        return outcome and (outcome[0].reshape(*packed.shape[:2], -1), (outcome[1], packed.shape, heads, order))

    def backward(self, gradient: Any, needs: Sequence[Any], kept: Any, /) -> Sequence[Any]:
        kept, shape, heads, order = kept
        target = empty(shape, gradient.dtype)
        return target, _backward(
            gradient.reshape(*shape[:2], heads, -1), _unpacked(target, heads, order), needs[1], kept
        )


KERNELS: dict[str, Fused] = {"attention": Attention(), "packed_attention": PackedAttention()}
