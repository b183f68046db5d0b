"""Exponentials, logarithms, trigonometry, and the error and gamma functions."""

import math
from collections.abc import Sequence
from typing import Any

from distnn.core.tensor import Tensor
from distnn.ops.elementwise import FLOAT_ONLY, NUMERIC, TO_FLOAT, Elementwise, elementwise_op, unary_op
from distnn.ops.operands import both_tensors, checked_binary_op, either_tensor
from distnn_kernels import formula
from distnn_kernels.formula import maximum, minimum, where

_LN2, _LN10 = math.log(2), math.log(10)
_ERF_SLOPE = 2 / math.sqrt(math.pi)

exp = unary_op("exp", lambda x: x.exp(), lambda grad, result: grad * result)
unary_op("exp2", lambda x: 2**x, lambda grad, result: grad * result * _LN2)
unary_op("expm1", lambda x: x.expm1(), lambda grad, result: grad * (result + 1))
log = unary_op("log", lambda x: x.log(), lambda grad, x: grad / x)
unary_op("log2", lambda x: x.log2(), lambda grad, x: grad / (x * _LN2))
unary_op("log10", lambda x: x.log10(), lambda grad, x: grad / (x * _LN10))
unary_op("log1p", lambda x: x.log1p(), lambda grad, x: grad / (x + 1))
tanh = unary_op("tanh", lambda x: x.tanh(), lambda grad, result: grad * (1 - result * result))
sigmoid = unary_op("sigmoid", formula.sigmoid, lambda grad, result: grad * result * (1 - result))
relu = unary_op("relu", lambda x: where(x < 0, 0, x), lambda grad, result: where(result <= 0, 0, grad), domain=NUMERIC)

unary_op("sin", lambda x: x.sin(), lambda grad, x: grad * x.cos())
unary_op("cos", lambda x: x.cos(), lambda grad, x: -grad * x.sin())
unary_op("tan", lambda x: x.tan(), lambda grad, result: grad * (1 + result * result))
unary_op("asin", lambda x: x.asin(), lambda grad, x: grad / (1 - x * x).sqrt(), "arcsin")
unary_op("acos", lambda x: x.acos(), lambda grad, x: -grad / (1 - x * x).sqrt(), "arccos")
unary_op("atan", lambda x: x.atan(), lambda grad, x: grad / (1 + x * x), "arctan")


def _over_squared_radius(top: Any, y: Any, x: Any) -> Any:
    square = x * x + y * y
    return where(square == 0, 0, top / square)


checked_binary_op(
    both_tensors,
    Elementwise(
        "atan2",
        lambda y, x: y.atan2(x),
        lambda grad, y, x: _over_squared_radius(grad * x, y, x),
        lambda grad, y, x: _over_squared_radius(-grad * y, y, x),
        domain=TO_FLOAT,
    ),
    "arctan2",
)


def _sinc_gradient(grad: Any, x: Any, result: Any) -> Any:
    return where(x == 0, 0, grad * ((math.pi * x).cos() - result) / x)


unary_op("sinc", lambda x: where(x == 0, 1, (math.pi * x).sin() / (math.pi * x)), _sinc_gradient)

_HUGE = 2.0**28  # 1 is lost beside its square


def _log_of_sum_with_root(size: Any, excess: Any) -> Any:
    """log(1 + excess), where 1 + excess tends to 2 * size."""
    return where(size > _HUGE, size - 1, excess).log1p() + where(size > _HUGE, _LN2, 0)


def _asinh(x: Any) -> Any:
    return _log_of_sum_with_root(x.abs(), x.abs() + x * x / (1 + (1 + x * x).sqrt())).copysign(x)


def _acosh(x: Any) -> Any:
    return where(x < 1, math.nan, _log_of_sum_with_root(x, x - 1 + ((x - 1) * (x + 1)).sqrt()))


def _atanh(x: Any) -> Any:
    return (0.5 * (2 * x.abs() / (1 - x.abs())).log1p()).copysign(x)


unary_op("sinh", lambda x: x.sinh(), lambda grad, x: grad * x.cosh())
unary_op("cosh", lambda x: x.cosh(), lambda grad, x: grad * x.sinh())
unary_op("asinh", _asinh, lambda grad, x: grad / (x * x + 1).sqrt(), "arcsinh")
unary_op("acosh", _acosh, lambda grad, x: grad / (x * x - 1).sqrt(), "arccosh")
unary_op("atanh", _atanh, lambda grad, x: grad / (1 - x * x), "arctanh")

unary_op("erf", lambda x: x.erf(), lambda grad, x: grad * _ERF_SLOPE * (-x * x).exp())
unary_op("erfc", lambda x: x.erfc(), lambda grad, x: grad * -_ERF_SLOPE * (-x * x).exp())


def _erfinv(x: Any, steps: int) -> Any:
    """Winitzki's estimate, good to 0.2%, and Halley's steps with one more term of the inverse's series."""
    size = x.abs()
    spread = ((1 - size) * (1 + size)).log() / -0.147
    middle = 2 / (math.pi * 0.147) - spread * (0.147 / 2)
    root = (middle * middle + spread).sqrt()
    y = where(middle > 0, spread / (root + middle), root - middle).sqrt()
    y = where(size < 0.05, size / _ERF_SLOPE, y)
    for _ in range(steps):
        step = where(size < 0.75, y.erf() - size, (1 - size) - y.erfc()) * (y * y).exp() / _ERF_SLOPE
        y = y - step / (1 + y * step) - (y * y + 1) / 3 * step * step * step
    return where(size == 1, math.inf, y).copysign(x)


def _inverse_error_function(steps: int) -> Elementwise:
    return Elementwise(
        "erfinv",
        lambda x: _erfinv(x, steps),
        lambda grad, result: grad * (result * result).exp() / _ERF_SLOPE,
        domain=TO_FLOAT,
    )


_SINGLE_ERFINV, _DOUBLE_ERFINV = _inverse_error_function(1), _inverse_error_function(2)


@elementwise_op()
def erfinv(input: Tensor) -> Any:
    return _SINGLE_ERFINV if input.is_floating_point() and input.element_size() < 8 else _DOUBLE_ERFINV, input


_ASYMPTOTIC = 10  # from here on, the gamma function's asymptotic series are exact to float64
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # the even ones, from the second


def _series(x: Any, coefficients: Sequence[float]) -> Any:
    """The sum of coefficients[k - 1] / x**(2 k)."""
    total: Any = 0
    for coefficient in reversed(coefficients):
        total = (total + coefficient) * (1 / (x * x))
    return total


def _digamma(x: Any) -> Any:
    """Reflect a negative x, step up to where the series holds, and undo both."""
    y = where(x < 0, 1 - x, x)
    far = y + _ASYMPTOTIC
    result = far.log() - 0.5 / far - _series(far, [number / (2 * k) for k, number in enumerate(_BERNOULLI, 1)])
    result = result - sum(1 / (y + step) for step in range(_ASYMPTOTIC - 1, 0, -1)) - 1 / y
    reflected = where(x == x.round(), math.nan, result - math.pi / (math.pi * where(x < 0, x - x.round(), 0.25)).tan())
    return where(x < 0, reflected, result)


def _trigamma(x: Any) -> Any:
    y = where(x < 0, 1 - x, x)
    far = y + _ASYMPTOTIC
    result = (1 + 0.5 / far + _series(far, _BERNOULLI)) / far
    result = result + sum(1 / ((y + step) * (y + step)) for step in range(_ASYMPTOTIC))
    sine = (math.pi * where(x < 0, x - x.round(), 0.5)).sin()
    return where(x < 0, math.pi**2 / (sine * sine) - result, result)


unary_op("lgamma", lambda x: x.lgamma(), lambda grad, x: grad * _digamma(x))
unary_op("digamma", _digamma, lambda grad, x: grad * _trigamma(x))


def _log_of_added_powers(name: str, log_of_base: float) -> Any:
    def formula(a: Any, b: Any) -> Any:
        gap = where(a == b, 0, (a - b).abs())  # equal infinities have no difference
        return maximum(a, b) + (gap * -log_of_base).exp().log1p() * (1 / log_of_base)

    return checked_binary_op(
        both_tensors,
        Elementwise(
            name,
            formula,
            lambda grad, a, b: grad / (1 + ((b - a) * log_of_base).exp()),
            lambda grad, a, b: grad / (1 + ((a - b) * log_of_base).exp()),
            domain=FLOAT_ONLY,
        ),
        in_place=False,
    )


logaddexp = _log_of_added_powers("logaddexp", 1.0)
_log_of_added_powers("logaddexp2", _LN2)

xlogy = checked_binary_op(
    either_tensor,
    Elementwise(
        "xlogy",
        lambda x, y: where((x == 0) & (y == y), 0, x * y.log()),
        lambda grad, x, y: where((x == 0) & (y <= 0), 0, grad * y.log()),
        lambda grad, x, y: grad * x / y,
        domain=TO_FLOAT,
    ),
)


def _log_odds(x: Any) -> Any:
    return (x / (1 - x)).log()


_LOGIT = Elementwise(
    "logit", _log_odds, lambda grad, x: where((x < 0) | (x > 1), math.nan, grad / (x * (1 - x))), domain=TO_FLOAT
)
_CLAMPED_LOGIT = Elementwise(
    "logit",
    lambda x, eps: _log_odds(where(x < eps, eps, minimum(x, 1 - eps))),
    lambda grad, x, eps: where((x < eps) | (x > 1 - eps), 0, grad / (x * (1 - x))),
    domain=TO_FLOAT,
)


@elementwise_op()
def logit(input: Tensor, eps: float | None = None) -> Any:
    return (_LOGIT, input) if eps is None or eps < 0 else (_CLAMPED_LOGIT, input, float(eps))
