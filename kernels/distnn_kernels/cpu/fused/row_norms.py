"""Layer norm, RMS norm and scaling to unit length. Each row leaves memory once forward and once backward."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from distnn_kernels.cpu.arrangement import arrangement, laid_out
from distnn_kernels.cpu.centred_sums import has_cancelled, mean_and_variance, rounded, run_sums, wide_pointer
from distnn_kernels.cpu.jit import LANES, Bytes, Doubles, Pointer, kernel
from distnn_kernels.cpu.jit.memory_access import register_dtype
from distnn_kernels.cpu.jit.simd import clear, load, null, splat, store
from distnn_kernels.cpu.jit.values import FLOAT64
from distnn_kernels.cpu.memory import empty
from distnn_kernels.cpu.reduction import reduce
from distnn_kernels.fusion import Fused
from distnn_kernels.layout import ceil_div

_STANDARD, _ROOT_MEAN_SQUARE, _UNIT_LENGTH = range(3)
# What backward needs of a row: its mean, its scale, and how much each element's square counts towards that scale.
_MEAN, _SCALE, _SHARE, _FACTS = range(4)
_ROW_CYCLES = 60


@kernel
def _normalize_rows(
    start: int, stop: int, target: Pointer, facts: Doubles, x: Pointer, weight: Bytes, bias: Bytes, size: int,
    kind: int, eps: float,
) -> None:  # fmt: skip
    weights, biases = wide_pointer(weight, x), wide_pointer(bias, x)
    for row in range(start, stop):
        source, out, share = x + row * size, target + row * size, 1 / size
        total, squares = run_sums(source, null(x), null(weights), 0.0, size, 1, 0)
        mean, variance = mean_and_variance(total if kind == _STANDARD else 0.0, squares, share)
        if kind == _STANDARD and has_cancelled(mean, variance + eps):
            centre = rounded(x, mean)
            total, squares = run_sums(source, null(x), null(weights), centre, size, 1, 0)
            mean, variance = mean_and_variance(total, squares, share)
            mean += centre
        if kind == _UNIT_LENGTH:
            length = math.sqrt(squares)
            scale, share = (1 / eps, 0.0) if length < eps else (1 / length, 1.0)
        else:
            scale = 1 / math.sqrt(variance + eps)
        fact = facts + row * _FACTS
        fact[_MEAN], fact[_SCALE], fact[_SHARE] = mean, scale, share
        centres, scales, shifts = splat(x, mean), splat(x, scale), splat(x, (rounded(x, mean) - mean) * scale)
        for column in range(0, size, LANES):
            left = size - column
            value = (load(source + column, left) - centres) * scales + shifts
            if weights:
                value *= load(weights + column, left)
            if biases:
                value += load(biases + column, left)
            store(out + column, value, left)


@kernel
def _row_gradients(
    start: int, stop: int, target: Pointer, partials: Bytes, upstream: Pointer, x: Pointer, weight: Bytes,
    facts: Doubles, size: int, kind: int, rows: int, block: int,
) -> None:  # fmt: skip
    """An item is `block` rows. `partials`, if given, is (items, 2, size): their part of the parameters' gradients."""
    weights = wide_pointer(weight, x)
    for item in range(start, stop):
        weight_sums = wide_pointer(partials, x) + item * 2 * size
        if partials:
            clear(weight_sums, 2 * size)
        for row in range(item * block, min(item * block + block, rows)):
            first, fact = row * size, facts + row * _FACTS
            centre, scale = rounded(x, fact[_MEAN]), fact[_SCALE]
            shift = (centre - fact[_MEAN]) * scale
            total, product = run_sums(x + first, upstream + first, weights, centre, size, 1, 0)
            slopes = splat(x, -(product * scale + total * shift) * fact[_SHARE] * scale)
            offsets = splat(x, -total * fact[_SHARE] * scale if kind == _STANDARD else 0.0)
            centres, scales, shifts = splat(x, centre), splat(x, scale), splat(x, shift)
            for column in range(0, size, LANES):
                at, left = first + column, size - column
                grad, standard = load(upstream + at, left), (load(x + at, left) - centres) * scales + shifts
                if partials:
                    sums = weight_sums + column
                    store(sums, load(sums, left) + grad * standard, left)
                    store(sums + size, load(sums + size, left) + grad, left)
                if weights:
                    grad *= load(weights + column, left)
                if target:
                    store(target + at, grad * scales + (standard * slopes + offsets), left)


class _RowNorm:
    def __init__(self, kind: int, parameter_count: int) -> None:
        """The arguments are the input, that many of weight and bias, the axes, and epsilon."""
        self._kind, self._absent = kind, (None,) * (2 - parameter_count)
        self.reads: tuple[int | str, ...] = (0, 1)

    def forward(self, needs: Sequence[Any], /, *arguments: Any) -> tuple[Any, Any] | None:
        x, *parameters, axes, eps = arguments
        if not x.size or not axes:
            return None
        dtype, wide = x.dtype, register_dtype(x.dtype)
        strides, rows, size, _ = arrangement(x.shape, x.strides, x.itemsize, axes, True)
        row_strides = tuple([strides[axis] * wide.itemsize // x.itemsize for axis in axes])
        weight, bias = [
            part if part is None else laid_out(part, row_strides, wide) for part in (*parameters, *self._absent)
        ]
        x, result, facts = laid_out(x, strides, dtype), empty(x.shape, dtype, strides), empty((rows, _FACTS), FLOAT64)
        cycles = x.size // 2 + rows * _ROW_CYCLES
        _normalize_rows[dtype](rows, cycles, result, facts, x, weight, bias, size, self._kind, eps)
        return result, (x, weight, facts, strides, row_strides, size, cycles)

    def backward(self, gradient: Any, needs: Sequence[Any], kept: Any, /) -> Sequence[Any]:
        x, weight, facts, strides, row_strides, size, cycles = kept
        dtype, rows = x.dtype, len(facts)
        block = min(max(rows // 32, 16), 128)
        blocks = ceil_div(rows, block)
        partials = empty((blocks, 2, size), register_dtype(dtype)) if any(needs[1:]) else None
        target = empty(x.shape, dtype, strides) if needs[0] else None
        gradient = laid_out(gradient, strides, dtype)
        _row_gradients[dtype](
            blocks, 2 * cycles, target, partials, gradient, x, weight, facts, size, self._kind, rows, block
        )
        if partials is None:
            return (target,)
        sums, shape = reduce(partials, "sum", (0,)) if blocks > 1 else partials, x.shape[-len(row_strides) :]
        return target, *[np.ndarray(shape, sums.dtype, sums, first, row_strides) for first in (0, size * sums.itemsize)]


KERNELS: dict[str, Fused] = {
    "layer_norm": _RowNorm(_STANDARD, 2),
    "rms_norm": _RowNorm(_ROOT_MEAN_SQUARE, 1),
    "unit_length": _RowNorm(_UNIT_LENGTH, 0),
}
