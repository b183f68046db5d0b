"""The sum of an elementwise loss, without an array of its elements. Each gradient is one elementwise kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from distnn_kernels.cpu.jit import LANES, Doubles, Pointer, Slots, Value, emitted, kernel
from distnn_kernels.cpu.jit.simd import lanes_below, sum_lanes
from distnn_kernels.cpu.jit.values import FLOAT64, Variable, loop, when
from distnn_kernels.cpu.mapping import contiguous, copy, elementwise
from distnn_kernels.cpu.precision import NATIVE_FLOATS
from distnn_kernels.formula import Formula, describe, where
from distnn_kernels.fusion import Fused
from distnn_kernels.layout import ceil_div, is_dense

_PIECE = 1 << 12  # elements; pieces do not depend on the number of threads, so neither does the sum
_ELEMENT_CYCLES = 0.5


@functools.cache
def _summing_kernel(formula: Formula, kinds: tuple[type, ...], dtype: np.dtype) -> Callable[..., None]:
    @emitted
    def piece_sum(operands: Pointer, first: Value, count: Value) -> Value:
        words = [operands[index] for index in range(len(kinds))]

        def terms(offset: Value, left: Value | None) -> Value:
            values = [
                word.view(FLOAT64).to(dtype).splat(LANES)
                if kind is float
                else (Pointer.at(word, dtype) + (first + offset)).load(LANES, left)
                for word, kind in zip(words, kinds)
            ]
            return formula(*values).to(FLOAT64)

        total, whole = Variable(count.constant(0, FLOAT64, LANES)), count & -LANES
        with loop(whole, step=LANES) as offset:
            total.set(total.get() + terms(offset, None))
        with when(whole < count):
            total.set(total.get() + where(lanes_below(count - whole), terms(whole, count - whole), 0))
        return sum_lanes(total.get())

    def sum_pieces(start: int, stop: int, sums: Doubles, operands: Slots, size: int) -> None:
        for piece in range(start, stop):
            sums[piece] = piece_sum(operands, piece * _PIECE, min(_PIECE, size - piece * _PIECE))

    return kernel(sum_pieces, repr((describe(formula, len(kinds)), kinds, dtype)))[dtype]


class TotalLoss:
    reads: tuple[int | str, ...] = (0, 1, 2, 3)

    def forward(self, needs: Sequence[Any], /, *arguments: Any) -> tuple[Any, Any] | None:
        first, *others, loss, reduction = arguments
        dtype, shape = first.dtype, first.shape
        if dtype not in NATIVE_FLOATS or not first.size:
            return None
        if not first.flags.c_contiguous and not is_dense(shape, first.strides, dtype.itemsize):
            first = contiguous(first)
        operands = [first]
        for other in others:
            if type(other) is np.ndarray:
                if other.shape != shape or other.dtype != dtype:
                    return None
                alike = other.strides == first.strides or (other.flags.c_contiguous and first.flags.c_contiguous)
                operands.append(other if alike else copy(other, None, first.strides))
            elif other is not None:
                operands.append(float(other))
        sums, divisor = np.empty(ceil_div(first.size, _PIECE)), first.size if reduction == "mean" else 1
        run = _summing_kernel(loss.formula, tuple(map(type, operands)), dtype)
        run(len(sums), int(first.size * _ELEMENT_CYCLES), sums, tuple(operands), first.size)
        return np.array(sum(sums.tolist()) / divisor, dtype), (loss, operands, divisor)

    def backward(self, gradient: Any, needs: Sequence[Any], kept: Any, /) -> Sequence[Any]:
        loss, operands, divisor = kept
        values, dtype = (gradient.item() / divisor, None, *operands), gradient.dtype
        return [
            need and elementwise(formula, dtype, [values[index] for index in uses], dtype)
            for need, (formula, uses) in zip(needs, loss.gradients)
        ]


KERNELS: dict[str, Fused] = {"total_loss": TotalLoss()}
