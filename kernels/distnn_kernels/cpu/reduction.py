"""Reductions. Float sums accumulate in float64, in an order that does not depend on the number of threads."""

import functools
import math
from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from distnn_kernels.cpu.jit import LANES, Pointer, Value, emitted, kernel
from distnn_kernels.cpu.jit.simd import fold_lanes, lanes_below, load, store
from distnn_kernels.cpu.mapping import copy
from distnn_kernels.cpu.memory import empty
from distnn_kernels.cpu.precision import NATIVE_FLOATS, widened
from distnn_kernels.formula import maximum, minimum, where
from distnn_kernels.layout import axis_order, ceil_div, dense_strides, is_dense

__all__ = ["locate", "reduce"]

_FOLDS: dict[str, tuple[Callable[[Any, Any], Any], float]] = {
    "sum": (lambda a, b: a + b, 0),
    "prod": (lambda a, b: a * b, 1),
    "max": (maximum, -math.inf),
    "min": (minimum, math.inf),
}
_GROUP = 4 * LANES  # four independent accumulators hide the latency of one
_PIECE_ELEMENTS = 1 << 15  # a longer reduction is cut into pieces, for threads and for the cache


@functools.cache
def _kernel(name: str) -> kernel:
    fold, neutral = _FOLDS[name]

    @emitted
    def begin(like: Pointer) -> Value:
        return like.address().constant(neutral, np.float64 if name == "sum" else like.dtype, LANES)

    @emitted
    def combine(total: Value, more: Value) -> Value:
        return fold(total, more.to(total.dtype))

    @emitted
    def across(total: Value) -> Value:
        return fold_lanes(total, fold)

    def reduce_middle(start: int, stop: int, target: Pointer, x: Pointer, length: int, piece: int, inner: int) -> None:
        """x[outer, length, inner] to target[outer, pieces, inner]. An item is one group of columns of one piece."""
        groups, pieces = (inner + _GROUP - 1) // _GROUP, (length + piece - 1) // piece
        place, group = divmod(start, groups)
        outer, part = divmod(place, pieces)
        for _ in range(start, stop):
            count, column = min(piece, length - part * piece), group * _GROUP
            source = x + ((outer * length + part * piece) * inner + column)
            a = b = c = d = begin(x)
            if inner == 1:
                whole = count - count % _GROUP
                for i in range(0, whole, _GROUP):
                    a, b = combine(a, load(source + i)), combine(b, load(source + i + LANES))
                    c, d = combine(c, load(source + i + 2 * LANES)), combine(d, load(source + i + 3 * LANES))
                for i in range(whole, count, LANES):
                    a = where(lanes_below(count - i), combine(a, load(source + i, count - i)), a)
                target[place] = across(combine(combine(a, b), combine(c, d)) if whole else a)
            else:
                left, out = inner - column, target + (place * inner + column)
                for _ in range(count):
                    a = combine(a, load(source, left))
                    if left > LANES:
                        b = combine(b, load(source + LANES, left - LANES))
                    if left > 2 * LANES:
                        c = combine(c, load(source + 2 * LANES, left - 2 * LANES))
                        d = combine(d, load(source + 3 * LANES, left - 3 * LANES))
                    source += inner
                store(out, a, left)
                store(out + LANES, b, left - LANES)
                store(out + 2 * LANES, c, left - 2 * LANES)
                store(out + 3 * LANES, d, left - 3 * LANES)
            group += 1
            if group == groups:
                group, place, part = 0, place + 1, part + 1
                if part == pieces:
                    outer, part = outer + 1, 0

    return kernel(reduce_middle, name)


@functools.lru_cache(4096)
def _plan(name: str, dtype: np.dtype, shape: tuple[int, ...], strides: tuple[int, ...], axes: tuple[int, ...]) -> tuple:
    """(kernel, strides to copy the input to or None, passes). Each pass folds one run of neighbouring axes."""
    order = axis_order(shape, [strides])
    dense = dense_strides(shape, order, dtype.itemsize)
    sizes = list(shape)
    passes: list[list[Any]] = []
    order = [axis for axis in order if shape[axis] != 1]
    stop = len(order)
    while stop:
        start = stop
        while start and order[start - 1] in axes:
            start -= 1
        outer, length, inner = (
            prod(sizes[axis] for axis in run) for run in (order[:start], order[start:stop], order[stop:])
        )
        for axis in order[start:stop]:
            sizes[axis] = 1
        while length > 1:
            piece = max(128, _PIECE_ELEMENTS // inner)
            pieces = ceil_div(length, piece)
            items, cycles = outer * pieces * ceil_div(inner, _GROUP), outer * (length * inner // 6 + 10)
            passes.append([(outer * pieces * inner,), None, items, cycles, length, piece, inner])
            length = pieces
        stop = min(start, stop - 1)
    if passes:
        full_order = [axis for axis in range(len(shape)) if shape[axis] == 1] + order
        kept = [axis for axis in order if axis not in axes]
        passes[-1][:2] = (
            tuple(sizes),
            None if kept == sorted(kept) else dense_strides(sizes, full_order, dtype.itemsize),
        )
    return _kernel(name)[dtype], None if is_dense(shape, strides, dtype.itemsize) else dense, passes


def reduce(x: np.ndarray, name: str, axes: tuple[int, ...]) -> np.ndarray:
    """The "sum", "prod", "max" or "min" over `axes`, which stay, with size one, in a contiguous result."""
    dtype = x.dtype
    if dtype not in NATIVE_FLOATS or not x.size:
        return _other_reduce(x, name, axes)
    run, dense, passes = _plan(name, dtype, x.shape, x.strides, axes)
    if not passes:
        return copy(x)
    if dense:
        x = copy(x, None, dense)
    for shape, strides, items, cycles, length, piece, inner in passes:
        source, x = x, empty(shape, dtype, strides)
        run(items, cycles, x, source, length, piece, inner)
    return copy(x) if strides else x


@widened
def _other_reduce(x: np.ndarray, name: str, axes: tuple[int, ...]) -> np.ndarray:
    if x.dtype in NATIVE_FLOATS and x.size:
        return reduce(x, name, axes)
    fold = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}[name]
    return np.asarray(fold.reduce(x, axes, x.dtype, keepdims=True), order="C")


@widened
def locate(x: np.ndarray, name: str, axis: int) -> np.ndarray:
    """The index of the first "max" or "min" along an axis, which stays with size one. NaN wins."""
    return np.asarray((x.argmax if name == "max" else x.argmin)(axis, keepdims=True), np.int64, order="C")
