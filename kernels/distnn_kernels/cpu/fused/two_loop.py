"""The two-loop recursion of L-BFGS, for vectors so short that its hundreds of ops would be mostly Python."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distnn_kernels.cpu.array_lists import data_of
from distnn_kernels.cpu.fused.weight_norms import dot
from distnn_kernels.cpu.jit import LANES, Doubles, Longs, Pointer, inline, kernel
from distnn_kernels.cpu.jit.simd import load, splat, store
from distnn_kernels.cpu.mapping import copy
from distnn_kernels.cpu.precision import NATIVE_FLOATS
from distnn_kernels.fusion import Fused

_LONGEST = 1 << 17  # this kernel is serial; a longer vector gains more from the threads of separate ops


@inline
def _add_multiple(vector: Pointer, other: Pointer, multiple: float, size: int) -> None:
    factor = splat(vector, multiple)
    for index in range(0, size, LANES):
        left = size - index
        store(vector + index, load(vector + index, left) + factor * load(other + index, left), left)


@kernel
def _two_loops(
    start: int, stop: int, vector: Pointer, size: int, diagonal: float, inverses: Doubles, weights: Doubles,
    history: Longs, count: int,
) -> None:  # fmt: skip
    for age in range(count - 1, -1, -1):
        weights[age] = dot(data_of(history[age], vector), vector, size) * inverses[age]
        _add_multiple(vector, data_of(history[count + age], vector), -weights[age], size)
    for index in range(size):
        vector[index] *= diagonal
    for age in range(count):
        correction = dot(data_of(history[count + age], vector), vector, size) * inverses[age]
        _add_multiple(vector, data_of(history[age], vector), weights[age] - correction, size)


class TwoLoop:
    reads: tuple[int | str, ...] = ()

    def forward(self, needs: Sequence[Any], /, *arguments: Any) -> tuple[Any, Any] | None:
        vector, diagonal, inverses, *history = arguments
        count, dtype = len(inverses), vector.dtype
        if any(needs) or dtype not in NATIVE_FLOATS or vector.size > _LONGEST or len(history) != 2 * count:
            return None
        result = copy(vector)
        layout = (result.shape, result.strides, dtype)
        if any((x.shape, x.strides, x.dtype) != layout for x in history):
            return None
        table, inverses = np.fromiter(history, object, len(history)), np.array(inverses, np.float64)
        _two_loops[dtype](1, 0, result, result.size, diagonal, inverses, np.empty(count), table, count)
        return result, None

    def backward(self, gradient: Any, needs: Sequence[Any], kept: Any, /) -> Sequence[Any]:
        raise AssertionError("forward declines whenever a gradient is wanted")


KERNELS: dict[str, Fused] = {"two_loop": TwoLoop()}
