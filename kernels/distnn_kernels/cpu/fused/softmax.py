"""Softmax and its logarithm along any axis, with vectors along that axis if it is innermost and across it if not."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from distnn_kernels.cpu.arrangement import arrangement, laid_out
from distnn_kernels.cpu.centred_sums import product_sums
from distnn_kernels.cpu.jit import LANES, Pointer, Value, emitted, inline, kernel
from distnn_kernels.cpu.jit.simd import clear, fold_lanes, load, log, lowest, scratch, splat, store, sum_lanes
from distnn_kernels.cpu.jit.values import FLOAT64, Variable, loop
from distnn_kernels.cpu.memory import empty
from distnn_kernels.cpu.runs import accumulate, cases, padded, rows_together, stretches, vectors, wide_pointer
from distnn_kernels.formula import where
from distnn_kernels.fusion import Fused
from distnn_kernels.layout import ceil_div

_ROW_CYCLES = 40
_STRIP = 16 * LANES  # columns in one item
_SCRATCH_BYTES = 8 * _STRIP

Count = Value | None


def _larger(top: Value, x: Value) -> Value:
    """It may miss a NaN, which the sum of the exponentials will meet."""
    return where(x > top, x, top)


def _keeps_power(out: Pointer, count: Count) -> bool:
    """Whether a power waits in the result's memory. A half type would round it; part of a vector reloads slowly."""
    return out.dtype.itemsize > 2 and count is None


def _power(out: Pointer, source: Pointer, top: Value, count: Count, logarithm: bool) -> Value:
    power = padded(source.load(LANES, count) - top, count, -math.inf).exp()
    if _keeps_power(out, count) and not logarithm:
        out.store(power, count)
    return power


@inline
def _correction(sums: Value, logarithm: bool) -> Value:
    return log(sums) if logarithm else 1 / sums


def _finish(out: Pointer, source: Pointer, top: Value, correction: Value, count: Count, logarithm: bool) -> None:
    if logarithm:
        out.store(source.load(LANES, count) - top - correction, count)
    else:
        power = out.load(LANES, count) if _keeps_power(out, count) else (source.load(LANES, count) - top).exp()
        out.store(power * correction, count)


def _write_gradient(
    out: Pointer, upstream: Pointer, result: Pointer, total: Value, count: Count, logarithm: bool
) -> None:
    """`total` is the sum of the upstream gradient; for plain softmax, weighted by the result."""
    grad, y = upstream.load(LANES, count), result.load(LANES, count)
    out.store(grad - y.exp() * total if logarithm else y * (grad - total), count)


@emitted
def _row_top(x: Pointer, size: Value) -> Value:
    tops = Variable(lowest(x))
    for at, count in vectors(size):
        tops.set(_larger(tops.get(), padded((x + at).load(LANES, count), count, -math.inf)))
    return fold_lanes(tops.get(), _larger)


@emitted
def _row_powers(out: Pointer, x: Pointer, top: Value, size: Value, is_log: Value) -> Value:
    """Their sum."""
    total = Variable(size.constant(0, FLOAT64))
    for logarithm in cases(is_log):
        for stop, start in stretches(size):
            sums = Variable(splat(x, size * 0))
            for at, count in vectors(stop, start):
                sums.set(sums.get() + _power(out + at, x + at, top, count, logarithm))
            total.set(total.get() + sum_lanes(sums.get()).to(FLOAT64))
    return total.get()


@emitted
def _finish_row(out: Pointer, x: Pointer, top: Value, correction: Value, size: Value, is_log: Value) -> None:
    for logarithm in cases(is_log):
        for at, count in vectors(size):
            _finish(out + at, x + at, top, correction, count, logarithm)


@emitted
def _write_row_gradient(
    out: Pointer, upstream: Pointer, result: Pointer, total: Value, size: Value, is_log: Value
) -> None:
    for logarithm in cases(is_log):
        for at, count in vectors(size):
            _write_gradient(out + at, upstream + at, result + at, total, count, logarithm)


@kernel
def _rows(start: int, stop: int, target: Pointer, x: Pointer, size: int, inner: int, logarithm: bool) -> None:
    tops, sums = wide_pointer(scratch(x, _SCRATCH_BYTES), x), wide_pointer(scratch(x, _SCRATCH_BYTES), x)
    together = rows_together(size)
    for first in range(start, stop, together):
        source, out, rows = x + first * size, target + first * size, min(together, stop - first)
        store(sums, splat(x, 1))
        for row in range(rows):
            tops[row] = _row_top(source + row * size, size)
        for row in range(rows):
            sums[row] = _row_powers(out + row * size, source + row * size, tops[row], size, logarithm)
        store(sums, _correction(load(sums), logarithm))
        for row in range(rows):
            _finish_row(out + row * size, source + row * size, tops[row], sums[row], size, logarithm)


@kernel
def _row_gradients(
    start: int, stop: int, target: Pointer, upstream: Pointer, result: Pointer, size: int, inner: int, logarithm: bool
) -> None:
    sums, together = wide_pointer(scratch(result, _SCRATCH_BYTES), result), rows_together(size)
    for first in range(start, stop, together):
        rows = min(together, stop - first)
        for row in range(rows):
            at = (first + row) * size
            plain, weighted = product_sums(result + at, upstream + at, 0.0, size, 1, 0)
            sums[row] = plain if logarithm else weighted
        for row in range(rows):
            at = (first + row) * size
            _write_row_gradient(target + at, upstream + at, result + at, sums[row], size, logarithm)


@inline
def _strip(item: int, size: int, inner: int) -> tuple[int, int]:
    """Where an item starts, and how many columns it has."""
    strips = (inner + _STRIP - 1) // _STRIP
    first = item % strips * _STRIP
    return item // strips * size * inner + first, min(_STRIP, inner - first)


def _strip_vectors(first: Value, width: Value, size: Value, inner: Value) -> Iterator[tuple[Value, Value, Count]]:
    """(offset in the array, column in the strip, count), row by row."""
    with loop(size) as row:
        for column, count in vectors(width):
            yield first + row * inner + column, column, count


@emitted
def _sum_columns(tops: Pointer, sums: Pointer, target: Pointer, x: Pointer, is_log: Value, *strip: Value) -> None:
    for at, column, count in _strip_vectors(*strip):
        (tops + column).store(_larger((tops + column).load(LANES), (x + at).load(LANES, count)))
    for logarithm in cases(is_log):
        for at, column, count in _strip_vectors(*strip):
            accumulate(sums + column, _power(target + at, x + at, (tops + column).load(LANES), count, logarithm), None)


@emitted
def _finish_columns(tops: Pointer, sums: Pointer, target: Pointer, x: Pointer, is_log: Value, *strip: Value) -> None:
    for logarithm in cases(is_log):
        for at, column, count in _strip_vectors(*strip):
            _finish(target + at, x + at, (tops + column).load(LANES), (sums + column).load(LANES), count, logarithm)


@kernel
def _columns(start: int, stop: int, target: Pointer, x: Pointer, size: int, inner: int, logarithm: bool) -> None:
    tops, sums = wide_pointer(scratch(x, _SCRATCH_BYTES), x), wide_pointer(scratch(x, _SCRATCH_BYTES), x)
    for item in range(start, stop):
        first, width = _strip(item, size, inner)
        for column in range(0, width, LANES):
            store(tops + column, lowest(x))
            store(sums + column, splat(x, 0))
        _sum_columns(tops, sums, target, x, logarithm, first, width, size, inner)
        for column in range(0, width, LANES):
            store(sums + column, _correction(load(sums + column), logarithm))
        _finish_columns(tops, sums, target, x, logarithm, first, width, size, inner)


@emitted
def _write_column_gradients(
    sums: Pointer, target: Pointer, upstream: Pointer, result: Pointer, is_log: Value, *strip: Value
) -> None:
    for logarithm in cases(is_log):
        for at, column, count in _strip_vectors(*strip):
            grad = (upstream + at).load(LANES, count)
            accumulate(sums + column, grad if logarithm else grad * (result + at).load(LANES, count), None)
        for at, column, count in _strip_vectors(*strip):
            _write_gradient(target + at, upstream + at, result + at, (sums + column).load(LANES), count, logarithm)


@kernel
def _column_gradients(
    start: int, stop: int, target: Pointer, upstream: Pointer, result: Pointer, size: int, inner: int, logarithm: bool
) -> None:
    sums = wide_pointer(scratch(result, _SCRATCH_BYTES), result)
    for item in range(start, stop):
        first, width = _strip(item, size, inner)
        clear(sums, _STRIP)
        _write_column_gradients(sums, target, upstream, result, logarithm, first, width, size, inner)


class Softmax:
    reads: tuple[int | str, ...] = ("result",)

    def __init__(self, logarithm: bool) -> None:
        self._logarithm = logarithm

    def forward(self, needs: Sequence[Any], /, *arguments: Any) -> tuple[Any, Any] | None:
        x, axis = arguments
        if not x.size or not x.ndim:
            return None
        dtype = x.dtype
        strides, outer, size, inner = arrangement(x.shape, x.strides, x.itemsize, (axis,), False)
        if 1 < inner <= LANES // 4 and size > 2 * LANES:  # most of each vector would be empty
            strides, outer, size, inner = arrangement(x.shape, x.strides, x.itemsize, (axis,), True)
        items, result = outer * ceil_div(inner, _STRIP), empty(x.shape, dtype, strides)
        cycles = x.size + items * _ROW_CYCLES
        loop = _rows if inner == 1 else _columns
        loop[dtype](items, cycles, result, laid_out(x, strides, dtype), size, inner, self._logarithm)
        return result, (result, strides, items, cycles, size, inner)

    def backward(self, gradient: Any, needs: Sequence[Any], kept: Any, /) -> Sequence[Any]:
        result, strides, items, cycles, size, inner = kept
        dtype = result.dtype
        target, loop = empty(result.shape, dtype, strides), _row_gradients if inner == 1 else _column_gradients
        loop[dtype](
            items, cycles // 2, target, laid_out(gradient, strides, dtype), result, size, inner, self._logarithm
        )
        return (target,)


KERNELS: dict[str, Fused] = {"softmax": Softmax(False), "log_softmax": Softmax(True)}
