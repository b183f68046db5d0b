"""The cosine similarity and the Euclidean distance of pairs of vectors: one pass forward and one back."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from distnn_kernels.cpu.jit import LANES, Doubles, Pointer, kernel
from distnn_kernels.cpu.jit.simd import lanes_below, load, splat, store, sum_lanes, to_double
from distnn_kernels.cpu.mapping import contiguous
from distnn_kernels.cpu.memory import empty
from distnn_kernels.cpu.precision import NATIVE_FLOATS
from distnn_kernels.formula import where
from distnn_kernels.fusion import Fused


@kernel
def _cosines(
    start: int, stop: int, result: Pointer, slopes: Doubles, first: Pointer, second: Pointer, width: int, eps: float
) -> None:
    """Both gradients of a row are linear in its two vectors. Its three `slopes` are the coefficients of the first
    vector in its own gradient, of the other vector in either gradient, and of the second vector in its own.
    """
    for row in range(start, stop):
        products = first_squares = second_squares = to_double(splat(first, 0))
        for column in range(0, width, LANES):
            a = to_double(load(first + (row * width + column), width - column))
            b = to_double(load(second + (row * width + column), width - column))
            products, first_squares, second_squares = products + a * b, first_squares + a * a, second_squares + b * b
        first_norm, second_norm = math.sqrt(sum_lanes(first_squares)), math.sqrt(sum_lanes(second_squares))
        first_scale, second_scale = max(first_norm, eps), max(second_norm, eps)
        result[row] = cosine = sum_lanes(products) / (first_scale * second_scale)
        slopes[3 * row] = -cosine / (first_scale * first_norm) if first_norm else 0.0
        slopes[3 * row + 1] = 1 / (first_scale * second_scale)
        slopes[3 * row + 2] = -cosine / (second_scale * second_norm) if second_norm else 0.0


@kernel
def _cosine_gradient(
    start: int, stop: int, target: Pointer, upstream: Pointer, slopes: Doubles, which: int, own: Pointer,
    other: Pointer, width: int,
) -> None:  # fmt: skip
    for row in range(start, stop):
        of_own = splat(own, upstream[row] * slopes[3 * row + 2 * which])
        of_other = splat(own, upstream[row] * slopes[3 * row + 1])
        for column in range(0, width, LANES):
            place, left = row * width + column, width - column
            store(target + place, of_own * load(own + place, left) + of_other * load(other + place, left), left)


@kernel
def _distances(start: int, stop: int, result: Pointer, first: Pointer, second: Pointer, width: int, eps: float) -> None:
    for row in range(start, stop):
        squares = to_double(splat(first, 0))
        for column in range(0, width, LANES):
            place, left = row * width + column, width - column
            gap = to_double(where(lanes_below(left), load(first + place, left) - load(second + place, left) + eps, 0))
            squares += gap * gap
        result[row] = math.sqrt(sum_lanes(squares))


@kernel
def _distance_gradient(
    start: int, stop: int, target: Pointer, upstream: Pointer, sign: float, distances: Pointer, first: Pointer,
    second: Pointer, width: int, eps: float,
) -> None:  # fmt: skip
    for row in range(start, stop):
        slope = splat(first, sign * upstream[row] / distances[row] if distances[row] else 0.0)
        for column in range(0, width, LANES):
            place, left = row * width + column, width - column
            store(target + place, slope * (load(first + place, left) - load(second + place, left) + eps), left)


class CosineSimilarity:
    reads: tuple[int | str, ...] = (0, 1)

    def forward(self, needs: Sequence[Any], /, *arguments: Any) -> tuple[Any, Any] | None:
        first, second, axis, eps = arguments
        if first.dtype not in NATIVE_FLOATS or not first.ndim:
            return None
        moves = axis != first.ndim - 1
        pair = [contiguous(np.moveaxis(x, axis, -1) if moves else x) for x in (first, second)]
        result = empty(pair[0].shape[:-1], first.dtype)
        slopes = empty((3 * result.size,), np.dtype(np.float64))
        _cosines[first.dtype](
            result.size, first.size // 2 + 80 * result.size, result, slopes, *pair, first.shape[axis], eps
        )
        return result, (pair, slopes, axis if moves else None)

    def backward(self, gradient: Any, needs: Sequence[Any], kept: Any, /) -> Sequence[Any]:
        (pair, slopes, axis), upstream = kept, contiguous(gradient)
        grads: list[Any] = [None, None]
        for which in (which for which in (0, 1) if needs[which]):
            target = empty(pair[0].shape, gradient.dtype)
            arguments = (target, upstream, slopes, which, pair[which], pair[1 - which], target.shape[-1])
            _cosine_gradient[gradient.dtype](gradient.size, target.size // 4, *arguments)
            grads[which] = target if axis is None else np.moveaxis(target, -1, axis)
        return grads


class PairwiseDistance:
    reads: tuple[int | str, ...] = (0, 1)

    def forward(self, needs: Sequence[Any], /, *arguments: Any) -> tuple[Any, Any] | None:
        first, second, p, eps = arguments
        dtype, shape = first.dtype, first.shape
        if p != 2 or dtype not in NATIVE_FLOATS or not shape or (second.dtype, second.shape) != (dtype, shape):
            return None
        result, operands = empty(shape[:-1], dtype), (contiguous(first), contiguous(second), shape[-1], eps)
        _distances[dtype](result.size, first.size // 4 + 30 * result.size, result, *operands)
        return result.copy(), (result, *operands)

    def backward(self, gradient: Any, needs: Sequence[Any], kept: Any, /) -> Sequence[Any]:
        grads = [need and empty(kept[1].shape, gradient.dtype) for need in needs[:2]]
        for target, sign in zip(grads, (1.0, -1.0)):
            if target is not None:
                _distance_gradient[target.dtype](
                    gradient.size, target.size // 4, target, contiguous(gradient), sign, *kept
                )
        return grads


KERNELS: dict[str, Fused] = {"cosine_similarity": CosineSimilarity(), "pairwise_distance": PairwiseDistance()}
