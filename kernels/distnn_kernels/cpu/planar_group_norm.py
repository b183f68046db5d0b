"""Group norm of a contiguous array, where each group is one run of memory and leaves it once in each direction."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from distnn_kernels.cpu.arrangement import wide_vector
from distnn_kernels.cpu.centred_sums import map_run, mean_and_scale, parameter_gradients, product_sums
from distnn_kernels.cpu.jit import Bytes, Doubles, Pointer, kernel
from distnn_kernels.cpu.jit.memory_access import register_dtype
from distnn_kernels.cpu.jit.simd import null
from distnn_kernels.cpu.jit.values import FLOAT64
from distnn_kernels.cpu.mapping import contiguous
from distnn_kernels.cpu.memory import empty
from distnn_kernels.cpu.runs import rounded, wide_pointer

_PLANE_CYCLES = 30


@kernel
def _normalize_groups(
    start: int, stop: int, target: Pointer, facts: Doubles, x: Pointer, weight: Bytes, bias: Bytes, groups: int,
    members: int, pixels: int, eps: float,
) -> None:  # fmt: skip
    """An item is one group of one sample. Its `facts` are its mean and its scale."""
    weights, biases = wide_pointer(weight, x), wide_pointer(bias, x)
    for item in range(start, stop):
        mean, scale = mean_and_scale(x + item * members * pixels, members * pixels, eps)
        facts[2 * item], facts[2 * item + 1] = mean, scale
        centre, first = rounded(x, mean), item % groups * members
        for member in range(members):
            slope = scale * weights[first + member] if weights else scale
            offset = (centre - mean) * slope + (biases[first + member] if biases else 0.0)
            map_run(target, x, null(x), (item * members + member) * pixels, pixels, centre, slope, offset, 0.0)


@kernel
def _group_gradients(
    start: int, stop: int, target: Pointer, partials: Bytes, upstream: Pointer, x: Pointer, weight: Bytes,
    facts: Doubles, groups: int, members: int, pixels: int,
) -> None:  # fmt: skip
    """`partials` is (batch, 2, channels): each sample's part of the gradients of the weight and of the bias."""
    weights, channels = wide_pointer(weight, x), groups * members
    for item in range(start, stop):
        mean, scale, first = facts[2 * item], facts[2 * item + 1], item % groups * members
        sums = wide_pointer(partials, x) + (item // groups * 2 * channels + first)
        centre, share, slope, offset = rounded(x, mean), -scale / (members * pixels), 0.0, 0.0
        for member in range(members):
            at = (item * members + member) * pixels
            total, product = product_sums(x + at, upstream + at, centre, pixels, 1, 0)
            along_standard = (product + total * (centre - mean)) * scale
            sums[member], sums[channels + member] = along_standard, total
            factor = share * weights[first + member] if weights else share
            slope += factor * scale * along_standard
            offset += factor * total
        offset += (centre - mean) * slope
        for member in range(members if target else 0):
            gain = scale * weights[first + member] if weights else scale
            map_run(target, x, upstream, (item * members + member) * pixels, pixels, centre, slope, offset, gain)


class PlanarGroupNorm:
    """One call, from its forward pass to its backward pass."""

    def __init__(self, x: np.ndarray, weight: Any, bias: Any, groups: int, eps: float) -> None:
        batch, channels, *space = x.shape
        self._x, self._wide, self._eps = contiguous(x), register_dtype(x.dtype), eps
        self._weight, self._bias = wide_vector(weight, self._wide), wide_vector(bias, self._wide)
        self._job = batch * groups, x.size // 2 + batch * channels * _PLANE_CYCLES
        self._sizes = groups, channels // groups, prod(space)
        self._facts = empty((batch, groups, 2), FLOAT64)

    def result(self) -> np.ndarray:
        x, target = self._x, empty(self._x.shape, self._x.dtype)
        arrays = target, self._facts, x, self._weight, self._bias
        _normalize_groups[x.dtype](*self._job, *arrays, *self._sizes, self._eps)
        return target

    def gradients(self, upstream: np.ndarray, needs: Sequence[Any]) -> tuple[Any, ...]:
        x = self._x
        target, partials = empty(x.shape, x.dtype) if needs[0] else None, empty((len(x), 2, x.shape[1]), self._wide)
        arrays = target, partials, contiguous(upstream), x, self._weight, self._facts
        _group_gradients[x.dtype](*self._job, *arrays, *self._sizes)
        return (target, *parameter_gradients(partials)) if needs[1] or needs[2] else (target,)
