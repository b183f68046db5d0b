"""Softmax and its logarithm along any axis, with vectors along that axis if it is innermost and across it if not."""

from collections.abc import Sequence
from typing import Any

from distnn_kernels.cpu.arrangement import arrangement, laid_out
from distnn_kernels.cpu.centred_sums import STRETCH, load_or, run_sums, wide_pointer
from distnn_kernels.cpu.jit import LANES, Pointer, Value, inline, kernel
from distnn_kernels.cpu.jit.simd import (
    clear,
    exp,
    item_size,
    load,
    log,
    lowest,
    max_lanes,
    null,
    scratch,
    splat,
    store,
    sum_lanes,
)
from distnn_kernels.cpu.memory import empty
from distnn_kernels.formula import where
from distnn_kernels.fusion import Fused
from distnn_kernels.layout import ceil_div

_ROW_CYCLES = 40
_STRIP = 16 * LANES  # columns in one item
_STRIP_BYTES = 8 * _STRIP


@inline
def _larger(top: Value, x: Value) -> Value:
    """It may miss a NaN, which the sum of the exponentials will meet."""
    return where(x > top, x, top)


@inline
def _power(out: Pointer, x: Value, top: Value, left: int, logarithm: bool) -> Value:
    """exp(x - top), which waits in the result's memory for `_finish` unless that would round it."""
    power = exp(x - top)
    if item_size(out) > 2 and not logarithm:
        store(out, power, left)
    return power


@inline
def _finish(out: Pointer, source: Pointer, top: Value, correction: Value, left: int, logarithm: bool) -> None:
    """`correction` is the logarithm or the inverse of the sum of the powers."""
    if logarithm:
        store(out, load(source, left) - top - correction, left)
    else:
        power = load(out, left) if item_size(out) > 2 else exp(load(source, left) - top)
        store(out, power * correction, left)


@inline
def _write_gradient(out: Pointer, upstream: Pointer, result: Pointer, total: Value, left: int, logarithm: bool) -> None:
    """`total` is the sum of the upstream gradient; for plain softmax, weighted by the result."""
    grad, y = load(upstream, left), load(result, left)
    store(out, grad - exp(y) * total if logarithm else y * (grad - total), left)


@kernel
def _rows(start: int, stop: int, target: Pointer, x: Pointer, size: int, inner: int, logarithm: bool) -> None:
    for row in range(start, stop):
        source, out, tops, total = x + row * size, target + row * size, lowest(x), 0.0
        for column in range(0, size, LANES):
            tops = _larger(tops, load_or(source + column, size - column, lowest(x)))
        tops = splat(x, max_lanes(tops))
        for first in range(0, size, STRETCH):
            sums = splat(x, 0)
            for column in range(first, min(first + STRETCH, size), LANES):
                left = size - column
                sums += _power(out + column, load_or(source + column, left, lowest(x)), tops, left, logarithm)
            total += sum_lanes(sums)
        correction = log(splat(x, total)) if logarithm else splat(x, 1 / total)
        for column in range(0, size, LANES):
            _finish(out + column, source + column, tops, correction, size - column, logarithm)


@kernel
def _row_gradients(
    start: int, stop: int, target: Pointer, upstream: Pointer, result: Pointer, size: int, inner: int, logarithm: bool
) -> None:
    for first in range(start * size, stop * size, size):
        plain, weighted = run_sums(result + first, upstream + first, null(result), 0.0, size, 1, 0)
        total = splat(result, plain if logarithm else weighted)
        for at in range(first, first + size, LANES):
            _write_gradient(target + at, upstream + at, result + at, total, first + size - at, logarithm)


@inline
def _strip(item: int, size: int, inner: int) -> tuple[int, int]:
    """Where an item starts, and how many columns it has."""
    strips = (inner + _STRIP - 1) // _STRIP
    first = item % strips * _STRIP
    return item // strips * size * inner + first, min(_STRIP, inner - first)


@kernel
def _columns(start: int, stop: int, target: Pointer, x: Pointer, size: int, inner: int, logarithm: bool) -> None:
    tops, sums = wide_pointer(scratch(x, _STRIP_BYTES), x), wide_pointer(scratch(x, _STRIP_BYTES), x)
    for item in range(start, stop):
        first, width = _strip(item, size, inner)
        for column in range(0, width, LANES):
            store(tops + column, lowest(x))
            store(sums + column, splat(x, 0))
        for row in range(first, first + size * inner, inner):
            for column in range(0, width, LANES):
                store(tops + column, _larger(load(tops + column), load(x + (row + column), width - column)))
        for row in range(first, first + size * inner, inner):
            for column in range(0, width, LANES):
                at, left = row + column, width - column
                power = _power(target + at, load(x + at, left), load(tops + column), left, logarithm)
                store(sums + column, load(sums + column) + power)
        for column in range(0, width, LANES):
            store(sums + column, log(load(sums + column)) if logarithm else 1 / load(sums + column))
        for row in range(first, first + size * inner, inner):
            for column in range(0, width, LANES):
                at = row + column
                _finish(target + at, x + at, load(tops + column), load(sums + column), width - column, logarithm)


@kernel
def _column_gradients(
    start: int, stop: int, target: Pointer, upstream: Pointer, result: Pointer, size: int, inner: int, logarithm: bool
) -> None:
    sums = wide_pointer(scratch(result, _STRIP_BYTES), result)
    for item in range(start, stop):
        first, width = _strip(item, size, inner)
        clear(sums, _STRIP)
        for row in range(first, first + size * inner, inner):
            for column in range(0, width, LANES):
                at, left = row + column, width - column
                grad = load(upstream + at, left)
                store(sums + column, load(sums + column) + (grad if logarithm else grad * load(result + at, left)))
        for row in range(first, first + size * inner, inner):
            for column in range(0, width, LANES):
                at = row + column
                _write_gradient(target + at, upstream + at, result + at, load(sums + column), width - column, logarithm)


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
