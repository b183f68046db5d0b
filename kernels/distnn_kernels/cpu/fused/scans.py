"""Running sums and products. Floats accumulate in float64."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from distnn_kernels.cpu.along_axis import BAND, BAND_BYTES, along_axis
from distnn_kernels.cpu.fused.searching import WithoutGradient
from distnn_kernels.cpu.jit import LANES, Pointer, Value, emitted, kernel
from distnn_kernels.cpu.jit.memory_access import register_dtype
from distnn_kernels.cpu.jit.simd import item_size, load, scratch, splat, store
from distnn_kernels.cpu.jit.values import FLOAT64, INT64
from distnn_kernels.fusion import Fused


@emitted
def _as_totals(room: Pointer) -> Pointer:
    return Pointer(room.builder, room.code, FLOAT64 if register_dtype(room.dtype).kind == "f" else INT64)


@functools.cache
def _kernel(multiplies: bool, backwards: bool) -> kernel:
    fold, neutral = (operator.mul, 1) if multiplies else (operator.add, 0)

    @emitted
    def begin(totals: Pointer) -> Value:
        return totals.address().constant(neutral, totals.dtype)

    @emitted
    def combine(total: Value, more: Value) -> Value:
        return fold(total, more.to(total.dtype))

    @emitted
    def scan_lanes(carried: Value, vector: Value) -> tuple[Value, Value]:
        """(the running totals, what to carry on)"""
        running, blank, reach = vector.to(carried.dtype), carried.constant(neutral), 1
        while reach < LANES:
            sources = [lane + reach if backwards else lane - reach for lane in range(LANES)]
            running = fold(running, running.shuffle(blank, [lane if 0 <= lane < LANES else LANES for lane in sources]))
            reach *= 2
        whole = running.shuffle(running, [0 if backwards else LANES - 1] * LANES)
        return fold(carried, running), fold(carried, whole)

    def scan(start: int, stop: int, target: Pointer, x: Pointer, length: int, inner: int) -> None:
        """Along the middle of [outer, length, inner]. An item is a band of columns."""
        totals = _as_totals(scratch(x, BAND_BYTES))
        # With no wider type to hide the rounding or the overflow of another order, a row goes an element at a time.
        if inner == 1 and (multiplies or item_size(x) == 8):
            for first in range(start * length, stop * length, length):
                total = begin(totals)
                for step in range(length):
                    place = first + (length - 1 - step if backwards else step)
                    total = target[place] = combine(total, x[place])
        elif inner == 1:
            last = (length - 1) // LANES * LANES
            for first in range(start * length, stop * length, length):
                carried = splat(totals, begin(totals))
                for step in range(0, length, LANES):
                    column = last - step if backwards else step
                    running, carried = scan_lanes(carried, load(x + (first + column), length - column))
                    store(target + (first + column), running, length - column)
        else:
            for item in range(start, stop):
                outer, band = divmod(item, (inner + BAND - 1) // BAND)
                width = min(BAND, inner - band * BAND)
                for column in range(0, width, LANES):
                    store(totals + column, splat(totals, begin(totals)))
                for step in range(length):
                    first = (outer * length + (length - 1 - step if backwards else step)) * inner + band * BAND
                    for column in range(0, width, LANES):
                        running = combine(load(totals + column), load(x + (first + column), width - column))
                        store(totals + column, running)
                        store(target + (first + column), running, width - column)

    return kernel(scan, repr((multiplies, backwards)))


def _scanned(x: np.ndarray, axis: int, multiplies: bool, backwards: bool) -> np.ndarray:
    plan = along_axis(x.shape, x.strides, axis)
    target = plan.empty(plan.length, x.dtype)
    if x.size:
        _kernel(multiplies, backwards)[x.dtype](plan.bands, x.size, target, plan.dense(x), plan.length, plan.inner)
    return target


class RunningSum:
    reads: tuple[int | str, ...] = ()

    def forward(self, needs: Sequence[Any], /, *arguments: Any) -> tuple[Any, Any] | None:
        x, axis, backwards = arguments
        return _scanned(x, axis, False, backwards), (axis, False, not backwards)

    def backward(self, gradient: Any, needs: Sequence[Any], kept: Any, /) -> Sequence[Any]:
        return (_scanned(gradient, *kept),)


class RunningProduct(WithoutGradient):
    def forward(self, needs: Sequence[Any], /, *arguments: Any) -> tuple[Any, Any] | None:
        x, axis = arguments
        return _scanned(x, axis, True, False), None


KERNELS: dict[str, Fused] = {"cumsum": RunningSum(), "running_product": RunningProduct()}
