"""Elementwise ops on the signs, exponents and special values of floats, and changes of unit."""

import math
from typing import Any

from distnn.core import dtypes
from distnn.core.tensor import Tensor
from distnn.ops.declaration import op
from distnn.ops.elementwise import (
    FLOAT_ONLY,
    TO_FLOAT,
    Elementwise,
    elementwise_op,
    unary_op,
    unchanged,
    zero_gradient,
)
from distnn.ops.operands import both_tensors, checked_binary_op, first_tensor
from distnn_kernels.formula import identity, maximum, minimum, where

_UNCHANGED = Elementwise("nan_to_num", identity)
_NAN_TO_NUM = Elementwise(
    "nan_to_num",
    lambda x, nan, high, low: where(x != x, nan, where(x == math.inf, high, where(x == -math.inf, low, x))),
    lambda grad, x: where(x.abs() < math.inf, grad, 0),
)


@elementwise_op()
def nan_to_num(input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None) -> Any:
    if not input.is_floating_point():
        return _UNCHANGED, input
    largest = dtypes.LIMITS[input.dtype].max
    high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
    return _NAN_TO_NUM, input, float(nan or 0), float(high), float(low)


unary_op("frac", lambda x: x - x.trunc(), unchanged, domain=FLOAT_ONLY)
unary_op("deg2rad", lambda x: x * (math.pi / 180), lambda grad: grad * (math.pi / 180))
unary_op("rad2deg", lambda x: x * (180 / math.pi), lambda grad: grad * (180 / math.pi))

checked_binary_op(
    first_tensor,
    Elementwise(
        "copysign",
        lambda a, b: a.copysign(b),
        lambda grad, a, result: where(a == 0, 0, where(a == result, grad, -grad)),
        zero_gradient,
        domain=TO_FLOAT,
    ),
)
_SIGN_BIT = Elementwise("signbit", lambda x, one: one.copysign(x) < 0, domain=TO_FLOAT, compares=True)


@op()
def signbit(input: Tensor) -> Tensor:
    return _SIGN_BIT(input, 1)


def _hypot(a: Any, b: Any) -> Any:
    """Scaled by the longer side, so that no square overflows."""
    longer, shorter = maximum(a.abs(), b.abs()), minimum(a.abs(), b.abs())
    ratio = where(shorter == 0, 0, shorter / longer)
    return where((a.abs() == math.inf) | (b.abs() == math.inf), math.inf, longer * (1 + ratio * ratio).sqrt())


checked_binary_op(
    both_tensors,
    Elementwise(
        "hypot",
        _hypot,
        lambda grad, a, result: grad * (a / result),
        lambda grad, b, result: grad * (b / result),
        domain=FLOAT_ONLY,
    ),
)


def _ignoring_nan(name: str, first_wins: Any) -> None:
    chosen = Elementwise(
        name,
        lambda a, b: where(first_wins(a, b), a, b),
        lambda grad, a, b: where(first_wins(a, b), grad, 0),
        lambda grad, a, b: where(first_wins(a, b), 0, grad),
    )
    checked_binary_op(both_tensors, chosen, in_place=False)


_ignoring_nan("fmax", lambda a, b: (a >= b) | (b != b))
_ignoring_nan("fmin", lambda a, b: (a <= b) | (b != b))

_HEAVISIDE = Elementwise("heaviside", lambda x, at_zero: where(x == 0, at_zero, where(x > 0, 1, 0)))


@elementwise_op()
def heaviside(input: Tensor, values: Tensor) -> Any:
    if input.dtype is not values.dtype:
        raise RuntimeError(f"heaviside expects tensors of the same dtype, but got {input.dtype} and {values.dtype}")
    return _HEAVISIDE, input, values


@op(in_place=True)
def ldexp(input: Tensor, other: Tensor) -> Tensor:
    return input * other.to(dtypes.promote_types(input.dtype, other.dtype)).exp2()


@op(in_place=True)
def float_power(input: Any, exponent: Any) -> Tensor:
    base, exponent = (x.double() if isinstance(x, Tensor) else float(x) for x in (input, exponent))
    return base**exponent
