"""Arithmetic, rounding and clamping."""

import functools
from typing import Any

from distnn.core import dtypes
from distnn.core.binding import bind
from distnn.core.promotion import common_dtype
from distnn.core.tensor import Tensor
from distnn.ops.declaration import op
from distnn.ops.elementwise import (
    ANY,
    FLOAT_ONLY,
    NUMERIC,
    TO_FLOAT,
    Elementwise,
    binary_op,
    elementwise_op,
    unary_op,
    unchanged,
    zero_gradient,
)
from distnn.ops.operands import both_tensors, checked_binary_op, either_tensor, first_tensor
from distnn_kernels import formula
from distnn_kernels.formula import where


def _negated(grad: Any) -> Any:
    return -grad


def _is_floating(*operands: Any) -> bool:
    return any(x.is_floating_point() if isinstance(x, Tensor) else isinstance(x, float) for x in operands)


_ADD = Elementwise("add", lambda a, b: a + b, unchanged, unchanged)
_SUB = Elementwise("sub", lambda a, b: a - b, unchanged, _negated, domain=NUMERIC)
_ADD_SCALED = Elementwise("add", lambda a, b, alpha: a + alpha * b, unchanged, lambda grad, alpha: grad * alpha)


def _checked_factor(factor: Any, name: str, *operands: Any) -> Any:
    if isinstance(factor, float) and not _is_floating(*operands):
        raise RuntimeError(f"For integral input tensors, argument {name} must not be a floating point number: {factor}")
    return factor


def _factor_first(name: str, keyword_factor: Any, arguments: tuple[Any, ...], tensor_count: int) -> tuple[Any, ...]:
    """Check the older spelling `p.add_(-lr, grad)`, which many hand-written optimizers still use."""
    factor, *tensors = arguments
    is_number = not isinstance(factor, Tensor) or not factor.ndim
    if keyword_factor != 1 or not is_number or [isinstance(x, Tensor) for x in tensors] != [True] * tensor_count:
        kinds = ", ".join(type(x).__name__ for x in arguments)
        raise TypeError(f"{name}() takes one factor, before its {tensor_count} tensor(s) or by keyword; got ({kinds})")
    return arguments


@elementwise_op(operator="add")
def add(input: Any, other: Any, *older: Any, alpha: Any = 1) -> Any:
    if older:
        alpha, other = _factor_first("add", alpha, (other, *older), 1)
    if type(alpha) is int and alpha == 1:
        return _ADD, input, other
    alpha = _checked_factor(alpha, "alpha", input, other)
    return _ADD_SCALED, input, other, bool(alpha) if common_dtype((input, other)) is dtypes.bool_ else alpha


@elementwise_op("sub", "subtract", operator="sub")
def sub(input: Any, other: Any, *older: Any, alpha: Any = 1) -> Any:
    if older:
        alpha, other = _factor_first("sub", alpha, (other, *older), 1)
    for x in (input, other):
        if type(x) is bool or (isinstance(x, Tensor) and x.dtype is dtypes.bool_):
            raise RuntimeError("Subtraction with a bool is not supported. To invert a mask, use `~` or logical_not().")
    if type(alpha) is int and alpha == 1:
        return _SUB, input, other
    return _ADD_SCALED, input, other, -_checked_factor(alpha, "alpha", input, other)


@op(method=False)
def rsub(input: Tensor, other: Any, *, alpha: Any = 1) -> Tensor:
    return sub(other, input, alpha=alpha)


mul = binary_op(
    Elementwise("mul", lambda a, b: a * b, lambda grad, b: grad * b, lambda grad, a: grad * a),
    "multiply",
    operator="mul",
)


def _rounds_down(a: Any, b: Any) -> Any:
    """Where flooring a quotient differs from truncating it."""
    rest = a.fmod(b)
    return (rest != 0) & ((rest < 0) ^ (b < 0))


def _floor_quotient(a: Any, b: Any) -> Any:
    # Dividing an exact multiple keeps this consistent with `remainder`, as floor(a / b) would not.
    quotient = ((a - a.fmod(b)) / b).round()
    return where(b == 0, a / b, where(_rounds_down(a, b), quotient - 1, quotient))


_DIVISIONS = {
    None: Elementwise(
        "div", lambda a, b: a / b, lambda grad, b: grad / b, lambda grad, a, b: -grad * (a / b / b), domain=TO_FLOAT
    ),
    "trunc": Elementwise("div", lambda a, b: (a / b).trunc(), zero_gradient, zero_gradient, domain=NUMERIC),
    "floor": Elementwise("div", _floor_quotient, zero_gradient, zero_gradient, domain=NUMERIC),
}
_FMOD = Elementwise(
    "fmod", lambda a, b: a.fmod(b), unchanged, lambda grad, a, b: -grad * (a / b).trunc(), domain=NUMERIC
)
_REMAINDER = Elementwise(
    "remainder",
    lambda a, b: where(_rounds_down(a, b), a.fmod(b) + b, a.fmod(b)),
    unchanged,
    lambda grad, a, b: -grad * _floor_quotient(a, b),
    domain=NUMERIC,
)


def _checked_division(chosen: Elementwise, a: Any, b: Any) -> Any:
    if not _is_floating(a, b) and (not b.all() if isinstance(b, Tensor) else b == 0):
        raise RuntimeError("ZeroDivisionError: integer division by zero")
    return chosen, a, b


@elementwise_op("div", "divide", operator="truediv")
def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return _DIVISIONS[None], input, other
    if rounding_mode not in _DIVISIONS:
        raise RuntimeError(
            f"div expected rounding_mode to be one of None, 'trunc', or 'floor' but found {rounding_mode!r}"
        )
    return _checked_division(_DIVISIONS[rounding_mode], input, other)


@elementwise_op()
def true_divide(input: Any, other: Any) -> Any:
    return _DIVISIONS[None], input, other


@elementwise_op(operator="floordiv")
def floor_divide(input: Any, other: Any) -> Any:
    return _checked_division(_DIVISIONS["floor"], input, other)


@elementwise_op(operator="mod")
def remainder(input: Any, other: Any) -> Any:
    either_tensor("remainder", input, other)
    return _checked_division(_REMAINDER, input, other)


@elementwise_op()
def fmod(input: Any, other: Any) -> Any:
    first_tensor("fmod", input, other)
    return _checked_division(_FMOD, input, other)


def _whole_power(x: Any, exponent: int) -> Any:
    if exponent < 0:
        return 1 / _whole_power(x, -exponent)
    if exponent < 2:
        return x if exponent else where(x != x, 1, 1)
    half = _whole_power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


@functools.cache
def _small_power(exponent: int) -> Elementwise:
    gradient = (lambda grad, x: grad * exponent * _whole_power(x, exponent - 1)) if exponent else zero_gradient
    return Elementwise("pow", lambda x, promoter: _whole_power(x, exponent), gradient)


def _integer_power(base: Any, exponent: Any) -> Any:
    result, square = where(base != base, 1, 1), base
    for bit in range(7):  # past 127, all but 0, 1 and -1 have overflowed
        result, square = where((exponent >> bit) & 1, result * square, result), square * square
    unit = where(base == -1, where(exponent & 1, base, 1), where(base == 1, base, 0))
    return where((exponent < 0) | (exponent > 127), unit, result)


_POW = Elementwise(
    "pow",
    lambda a, b: a**b,
    lambda grad, a, b: where(b == 0, 0, grad * b * a ** (b - 1)),
    lambda grad, a, b, result: where((a == 0) & (b >= 0), 0, grad * result * a.log()),
)
_INTEGER_POW = Elementwise("pow", _integer_power, domain=NUMERIC)
_SQRT = Elementwise("sqrt", lambda x: x.sqrt(), lambda grad, result: grad / (2 * result), domain=TO_FLOAT)
_RSQRT = Elementwise(
    "rsqrt", lambda x: 1 / x.sqrt(), lambda grad, result: -0.5 * grad * result * result * result, domain=TO_FLOAT
)


@elementwise_op("pow", operator="pow")
def power(input: Any, exponent: Any) -> Any:
    either_tensor("pow", input, exponent)
    floating = _is_floating(input, exponent)
    if isinstance(exponent, int | float):
        if exponent < 0 and not floating:
            raise RuntimeError(f"Integers to negative integer powers are not allowed, but got {exponent}")
        if exponent in (0.5, -0.5):
            return _SQRT if exponent > 0 else _RSQRT, input
        if exponent in range(-2, 5):
            return _small_power(int(exponent)), input, exponent
    return _POW if floating else _INTEGER_POW, input, exponent


@elementwise_op()
def square(input: Tensor) -> Any:
    return _small_power(2), input, 2


@elementwise_op()
def sqrt(input: Tensor) -> Any:
    return _SQRT, input


@elementwise_op()
def rsqrt(input: Tensor) -> Any:
    return _RSQRT, input


def _signed(x: Any, size: Any) -> Any:
    return where(x > 0, size, where(x < 0, -size, 0))


_NEG = Elementwise("neg", lambda x: -x, _negated)


@elementwise_op("neg", "negative")
def neg(input: Tensor) -> Any:
    if not isinstance(input, Tensor):
        raise TypeError(f"neg() takes a Tensor, not {type(input).__name__}")
    if input.dtype is dtypes.bool_:
        raise RuntimeError("Negation of a bool tensor is not supported. To invert a mask, use `~` or logical_not().")
    return _NEG, input


absolute = unary_op("abs", lambda x: x.abs(), lambda grad, x: _signed(x, grad), "absolute", domain=NUMERIC)
unary_op("sign", lambda x: _signed(x, 1), zero_gradient, "sgn", domain=ANY)
unary_op("reciprocal", lambda x: 1 / x, lambda grad, result: -grad * result * result)
unary_op("floor", lambda x: x.floor(), zero_gradient, domain=NUMERIC)
unary_op("ceil", lambda x: x.ceil(), zero_gradient, domain=NUMERIC)
unary_op("trunc", lambda x: x.trunc(), zero_gradient, "fix", domain=NUMERIC)
bind("__neg__", neg)
bind("__abs__", absolute)


@op()
def positive(input: Tensor) -> Tensor:
    if input.dtype is dtypes.bool_:
        raise RuntimeError("The `+` operator is not supported on a bool tensor.")
    return input


bind("__pos__", positive)

_ROUND = Elementwise("round", lambda x: x.round(), zero_gradient, domain=NUMERIC)
_ROUND_FINE = Elementwise("round", lambda x, scale: (x * scale).round() / scale, zero_gradient, domain=FLOAT_ONLY)
_ROUND_COARSE = Elementwise("round", lambda x, scale: (x / scale).round() * scale, zero_gradient, domain=FLOAT_ONLY)


@elementwise_op("round")
def round_half_even(input: Tensor, *, decimals: int = 0) -> Any:
    if decimals == 0:
        return _ROUND, input
    scale = 10.0 ** abs(decimals)
    return _ROUND_FINE if decimals > 0 else _ROUND_COARSE, input, scale if input.is_floating_point() else 1


def _share(grad: Any, loses: Any, ties: Any) -> Any:
    return where(loses, 0, where(ties, grad / 2, grad))


maximum = checked_binary_op(
    both_tensors,
    Elementwise(
        "maximum",
        formula.maximum,
        lambda grad, a, b: _share(grad, a < b, a == b),
        lambda grad, a, b: _share(grad, a > b, a == b),
    ),
    in_place=False,
)
minimum = checked_binary_op(
    both_tensors,
    Elementwise(
        "minimum",
        formula.minimum,
        lambda grad, a, b: _share(grad, a > b, a == b),
        lambda grad, a, b: _share(grad, a < b, a == b),
    ),
    in_place=False,
)

_CLAMP_MIN = Elementwise(
    "clamp_min",
    lambda x, low: formula.maximum(x, low),
    lambda grad, x, low: where(x >= low, grad, 0),
    lambda grad, x, low: where(x < low, grad, 0),
)
_CLAMP_MAX = Elementwise(
    "clamp_max",
    lambda x, high: formula.minimum(x, high),
    lambda grad, x, high: where(x <= high, grad, 0),
    lambda grad, x, high: where(x > high, grad, 0),
)
_CLAMP = Elementwise(
    "clamp",
    lambda x, low, high: formula.minimum(formula.maximum(x, low), high),
    lambda grad, x, low, high: where((x >= low) & (x <= high), grad, 0),
    lambda grad, x, low, high: where((x < low) & (low < high), grad, 0),
    lambda grad, x, low, high: where((x > high) | (high < low), grad, 0),
)


@elementwise_op("clamp", "clip")
def clamp(input: Tensor, min: Any = None, max: Any = None) -> Any:
    if min is None and max is None:
        raise RuntimeError("clamp: At least one of 'min' or 'max' must not be None")
    first_tensor("clamp", input, min)
    if min is None:
        return _CLAMP_MAX, input, max
    return (_CLAMP_MIN, input, min) if max is None else (_CLAMP, input, min, max)


@elementwise_op()
def clamp_min(input: Tensor, min: Any) -> Any:
    first_tensor("clamp_min", input, min)
    return _CLAMP_MIN, input, min


@elementwise_op()
def clamp_max(input: Tensor, max: Any) -> Any:
    first_tensor("clamp_max", input, max)
    return _CLAMP_MAX, input, max


_ADDCMUL = Elementwise(
    "addcmul",
    lambda x, a, b, scale: x + scale * a * b,
    unchanged,
    lambda grad, b, scale: grad * scale * b,
    lambda grad, a, scale: grad * scale * a,
    domain=NUMERIC,
)
_ADDCDIV = Elementwise(
    "addcdiv",
    lambda x, a, b, scale: x + scale * a / b,
    unchanged,
    lambda grad, b, scale: grad * scale / b,
    lambda grad, a, b, scale: -grad * scale * (a / b / b),
    domain=FLOAT_ONLY,
)
_LERP = Elementwise(
    "lerp",
    lambda start, end, weight: where(
        weight.abs() < 0.5, start + weight * (end - start), end - (1 - weight) * (end - start)
    ),
    lambda grad, weight: grad * (1 - weight),
    lambda grad, weight: grad * weight,
    lambda grad, start, end: grad * (end - start),
    domain=FLOAT_ONLY,
)


@elementwise_op()
def addcmul(input: Tensor, tensor1: Any, tensor2: Tensor, *older: Tensor, value: Any = 1) -> Any:
    if older:
        value, tensor1, tensor2 = _factor_first("addcmul", value, (tensor1, tensor2, *older), 2)
    return _ADDCMUL, input, tensor1, tensor2, value if _is_floating(input, tensor1, tensor2) else int(value)


@elementwise_op()
def addcdiv(input: Tensor, tensor1: Any, tensor2: Tensor, *older: Tensor, value: Any = 1) -> Any:
    if older:
        value, tensor1, tensor2 = _factor_first("addcdiv", value, (tensor1, tensor2, *older), 2)
    return _ADDCDIV, input, tensor1, tensor2, value


@elementwise_op()
def lerp(input: Tensor, end: Tensor, weight: Any) -> Any:
    return _LERP, input, end, weight
