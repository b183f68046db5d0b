"""Transcendental functions on whole vectors, within a few units in the last place.

Numba's wheel has no vector math library, so each is a range reduction and a polynomial.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from distnn_kernels.formula import where

# ln 2 in two parts; the first has so few bits that its product with any exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = -2.1219444005469058277e-4


def _pick(x: Any, single: Any, double: Any) -> Any:
    return single if x.dtype == np.float32 else double


def polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """Horner's rule; the constant term comes first."""
    total = x.constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.multiply_add(x, coefficient)
    return total


def fitted(x: Any, function: Callable[[float], float], low: float, high: float, degree: int) -> Any:
    """The polynomial nearest to `function` between `low` and `high`."""
    nodes = np.polynomial.chebyshev.chebpts1(40 * degree)  # far more than needed, to average out their rounding
    middle, radius = (high + low) / 2, (high - low) / 2
    samples = np.array([function(middle + radius * node) for node in nodes], np.longdouble)
    basis = np.polynomial.chebyshev.chebvander(nodes.astype(np.longdouble), degree)
    series = np.zeros(degree + 1, np.longdouble)
    for _ in range(2):  # the basis is orthogonal on these nodes; the second round removes the first one's error
        series += (samples - basis @ series) @ basis / (basis * basis).sum(axis=0)
    return polynomial(
        x * (1 / radius) - middle / radius, np.polynomial.chebyshev.cheb2poly(series).astype(float).tolist()
    )


def _power_of_two(exponent: Any, like: Any) -> Any:
    info = np.finfo(like.dtype)
    return ((exponent + (info.maxexp - 1)) << info.nmant).view(like.dtype)


def _split_exponential(x: Any) -> tuple[Any, Any]:
    """(n, q) such that exp(x) = 2**n * (1 + q)."""
    # Adding 1.5 * 2**mantissa rounds to an integer, and leaves that integer in the low bits.
    rounder, integers = x.constant(1.5 * 2.0 ** np.finfo(x.dtype).nmant), _pick(x, np.int32, np.int64)
    shifted = x.multiply_add(math.log2(math.e), rounder)
    steps = shifted - rounder
    rest = steps.multiply_add(-_LN2_LOW, steps.multiply_add(-_LN2_HIGH, x))
    series = polynomial(rest, [1 / math.factorial(order) for order in range(2, _pick(x, 8, 14))])
    return shifted.view(integers) - rounder.view(integers), (rest * rest).multiply_add(series, rest)


def _scale(x: Any, exponent: Any) -> Any:
    """x * 2**exponent in two steps, so that denormal and infinite results come out right."""
    half = exponent >> 1
    return x * _power_of_two(half, x) * _power_of_two(exponent - half, x)


def exp(x: Any) -> Any:
    vanishes, highest = x < _pick(x, -104, -746), _pick(x, 89, 710)
    # Lanes that vanish compute exp(0) instead: an underflow is very slow on some processors.
    exponent, excess = _split_exponential(where(vanishes, 0, where(x > highest, highest, x)))
    return where(vanishes, 0, _scale(1 + excess, exponent))


def _moderate_expm1(x: Any) -> Any:
    exponent, excess = _split_exponential(x)
    power = _power_of_two(exponent, x)
    return power.multiply_add(excess, power - 1)


def expm1(x: Any) -> Any:
    return where(x > 40, exp(x), _moderate_expm1(where(x < -40, -40, x)).copysign(x))


def tanh(x: Any) -> Any:
    size = x.abs()
    growth = _moderate_expm1(2 * where(size > 20, 20, size))
    return (growth / (growth + 2)).copysign(x)


def log(x: Any) -> Any:
    info, integers = np.finfo(x.dtype), _pick(x, np.int32, np.int64)
    denormal = x < float(info.tiny)
    bits = where(denormal, x * 2.0**info.nmant, x).view(integers)
    # x = 2**exponent * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2)
    exponent = (bits - x.constant(math.sqrt(0.5)).view(integers)) >> info.nmant
    f = (bits - (exponent << info.nmant)).view(x.dtype) - 1
    steps = exponent.to(np.int32).to(x.dtype) - where(denormal, info.nmant, 0)
    # log(1 + f) = 2 atanh(s), and 2 s = f - s f
    s = f / (2 + f)
    tail = s * s * polynomial(s * s, [2 / (2 * order + 3) for order in range(_pick(x, 4, 10))])
    result = steps.multiply_add(_LN2_HIGH, f + steps.multiply_add(_LN2_LOW, s * (tail - f)))
    return where((x > 0) & (x < math.inf), result, where(x == 0, -math.inf, where(x < 0, math.nan, x)))


def log1p(x: Any) -> Any:
    whole = 1 + x
    lost = where((whole > 0) & (whole < math.inf), (x - (whole - 1)) / whole, 0)
    return where(whole == 1, x, log(whole) + lost)


def erf(x: Any) -> Any:
    size, saturated = x.abs(), _pick(x, 4, 6)
    near = x * fitted(x * x, lambda square: math.erf(square**0.5) / square**0.5, 0, 1, _pick(x, 6, 12))
    size = where(size > saturated, saturated, size)
    if x.dtype == np.float32:
        log_erfc = fitted(size, lambda point: math.log(math.erfc(point)), 1, saturated, 8)
    else:
        log_erfc = fitted(size, lambda point: math.log(math.erfc(point) * math.exp(point**2)), 1, saturated, 30)
        log_erfc = log_erfc - size * size
    return where(size < 1, near, (1 - exp(log_erfc)).copysign(x))


def _mix(bits: Any) -> Any:
    """Chris Wellons's `lowbias32` integer hash."""
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x846CA68B
    return bits ^ (bits >> 16)


def uniform(position: Any, key: Any) -> Any:
    """A float32 in [0, 1) that depends only on a 64-bit position and a 64-bit key."""
    low = _mix(position.to(np.uint32) + key.to(np.uint32))
    bits = _mix(low ^ (position >> 32).to(np.uint32) ^ (key >> 32).to(np.uint32))
    return (bits >> 8).to(np.int32).to(np.float32) * 2.0**-24


FUNCTIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function for function in (exp, expm1, tanh, log, log1p, erf)
}
