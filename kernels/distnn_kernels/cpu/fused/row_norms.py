"""Layer norm, RMS norm and scaling to unit length. Each row leaves memory once forward and once backward."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from distnn_kernels.cpu.arrangement import arrangement, laid_out
from distnn_kernels.cpu.centred_sums import (
    mean_and_scale,
    parameter_gradients,
    product_sums,
    square_sums,
    weighted_sums,
)
from distnn_kernels.cpu.jit import LANES, Bytes, Doubles, Pointer, Value, emitted, inline, kernel
from distnn_kernels.cpu.jit.memory_access import register_dtype
from distnn_kernels.cpu.jit.simd import clear, scratch, splat
from distnn_kernels.cpu.jit.values import FLOAT64
from distnn_kernels.cpu.memory import empty
from distnn_kernels.cpu.runs import accumulate, optional, rounded, rows_together, vectors, wide_pointer
from distnn_kernels.fusion import Fused
from distnn_kernels.layout import ceil_div

_STANDARD, _ROOT_MEAN_SQUARE, _UNIT_LENGTH = range(3)
# A row standardises to (x - centre) * scale + shift. Each element's square counts towards the scale by `share`.
_CENTRE, _SCALE, _SHIFT, _SHARE, _FACTS = range(5)
_ROW_CYCLES = 60
_TERM_BYTES = 2 * 8 * LANES


@emitted
def _whole_vectors(size: Any) -> Any:
    """Partial sums are padded: loading part of a vector that was just stored is slow."""
    return (size + (LANES - 1)) & -LANES


@inline
def _measure(fact: Doubles, x: Pointer, size: int, kind: int, eps: float) -> None:
    mean, share = 0.0, 1 / size
    if kind == _STANDARD:
        mean, scale = mean_and_scale(x, size, eps)
    else:
        squares = square_sums(x, 0.0, size, 1, 0)[1]
        if kind == _ROOT_MEAN_SQUARE:
            scale = 1 / math.sqrt(squares * share + eps)
        else:
            length = math.sqrt(squares)
            scale, share = (1 / eps, 0.0) if length < eps else (1 / length, 1.0)
    centre = rounded(x, mean)
    fact[_CENTRE], fact[_SCALE], fact[_SHARE] = centre, scale, share
    fact[_SHIFT] = (centre - mean) * scale if mean else 0.0


def _standardizer(x: Pointer, fact: Pointer) -> Callable[[Value, Value | None], Value]:
    centre, scale, shift = (splat(x, fact[index]) for index in (_CENTRE, _SCALE, _SHIFT))
    return lambda at, count: ((x + at).load(LANES, count) - centre).multiply_add(scale, shift)


@emitted
def _write_row(target: Pointer, x: Pointer, weight: Pointer, bias: Pointer, fact: Pointer, size: Value) -> None:
    standard_at = _standardizer(x, fact)
    for weights in optional(weight):
        for biases in optional(bias):
            for at, count in vectors(size):
                value = standard_at(at, count)
                if weights is not None:
                    value *= (weights + at).load(LANES, count)
                if biases is not None:
                    value += (biases + at).load(LANES, count)
                (target + at).store(value, count)


@kernel
def _normalize_rows(
    start: int, stop: int, target: Pointer, facts: Doubles, x: Pointer, weight: Bytes, bias: Bytes, size: int,
    kind: int, eps: float,
) -> None:  # fmt: skip
    weights, biases, together = wide_pointer(weight, x), wide_pointer(bias, x), rows_together(size)
    for first in range(start, stop, together):
        last = min(first + together, stop)
        for row in range(first, last):
            _measure(facts + row * _FACTS, x + row * size, size, kind, eps)
        for row in range(first, last):
            _write_row(target + row * size, x + row * size, weights, biases, facts + row * _FACTS, size)


@emitted
def _write_row_gradient(
    target: Pointer, partials: Pointer, upstream: Pointer, x: Pointer, weight: Pointer, fact: Pointer, terms: Pointer,
    size: Value,
) -> None:  # fmt: skip
    standard_at, scale = _standardizer(x, fact), splat(x, fact[_SCALE])
    slope, offset = splat(x, terms[0]), splat(x, terms[1])
    for sums in optional(partials):
        for weights in optional(weight):
            for at, count in vectors(size):
                grad, standard = (upstream + at).load(LANES, count), standard_at(at, count)
                if sums is not None:
                    accumulate(sums + at, grad * standard, None)
                    accumulate(sums + (at + _whole_vectors(size)), grad, None)
                if weights is not None:
                    grad *= (weights + at).load(LANES, count)
                (target + at).store(grad.multiply_add(scale, standard.multiply_add(slope, offset)), count)


@kernel
def _row_gradients(
    start: int, stop: int, target: Pointer, partials: Bytes, upstream: Pointer, x: Pointer, weight: Bytes,
    facts: Doubles, size: int, kind: int, rows: int, block: int,
) -> None:  # fmt: skip
    """An item is `block` rows. `partials`, if given, is (items, 2, *): their part of the parameters' gradients."""
    weights, sums = wide_pointer(weight, x), wide_pointer(partials, x)
    terms, together = scratch(facts, _TERM_BYTES), rows_together(size)
    for item in range(start, stop):
        if partials:
            sums = wide_pointer(partials, x) + item * 2 * _whole_vectors(size)
            clear(sums, 2 * _whole_vectors(size))
        end = min(item * block + block, rows)
        for first in range(item * block, end, together):
            last = min(first + together, end)
            for row in range(first, last):
                at, fact, own = row * size, facts + row * _FACTS, terms + 2 * (row - first)
                if weights:
                    total, product = weighted_sums(x + at, upstream + at, weights, fact[_CENTRE], size)
                else:
                    total, product = product_sums(x + at, upstream + at, fact[_CENTRE], size, 1, 0)
                factor = -fact[_SHARE] * fact[_SCALE]
                own[0] = factor * (product * fact[_SCALE] + total * fact[_SHIFT])
                own[1] = factor * total if kind == _STANDARD else 0.0
            for row in range(first, last):
                at, fact, own = row * size, facts + row * _FACTS, terms + 2 * (row - first)
                _write_row_gradient(target + at, sums, upstream + at, x + at, weights, fact, own, size)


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
        partials = empty((blocks, 2, _whole_vectors(size)), register_dtype(dtype)) if any(needs[1:]) else None
        target = empty(x.shape, dtype, strides)
        gradient = laid_out(gradient, strides, dtype)
        _row_gradients[dtype](
            blocks, 2 * cycles, target, partials, gradient, x, weight, facts, size, self._kind, rows, block
        )
        if partials is None:
            return (target,)
        shape = x.shape[-len(row_strides) :]
        return target, *[np.ndarray(shape, sums.dtype, sums, 0, row_strides) for sums in parameter_gradients(partials)]


KERNELS: dict[str, Fused] = {
    "layer_norm": _RowNorm(_STANDARD, 2),
    "rms_norm": _RowNorm(_ROOT_MEAN_SQUARE, 1),
    "unit_length": _RowNorm(_UNIT_LENGTH, 0),
}
