"""Transcendental functions on whole vectors, within a few units in the last place.

Numba's wheel has no vector math library, so each is a range reduction and a polynomial.
"""

import decimal
import fractions
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from distnn_kernels.cpu.jit import host
from distnn_kernels.formula import where

# ln 2 in two parts; the first has so few bits that its product with any exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = -2.1219444005469058277e-4


def _values() -> Any:
    from distnn_kernels.cpu.jit import values  # late, since that module imports this one

    return values


def _pick(x: Any, single: Any, double: Any) -> Any:
    return single if x.dtype == np.float32 else double


def polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """Horner's rule; the constant term comes first."""
    total = x.constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.multiply_add(x, coefficient)
    return total


def _fit(function: Callable[[float], float], middle: float, radius: float, degree: int) -> list[float]:
    """The coefficients of the polynomial in (x - middle) / radius that is nearest to `function` within the radius."""
    nodes = np.polynomial.chebyshev.chebpts1(40 * degree)  # far more than needed, to average out their rounding
    samples = np.array([function(middle + radius * node) for node in nodes], np.longdouble)
    basis = np.polynomial.chebyshev.chebvander(nodes.astype(np.longdouble), degree)
    series = np.zeros(degree + 1, np.longdouble)
    for _ in range(2):  # the basis is orthogonal on these nodes; the second round removes the first one's error
        series += (samples - basis @ series) @ basis / (basis * basis).sum(axis=0)
    return np.polynomial.chebyshev.cheb2poly(series).astype(float).tolist()


def fitted(x: Any, function: Callable[[float], float], low: float, high: float, degree: int) -> Any:
    """The polynomial nearest to `function` between `low` and `high`."""
    middle, radius = (high + low) / 2, (high - low) / 2
    return polynomial(x * (1 / radius) - middle / radius, _fit(function, middle, radius, degree))


def _power_of_two(exponent: Any, like: Any) -> Any:
    info = np.finfo(like.dtype)
    return ((exponent + (info.maxexp - 1)) << info.nmant).view(like.dtype)


def _split_exponent(x: Any) -> tuple[Any, Any, Any]:
    """(n as integers, n as floats, r) such that exp(x) = 2**n * exp(r), with |r| at most log(2) / 2."""
    # Adding 1.5 * 2**mantissa rounds to an integer, and leaves that integer in the low bits.
    rounder, integers = x.constant(1.5 * 2.0 ** np.finfo(x.dtype).nmant), _pick(x, np.int32, np.int64)
    shifted = x.multiply_add(math.log2(math.e), rounder)
    steps = shifted - rounder
    rest = steps.multiply_add(-_LN2_LOW, steps.multiply_add(-_LN2_HIGH, x))
    return shifted.view(integers) - rounder.view(integers), steps, rest


@functools.cache
def _exponential_tail(is_single: bool) -> list[float]:
    """The coefficients of (exp(r) - 1 - r) / r**2. For float32, a fit saves a term of the series."""
    if not is_single:
        return [1 / math.factorial(order) for order in range(2, 14)]
    radius = math.log(2) / 2
    scaled = _fit(lambda r: (math.expm1(r) - r) / r**2, 0, radius, 4)
    return [coefficient / radius**order for order, coefficient in enumerate(scaled)]


def _scale(x: Any, exponent: Any) -> Any:
    """x * 2**exponent in two steps, so that denormal and infinite results come out right."""
    half = exponent >> 1
    return x * _power_of_two(half, x) * _power_of_two(exponent - half, x)


def _scale_in_one_step(x: Any, exponent: Any, vanishes: Any) -> Any:
    """AVX-512's x * 2**exponent, for a float32 vector."""
    builder, kind = x.builder, x.code.type
    mask, default_rounding = builder.bitcast((~vanishes).code, ir.IntType(16)), ir.IntType(32)(4)
    arguments = [x.code, exponent.code, x.constant(0).code, mask, default_rounding]
    return x.like(_values().call_function(builder, "llvm.x86.avx512.mask.scalef.ps.512", kind, arguments))


def exp(x: Any) -> Any:
    # Lanes that vanish are never scaled: an underflow is very slow on some processors.
    vanishes, highest, is_single = x < _pick(x, -104, -746), _pick(x, 89, 710), x.dtype == np.float32
    x, series = where(x > highest, highest, x), [1, 1, *_exponential_tail(is_single)]
    if is_single and x.lanes == 16 and "+avx512f" in host.FEATURES:
        _, steps, rest = _split_exponent(x)
        return _scale_in_one_step(polynomial(rest, series), steps, vanishes)
    exponent, _, rest = _split_exponent(where(vanishes, 0, x))
    return where(vanishes, 0, _scale(polynomial(rest, series), exponent))


def _moderate_expm1(x: Any) -> Any:
    exponent, _, rest = _split_exponent(x)
    excess = (rest * rest).multiply_add(polynomial(rest, _exponential_tail(x.dtype == np.float32)), rest)
    power = _power_of_two(exponent, x)
    return power.multiply_add(excess, power - 1)


def expm1(x: Any) -> Any:
    return where(x > 40, exp(x), _moderate_expm1(where(x < -40, -40, x)).copysign(x))


def tanh(x: Any) -> Any:
    size = x.abs()
    growth = _moderate_expm1(2 * where(size > 20, 20, size))
    return (growth / (growth + 2)).copysign(x)


def _split_mantissa(x: Any) -> tuple[Any, Any]:
    """(n, f) such that a positive, finite x = 2**n * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2)."""
    info, integers = np.finfo(x.dtype), _pick(x, np.int32, np.int64)
    denormal = x < float(info.tiny)
    bits = where(denormal, x * 2.0**info.nmant, x).view(integers)
    exponent = (bits - x.constant(math.sqrt(0.5)).view(integers)) >> info.nmant
    f = (bits - (exponent << info.nmant)).view(x.dtype) - 1
    return exponent.to(np.int32).to(x.dtype) - where(denormal, info.nmant, 0), f


def _log1p_excess(f: Any, terms: int) -> Any:
    """log(1 + f) - f, from log(1 + f) = 2 atanh(s) and 2 s = f - s f."""
    s = f / (2 + f)
    return s * (s * s * polynomial(s * s, [2 / (2 * order + 3) for order in range(terms)]) - f)


def _split_logarithm(x: Any) -> tuple[Any, Any, Any]:
    """(n, f, small) such that log(x) = n * log(2) + f + small."""
    steps, f = _split_mantissa(x)
    return steps, f, _log1p_excess(f, _pick(x, 4, 10))


def _logarithm_or_limit(x: Any, result: Any) -> Any:
    return where((x > 0) & (x < math.inf), result, where(x == 0, -math.inf, where(x < 0, math.nan, x)))


def log(x: Any) -> Any:
    steps, f, small = _split_logarithm(x)
    return _logarithm_or_limit(x, steps.multiply_add(_LN2_HIGH, f + steps.multiply_add(_LN2_LOW, small)))


def log2(x: Any) -> Any:
    steps, f, small = _split_logarithm(x)
    return _logarithm_or_limit(x, (f + small).multiply_add(math.log2(math.e), steps))


def _libm(name: str, *operands: Any) -> Any:
    return _values().call_libm(name, operands)


def log10(x: Any) -> Any:
    """Powers of ten must come out whole, which takes more digits than the dtype has."""
    return (log(x.to(np.float64)) * math.log10(math.e)).to(x.dtype) if x.dtype == np.float32 else _libm("log10", x)


def power(base: Any, exponent: Any) -> Any:
    """The exponential magnifies the logarithm's error, so float32 takes that in float64, and float64 calls libm."""
    if base.dtype != np.float32:
        return _libm("pow", base, exponent)
    size = base.abs()
    steps, f = (part.to(np.float64) for part in _split_mantissa(size))
    wide = (f + _log1p_excess(f, 5)).multiply_add(math.log2(math.e), steps) * exponent.to(np.float64)
    twos = wide.to(np.float32).round()
    rest = (wide - twos.to(np.float64)).to(np.float32)
    fraction = polynomial(rest, [math.log(2) ** order / math.factorial(order) for order in range(8)])
    is_ordinary = (twos.abs() < 160) & (size > 0) & (size < math.inf)
    limit = where((size != size) | (exponent != exponent), math.nan, where((size > 1) ^ (exponent < 0), math.inf, 0))
    result = where(is_ordinary, _scale(fraction, where(is_ordinary, twos, 0).to(np.int32)), limit)
    result = where((exponent == 0) | (size == 1), 1, result)
    is_whole = exponent.trunc() == exponent
    is_odd = is_whole & ((exponent * 0.5).trunc() * 2 != exponent)
    has_no_root = (base < 0) & (size < math.inf) & ~is_whole
    return where(has_no_root, math.nan, where(is_odd, result.copysign(base), result))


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


_ERFC_OFFSET = 2


@functools.cache
def _scaled_erfc(t: float) -> float:
    """erfc(x) * exp(x**2) / t, where t = 1 / (x + _ERFC_OFFSET): nearly a straight line."""
    x = 1 / t - _ERFC_OFFSET
    return float(decimal.Decimal(math.erfc(x)) * (decimal.Decimal(x) ** 2).exp()) / t


def erfc(x: Any) -> Any:
    size = where(x.abs() > _pick(x, 11, 28), _pick(x, 11, 28), x.abs())
    t = 1 / (size + _ERFC_OFFSET)
    scaled = t * fitted(t, _scaled_erfc, 1 / (_pick(x, 10.1, 26.5) + _ERFC_OFFSET), 1 / _ERFC_OFFSET, _pick(x, 9, 25))
    # `head` has so few bits that its square is exact; the rest of x**2 is small enough for a short series.
    grid = _pick(x, 2.0**8, 2.0**20)
    head = (size * grid).round() * (1 / grid)
    rest = polynomial((head - size) * (head + size), [1 / math.factorial(order) for order in range(5)])
    upper = scaled * rest * exp(-head * head)
    return where(x == 0, 1, where(x < 0, 2 - upper, upper))


# Past this, exp(-x) is lost beside exp(x), which may overflow although its half does not.
_ONE_SIDED = 40


def _hyperbolic(x: Any, from_expm1: Callable[[Any], Any]) -> Any:
    size = x.abs()
    growth = expm1(where(size > _ONE_SIDED, size * 0.5, size))
    return where(size > _ONE_SIDED, (growth * 0.5 + 0.5) * (growth + 1), from_expm1(growth))


def sinh(x: Any) -> Any:
    return _hyperbolic(x, lambda growth: 0.5 * (growth + growth / (growth + 1))).copysign(x)


def cosh(x: Any) -> Any:
    return _hyperbolic(x, lambda growth: 0.5 * (growth + 1) + 0.5 / (growth + 1))


_MOST_REDUCIBLE = 2.0**20


def _quarter_turn_parts() -> list[float]:
    """pi / 2 as a sum. Each part has 33 bits, so that its product with a 20-bit count is exact."""
    rest, parts = fractions.Fraction("1.57079632679489661923132169163975144209858469968755291"), []
    for _ in range(4):
        unit = fractions.Fraction(2) ** (math.frexp(rest)[1] - 33)
        parts.append(float(rest // unit * unit))
        rest %= unit
    return parts


def _periodic(name: str, x: Any, from_quadrant: Callable[[Any, Any, Any], Any]) -> Any:
    """`from_quadrant(n, sin(r), cos(r))`, where |x| = n * pi / 2 + r. A vector with a huge lane also calls libm."""
    size, rounder = x.abs(), x.constant(1.5 * 2.0 ** np.finfo(x.dtype).nmant)
    shifted = size.multiply_add(2 / math.pi, rounder)
    turns, rest = (shifted - rounder).to(np.float64), size.to(np.float64)
    for part in _quarter_turn_parts()[: _pick(x, 3, 4)]:
        rest = turns.multiply_add(-part, rest)
    rest = rest.to(x.dtype)
    square = rest * rest
    series = [(-1) ** (order // 2) / math.factorial(order) for order in range(_pick(x, 11, 18))]
    sine = (rest * square).multiply_add(polynomial(square, series[3::2]), rest)
    result = _values().Variable(
        from_quadrant(shifted.view(_pick(x, np.int32, np.int64)), sine, polynomial(square, series[::2]))
    )
    is_huge = size > _MOST_REDUCIBLE
    with x.builder.if_then((lane_bits(is_huge) != 0).code, likely=False):
        result.set(where(is_huge, _libm(name, size), result.get()))
    return result.get()


def lane_bits(mask: Any) -> Any:
    """A mask's lanes as the bits of an int64."""
    builder = mask.builder
    packed = builder.bitcast(mask.code, ir.IntType(mask.lanes or 1))
    return type(mask)(builder, builder.zext(packed, ir.IntType(64)), np.dtype(np.int64))


def _sine_in_quadrant(quadrant: Any, sine: Any, cosine: Any) -> Any:
    size = where(quadrant & 1, cosine, sine)
    return where(quadrant & 2, -size, size)


def _has_sign(x: Any) -> Any:
    return x.view(_pick(x, np.int32, np.int64)) < 0


def _odd(x: Any, of_size: Any) -> Any:
    return where(_has_sign(x), -of_size, of_size)


def sin(x: Any) -> Any:
    return _odd(x, _periodic("sin", x, _sine_in_quadrant))


def cos(x: Any) -> Any:
    return _periodic("cos", x, lambda quadrant, sine, cosine: _sine_in_quadrant(quadrant + 1, sine, cosine))


def tan(x: Any) -> Any:
    def ratio(quadrant: Any, sine: Any, cosine: Any) -> Any:
        return where(quadrant & 1, -cosine, sine) / where(quadrant & 1, sine, cosine)

    return _odd(x, _periodic("tan", x, ratio))


def atan2(y: Any, x: Any) -> Any:
    rise, run = y.abs(), x.abs()
    is_steep = rise > run
    slope = where(rise == run, where(rise == 0, 0, 1), where(is_steep, run, rise) / where(is_steep, rise, run))
    factor = fitted(slope * slope, lambda square: math.atan(square**0.5) / square**0.5, 0, 1, _pick(x, 9, 20))
    angle = where(slope < _pick(x, 2.0**-12, 2.0**-27), slope, slope * factor)
    angle = where(is_steep, math.pi / 2 - angle, angle)
    return where(_has_sign(x), math.pi - angle, angle).copysign(y)


def atan(x: Any) -> Any:
    return atan2(x, x.constant(1))


def asin(x: Any) -> Any:
    return atan2(x, ((1 - x) * (1 + x)).sqrt())


def acos(x: Any) -> Any:
    return atan2(((1 - x) * (1 + x)).sqrt(), x)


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


FUNCTIONS: dict[str, Callable[..., Any]] = {"pow": power} | {
    function.__name__: function
    for family in (
        (exp, expm1, sinh, cosh, tanh, erf, erfc),
        (log, log2, log10, log1p),
        (sin, cos, tan, asin, acos, atan, atan2),
    )
    for function in family
}
