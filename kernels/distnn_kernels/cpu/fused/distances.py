"""Manhattan and Euclidean distances between all pairs of points, without an array of their differences."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from distnn_kernels.cpu.jit import LANES, Pointer, Value, emitted, kernel
from distnn_kernels.cpu.jit.simd import load, splat, store
from distnn_kernels.cpu.mapping import contiguous, elementwise
from distnn_kernels.cpu.memory import empty
from distnn_kernels.cpu.precision import NATIVE_FLOATS
from distnn_kernels.formula import where
from distnn_kernels.fusion import Fused


@emitted
def _plus_gap(total: Value, gap: Value, squares: Value) -> Value:
    return total + where(squares != 0, gap * gap, gap.abs())


@emitted
def _finished(total: Value, squares: Value) -> Value:
    return where(squares != 0, total.sqrt(), total)


@kernel
def _distances(
    start: int, stop: int, target: Pointer, points: Pointer, others: Pointer,
    count: int, other_count: int, width: int, squares: bool,
) -> None:  # fmt: skip
    """points[batch, count, width] and others[batch, width, other_count]. An item is a point."""
    for item in range(start, stop):
        point, columns = points + item * width, others + item // count * width * other_count
        for first in range(0, other_count, 2 * LANES):
            left = other_count - first
            a = b = splat(target, 0)
            for axis in range(width):
                here = columns + (axis * other_count + first)
                a = _plus_gap(a, load(here, left) - point[axis], squares)
                b = _plus_gap(b, load(here + LANES, left - LANES) - point[axis], squares)
            store(target + (item * other_count + first), _finished(a, squares), left)
            store(target + (item * other_count + first + LANES), _finished(b, squares), left - LANES)


@kernel
def _pulls(
    start: int, stop: int, target: Pointer, weights: Pointer, points: Pointer, others: Pointer,
    count: int, other_count: int, width: int, squares: bool,
) -> None:  # fmt: skip
    """For each point, the weighted sum of its gaps to others[batch, other_count, width], or of their signs."""
    for item in range(start, stop):
        row, rows = weights + item * other_count, others + item // count * other_count * width
        for first in range(0, width, LANES):
            point, total = load(points + (item * width + first), width - first), splat(target, 0)
            for other in range(other_count):
                gap, weight = point - load(rows + (other * width + first), width - first), splat(row, row[other])
                total += gap * weight if squares else where(gap > 0, weight, where(gap < 0, -weight, 0))
            store(target + (item * width + first), total, width - first)


def _over_distance(grad: Any, distance: Any) -> Any:
    return where(distance == 0, 0, grad / distance)


def _pulled(weights: np.ndarray, points: np.ndarray, others: np.ndarray, squares: bool) -> np.ndarray:
    target, sizes = empty(points.shape, points.dtype), (*weights.shape[-2:], points.shape[-1])
    arrays = map(contiguous, (weights, points, others))
    _pulls[points.dtype](prod(points.shape[:-1]), points.size * sizes[1] // 4, target, *arrays, *sizes, squares)
    return target


class Distances:
    reads: tuple[int | str, ...] = (0, 1, "result")

    def forward(self, needs: Sequence[Any], /, *arguments: Any) -> tuple[Any, Any] | None:
        x1, x2, p = arguments
        if p not in (1, 2) or x1.dtype not in NATIVE_FLOATS:
            return None
        sizes = x1.shape[-2], *x2.shape[-2:]
        target, arrays = empty((*x1.shape[:-1], sizes[1]), x1.dtype), (contiguous(x1), contiguous(x2.mT))
        _distances[x1.dtype](prod(x1.shape[:-1]), x1.size * sizes[1] // 8, target, *arrays, *sizes, p == 2)
        return target, (x1, x2, target, p == 2)

    def backward(self, gradient: Any, needs: Sequence[Any], kept: Any, /) -> Sequence[Any]:
        x1, x2, distances, squares = kept
        weights = elementwise(_over_distance, x1.dtype, (gradient, distances), x1.dtype) if squares else gradient
        return (
            _pulled(weights, x1, x2, squares) if needs[0] else None,
            _pulled(weights.mT, x2, x1, squares) if needs[1] else None,
        )


KERNELS: dict[str, Fused] = {"cdist": Distances()}
