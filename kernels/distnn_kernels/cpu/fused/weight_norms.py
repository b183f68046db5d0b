"""Weight normalisation of a matrix's rows, and division by an estimate of its largest singular value."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from distnn_kernels.cpu.jit import LANES, Doubles, Pointer, inline, kernel
from distnn_kernels.cpu.jit.simd import load, splat, store, sum_lanes
from distnn_kernels.cpu.mapping import contiguous, elementwise
from distnn_kernels.cpu.memory import empty
from distnn_kernels.cpu.precision import NATIVE_FLOATS
from distnn_kernels.fusion import Fused

_STRETCH = 128 * LANES  # terms summed in their own precision before they join a float64 total


@inline
def dot(a: Pointer, b: Pointer, count: int) -> float:
    total = 0.0
    for first in range(0, count, _STRETCH):
        even = odd = splat(a, 0)
        stop = min(first + _STRETCH, count)
        whole = stop - (stop - first) % (2 * LANES)
        for index in range(first, whole, 2 * LANES):
            even += load(a + index) * load(b + index)
            odd += load(a + index + LANES) * load(b + index + LANES)
        for index in range(whole, stop, LANES):
            even += load(a + index, stop - index) * load(b + index, stop - index)
        total += sum_lanes(even + odd)
    return total


@kernel
def _set_lengths(
    start: int, stop: int, weight: Pointer, norms: Doubles, direction: Pointer, lengths: Pointer, columns: int
) -> None:
    for row in range(start, stop):
        x, out = direction + row * columns, weight + row * columns
        norms[row] = math.sqrt(dot(x, x, columns))
        factor = splat(x, lengths[row] / norms[row])
        for column in range(0, columns, LANES):
            store(out + column, load(x + column, columns - column) * factor, columns - column)


@kernel
def _length_gradients(
    start: int, stop: int, direction_grad: Pointer, lengths_grad: Pointer, gradient: Pointer, norms: Doubles,
    direction: Pointer, lengths: Pointer, columns: int,
) -> None:  # fmt: skip
    for row in range(start, stop):
        x, grad, out = direction + row * columns, gradient + row * columns, direction_grad + row * columns
        along = lengths_grad[row] = dot(grad, x, columns) / norms[row]
        factor, share = splat(x, lengths[row] / norms[row]), splat(x, along / norms[row])
        for column in range(0, columns, LANES):
            left = columns - column
            store(out + column, factor * (load(grad + column, left) - share * load(x + column, left)), left)


def _applies(first: np.ndarray, *others: np.ndarray) -> bool:
    return first.size > 0 and first.dtype in NATIVE_FLOATS and all(other.dtype == first.dtype for other in others)


class WeightNorm:
    reads: tuple[int | str, ...] = (0, 1)

    def forward(self, needs: Sequence[Any], /, *arguments: Any) -> tuple[Any, Any] | None:
        direction, lengths, dim = arguments
        one_each = direction.shape[:1] + (1,) * (direction.ndim - 1)
        if dim != 0 or not direction.ndim or lengths.shape != one_each or not _applies(direction, lengths):
            return None
        rows, weight = len(direction), empty(direction.shape, direction.dtype)
        kept = np.empty(rows), contiguous(direction), contiguous(lengths), direction.size // rows
        _set_lengths[weight.dtype](rows, weight.size // 4, weight, *kept)
        return weight, kept

    def backward(self, gradient: Any, needs: Sequence[Any], kept: Any, /) -> Sequence[Any]:
        results = [empty(x.shape, x.dtype) for x in kept[1:3]]
        _length_gradients[gradient.dtype](len(gradient), gradient.size // 3, *results, contiguous(gradient), *kept)
        return results


@kernel
def _row_dots(start: int, stop: int, dots: Doubles, matrix: Pointer, other: Pointer, step: int, columns: int) -> None:
    for row in range(start, stop):
        dots[row] = dot(matrix + row * columns, other + row * step, columns)


def _dots_of_rows(matrix: np.ndarray, other: np.ndarray) -> np.ndarray:
    """With the rows of another such matrix, or each with the same vector."""
    dots, columns = np.empty(len(matrix)), matrix.size // len(matrix)
    _row_dots[matrix.dtype](len(matrix), matrix.size // 8, dots, matrix, other, columns * (other.ndim > 1), columns)
    return dots


def _divided(x: Any, divisor: Any) -> Any:
    return x / divisor


def _spectral_gradient(grad: Any, left: Any, right: Any, along: Any, value: Any) -> Any:
    return (grad - along * left * right) / value


class SpectralNorm:
    reads: tuple[int | str, ...] = (0, 1, 2)

    def forward(self, needs: Sequence[Any], /, *arguments: Any) -> tuple[Any, Any] | None:
        matrix, left, right = arguments
        if any(needs[1:]) or (left.shape, right.shape) != (matrix.shape[:1], matrix.shape[1:]):
            return None
        if not _applies(matrix, left, right):
            return None
        matrix, left, right = map(contiguous, arguments)
        value = float(np.sum(_dots_of_rows(matrix, right) * left))
        return elementwise(_divided, matrix.dtype, (matrix, value), matrix.dtype), (matrix, left, right, value)

    def backward(self, gradient: Any, needs: Sequence[Any], kept: Any, /) -> Sequence[Any]:
        matrix, left, right, value = kept
        gradient = contiguous(gradient)
        along = float(_dots_of_rows(gradient, matrix).sum()) / value if value else math.nan
        operands = (gradient, left[:, None], right, along, value)
        return (elementwise(_spectral_gradient, matrix.dtype, operands, matrix.dtype),)


KERNELS: dict[str, Fused] = {"weight_norm": WeightNorm(), "spectral_norm": SpectralNorm()}
