"""GELU in float32. The normal distribution's tail is its density times a smooth function, so one exponential serves
for both; that is half the arithmetic of the general `erf`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from distnn_kernels.cpu.arrangement import arrangement, laid_out
from distnn_kernels.cpu.jit import LANES, Pointer, Value, emitted, kernel
from distnn_kernels.cpu.jit.values import FLOAT32, INT32
from distnn_kernels.cpu.jit.vector_math import polynomial
from distnn_kernels.cpu.memory import empty
from distnn_kernels.cpu.precision import HALVES
from distnn_kernels.cpu.runs import optional, vectors
from distnn_kernels.formula import where
from distnn_kernels.fusion import Fused
from distnn_kernels.layout import ceil_div

_SERVED = HALVES | {FLOAT32}
_VANISHED = 6.5  # the tail beyond this is 4e-11
_ROUNDER = 1.5 * 2**23  # adding it rounds to an integer, and leaves that integer in the low bits
_DENSITY = (2 * math.pi) ** -0.5
# Hastings's approximation (Abramowitz and Stegun, 26.2.17): the tail is within 7.5e-8.
_SQUEEZE, _TAIL_SERIES = 0.2316419, (0.319381530, -0.356563782, 1.781477937, -1.821255978, 1.330274429)


def _bell(size: Value) -> Value:
    """exp(-size**2 / 2), for a size below `_VANISHED`."""
    square, rate = size * size, -math.log2(math.e) / 2
    shifted = square.multiply_add(rate, _ROUNDER)
    series = np.polynomial.Chebyshev.interpolate(np.exp2, 5, (-0.5, 0.5)).convert(kind=np.polynomial.Polynomial)
    power = polynomial(square.multiply_add(rate, _ROUNDER - shifted), [float(term.real) for term in series.coef])
    return (power.view(INT32) + (shifted.view(INT32) << 23)).view(FLOAT32)


def _tail_over_bell(size: Value) -> Value:
    squeezed = 1 / size.multiply_add(_SQUEEZE, 1)
    return squeezed * polynomial(squeezed, [_DENSITY * term for term in _TAIL_SERIES])


def _gelu(x: Value) -> Value:
    size = x.abs()
    return where(x < 0, 0, x) - where(size > _VANISHED, 0, size * _tail_over_bell(size) * _bell(size))


def _slope(x: Value) -> Value:
    size = x.abs()
    on_the_left = where(size > _VANISHED, 0, (_tail_over_bell(size) - size * _DENSITY) * _bell(size))
    return where(x < 0, on_the_left, 1 - on_the_left)


@emitted
def _write(target: Pointer, x: Pointer, upstream: Pointer, start: Value, stop: Value) -> None:
    for gradient in optional(upstream):
        for at, count in vectors(stop, start):
            value = (x + at).load(LANES, count)
            value = _gelu(value) if gradient is None else (gradient + at).load(LANES, count) * _slope(value)
            (target + at).store(value, count)


@kernel
def _vectors(start: int, stop: int, target: Pointer, x: Pointer, upstream: Pointer, size: int) -> None:
    """GELU, or with `upstream` its gradient."""
    _write(target, x, upstream, start * LANES, min(stop * LANES, size))


def _run(x: np.ndarray, upstream: np.ndarray | None) -> np.ndarray:
    target = empty(x.shape, x.dtype, x.strides)
    _vectors[x.dtype](ceil_div(x.size, LANES), x.size, target, x, upstream, x.size)
    return target


class Gelu:
    reads: tuple[int | str, ...] = (0,)

    def forward(self, needs: Sequence[Any], /, *arguments: Any) -> tuple[Any, Any] | None:
        (x,) = arguments
        if not x.size or x.dtype not in _SERVED:
            return None
        x = laid_out(x, arrangement(x.shape, x.strides, x.itemsize, (), True).strides, x.dtype)
        return _run(x, None), x

    def backward(self, gradient: Any, needs: Sequence[Any], kept: Any, /) -> Sequence[Any]:
        return (_run(kept, laid_out(gradient, kept.strides, kept.dtype)),)


KERNELS: dict[str, Fused] = {"gelu": Gelu()}
