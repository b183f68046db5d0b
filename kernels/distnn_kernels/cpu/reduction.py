"""Reductions. Float sums accumulate in float64, in an order that does not depend on the number of threads."""

import functools
import math
import operator
from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np

from distnn_kernels.cpu.jit import LANES, Pointer, Value, emitted, kernel
from distnn_kernels.cpu.jit.simd import fold_lanes, lanes_below, load, splat, store
from distnn_kernels.cpu.jit.values import Variable, when
from distnn_kernels.cpu.mapping import contiguous, copy, copy_into, elementwise
from distnn_kernels.cpu.memory import empty
from distnn_kernels.cpu.precision import NATIVE_FLOATS, widened
from distnn_kernels.formula import Formula, describe, maximum, minimum, where
from distnn_kernels.layout import axis_order, ceil_div, dense_strides, is_dense

__all__ = ["reduce"]

_FOLDS: dict[str, tuple[Callable[[Any, Any], Any], float]] = {
    "sum": (lambda a, b: a + b, 0),
    "prod": (lambda a, b: a * b, 1),
    "max": (maximum, -math.inf),
    "min": (minimum, math.inf),
}
_GROUP = 4 * LANES  # four independent accumulators hide the latency of one
_FEW = 4  # a row this short folds faster an element at a time than across a vector's lanes
_PIECE_ELEMENTS = 1 << 15  # a longer reduction is cut into pieces, for threads and for the cache


def _itself(x: Any, centre: Any) -> Any:
    return x


@functools.cache
def _kernel(name: str, term: Formula) -> kernel:
    fold, neutral = _FOLDS[name]

    @emitted
    def begin(like: Pointer) -> Value:
        return like.address().constant(neutral, np.float64 if name == "sum" else like.dtype, LANES)

    @emitted
    def combine(total: Value, vector: Value, centre: Value) -> Value:
        return fold(total, term(vector, centre).to(total.dtype))

    @emitted
    def merge(a: Value, b: Value) -> Value:
        return fold(a, b)

    @emitted
    def across(total: Value) -> Value:
        return fold_lanes(total, fold)

    @emitted
    def fold_few(row: Pointer, length: Value, centre: Value) -> Value:
        total = Variable(term(row[0], centre).to(begin(row).dtype))
        for column in range(1, _FEW):
            with when(length > column):
                total.set(combine(total.get(), row[column], centre))
        return total.get()

    def reduce_middle(
        start: int, stop: int, target: Pointer, x: Pointer, centres: Pointer,
        length: int, piece: int, inner: int, divisor: float,
    ) -> None:  # fmt: skip
        """x[outer, length, inner] to target[outer, pieces, inner]. An item is one group of columns of one piece."""
        if inner == 1 and length <= _FEW:
            for row in range(start, stop):
                target[row] = fold_few(x + row * length, length, centres[row] if centres else x[0]) / divisor
            return
        if inner == 1 and length <= LANES:
            is_used = lanes_below(length)
            for row in range(start, stop):
                terms = combine(begin(x), load(x + row * length, length), splat(x, centres[row] if centres else 0))
                target[row] = across(where(is_used, terms, begin(x))) / divisor
            return
        groups, pieces = (inner + _GROUP - 1) // _GROUP, (length + piece - 1) // piece
        place, group = divmod(start, groups)
        outer, part = divmod(place, pieces)
        for _ in range(start, stop):
            count, column = min(piece, length - part * piece), group * _GROUP
            source = x + ((outer * length + part * piece) * inner + column)
            a = b = c = d = begin(x)
            if inner == 1:
                whole, centre = count - count % _GROUP, splat(x, centres[outer] if centres else 0)
                for i in range(0, whole, _GROUP):
                    a, b = combine(a, load(source + i), centre), combine(b, load(source + i + LANES), centre)
                    c = combine(c, load(source + i + 2 * LANES), centre)
                    d = combine(d, load(source + i + 3 * LANES), centre)
                for i in range(whole, count, LANES):
                    a = where(lanes_below(count - i), combine(a, load(source + i, count - i), centre), a)
                target[place] = across(merge(merge(a, b), merge(c, d)) if whole else a) / divisor
            else:
                left, out = inner - column, target + (place * inner + column)
                centre_a = centre_b = centre_c = centre_d = splat(x, 0)
                if centres:
                    own = centres + (outer * inner + column)
                    centre_a, centre_b = load(own, left), load(own + LANES, left - LANES)
                    centre_c, centre_d = (
                        load(own + 2 * LANES, left - 2 * LANES),
                        load(own + 3 * LANES, left - 3 * LANES),
                    )
                for _ in range(count):
                    a = combine(a, load(source, left), centre_a)
                    if left > LANES:
                        b = combine(b, load(source + LANES, left - LANES), centre_b)
                    if left > 2 * LANES:
                        c = combine(c, load(source + 2 * LANES, left - 2 * LANES), centre_c)
                        d = combine(d, load(source + 3 * LANES, left - 3 * LANES), centre_d)
                    source += inner
                if divisor != 1:
                    a, b, c, d = a / divisor, b / divisor, c / divisor, d / divisor
                store(out, a, left)
                store(out + LANES, b, left - LANES)
                store(out + 2 * LANES, c, left - 2 * LANES)
                store(out + 3 * LANES, d, left - 3 * LANES)
            group += 1
            if group == groups:
                group, place, part = 0, place + 1, part + 1
                if part == pieces:
                    outer, part = outer + 1, 0

    return kernel(reduce_middle, name + describe(term, 2))


_Shape = tuple[int, ...]


class _Pass(NamedTuple):
    """Folds one run of neighbouring axes, or pieces of it."""

    run: Callable[..., None]
    shape: _Shape
    strides: _Shape | None
    items: int
    cycles: int
    sizes: tuple[int, int, int, float]  # the kernel's last arguments


class _Plan(NamedTuple):
    passes: list[_Pass]
    dense: _Shape | None  # the strides to copy the input to, if it has gaps
    centre_shape: _Shape  # the first pass reads a centre for each of its results
    centre_strides: _Shape


@functools.lru_cache(4096)
def _plan(
    name: str, term: Formula, dtype: np.dtype, shape: _Shape, strides: _Shape, axes: _Shape, divisor: float | None
) -> _Plan:
    full_order = axis_order(shape, [strides])
    dense = None if is_dense(shape, strides, dtype.itemsize) else dense_strides(shape, full_order, dtype.itemsize)
    if name == "mean":
        name, divisor = "sum", prod(shape[axis] for axis in axes)
    sizes, centre_shape, passes = list(shape), shape, list[_Pass]()
    order = [axis for axis in full_order if shape[axis] != 1]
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
        centre_shape = centre_shape if passes else tuple(sizes)
        while length > 1:
            piece = max(128, _PIECE_ELEMENTS // inner)
            pieces, run = ceil_div(length, piece), _kernel(name, _itself if passes else term)[dtype]
            items, cycles = outer * pieces * ceil_div(inner, _GROUP), outer * (length * inner // 6 + 10)
            passes.append(_Pass(run, (outer * pieces * inner,), None, items, cycles, (length, piece, inner, 1.0)))
            length = pieces
        stop = min(start, stop - 1)
    if passes:
        kept = [axis for axis in order if axis not in axes]
        passes[-1] = passes[-1]._replace(
            shape=tuple(sizes),
            strides=None if kept == sorted(kept) else dense_strides(sizes, full_order, dtype.itemsize),
            sizes=(*passes[-1].sizes[:3], 1.0 if divisor is None else float(divisor)),
        )
    return _Plan(passes, dense, centre_shape, dense_strides(centre_shape, full_order, dtype.itemsize))


def reduce(x: np.ndarray, name: str, axes: _Shape) -> np.ndarray:
    """The "sum", "mean", "prod", "max" or "min" over `axes`, which stay, with size one, in a contiguous result."""
    if x.dtype not in NATIVE_FLOATS or not x.size:
        return _other_reduce(x, name, axes)
    return reduce_terms(x, name, axes, _itself)


def reduce_terms(
    x: np.ndarray, name: str, axes: _Shape, term: Formula, centres: Any = None, divisor: float | None = None
) -> np.ndarray:
    """`reduce` of `term(x, centres)`, over `divisor`, without an array for the terms.

    `x` is float32 or float64 and not empty. `centres` have the result's shape and dtype, or are None if
    `term` ignores them.
    """
    dtype = x.dtype
    passes, dense, centre_shape, centre_strides = _plan(name, term, dtype, x.shape, x.strides, axes, divisor)
    if not passes:
        terms = elementwise(term, dtype, (x, 0.0 if centres is None else centres), dtype)
        return contiguous(terms if divisor is None else elementwise(operator.truediv, dtype, (terms, divisor), dtype))
    if dense:
        x = copy(x, None, dense)
    if centres is not None and (centres.shape, centres.strides) != (centre_shape, centre_strides):
        given, centres = centres, empty(centre_shape, dtype, centre_strides)
        copy_into(centres, given)
    for run, shape, strides, items, cycles, sizes in passes:
        source, x = x, empty(shape, dtype, strides)
        run(items, cycles, x, source, centres, *sizes)
        centres = None
    return copy(x) if strides else x


_NUMPY_FOLDS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


@widened
def _other_reduce(x: np.ndarray, name: str, axes: _Shape) -> np.ndarray:
    if x.dtype in NATIVE_FLOATS and x.size:
        return reduce(x, name, axes)
    if name == "mean":  # of nothing
        return np.full_like(_other_reduce(x, "sum", axes), np.nan)
    return np.asarray(_NUMPY_FOLDS[name].reduce(x, axes, x.dtype, keepdims=True), order="C")
