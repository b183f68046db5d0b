"""Comparisons, logic and selection."""

import math
import numbers
from typing import Any

from distnn.core import dtypes
from distnn.core.binding import bind, method
from distnn.core.tensor import Tensor
from distnn.ops.creation import number_for
from distnn.ops.declaration import export, op
from distnn.ops.elementwise import NOT_FLOAT, WHERE, Elementwise, elementwise_op
from distnn.ops.operands import both_tensors, checked_binary_op, either_tensor, first_tensor
from distnn_kernels.formula import Formula


def _comparison(name: str, formula: Formula, *aliases: str) -> None:
    checked_binary_op(first_tensor, Elementwise(name, formula, compares=True), *aliases, operator=name)


_comparison("eq", lambda a, b: a == b)
_comparison("ne", lambda a, b: a != b, "not_equal")
_comparison("lt", lambda a, b: a < b, "less")
_comparison("le", lambda a, b: a <= b, "less_equal")
_comparison("gt", lambda a, b: a > b, "greater")
_comparison("ge", lambda a, b: a >= b, "greater_equal")

checked_binary_op(both_tensors, Elementwise("logical_and", lambda a, b: (a != 0) & (b != 0), compares=True))
checked_binary_op(both_tensors, Elementwise("logical_or", lambda a, b: (a != 0) | (b != 0), compares=True))
checked_binary_op(both_tensors, Elementwise("logical_xor", lambda a, b: (a != 0) ^ (b != 0), compares=True))
checked_binary_op(either_tensor, Elementwise("bitwise_and", lambda a, b: a & b, domain=NOT_FLOAT), operator="and")
checked_binary_op(either_tensor, Elementwise("bitwise_or", lambda a, b: a | b, domain=NOT_FLOAT), operator="or")
checked_binary_op(either_tensor, Elementwise("bitwise_xor", lambda a, b: a ^ b, domain=NOT_FLOAT), operator="xor")
checked_binary_op(
    either_tensor, Elementwise("bitwise_left_shift", lambda a, b: a << b, domain=NOT_FLOAT), operator="lshift"
)
checked_binary_op(
    either_tensor, Elementwise("bitwise_right_shift", lambda a, b: a >> b, domain=NOT_FLOAT), operator="rshift"
)

_LOGICAL_NOT = Elementwise("logical_not", lambda x: x == 0, compares=True)
_BITWISE_NOT = Elementwise("bitwise_not", lambda x: ~x, domain=NOT_FLOAT)
_IS_NAN = Elementwise("isnan", lambda x: x != x, compares=True)
_IS_INF = Elementwise("isinf", lambda x: x.abs() == math.inf, compares=True)
_IS_FINITE = Elementwise("isfinite", lambda x: x - x == 0, compares=True)
_IS_CLOSE = Elementwise(
    "isclose",
    lambda a, b, rtol, atol: (a == b) | (((a - b).abs() <= atol + rtol * b.abs()) & ((a - b).abs() < math.inf)),
    compares=True,
)


@elementwise_op()
def logical_not(input: Tensor) -> Any:
    return _LOGICAL_NOT, input


@elementwise_op()
def bitwise_not(input: Tensor) -> Any:
    return _LOGICAL_NOT if input.dtype is dtypes.bool_ else _BITWISE_NOT, input


bind("__invert__", bitwise_not)


@op()
def isnan(input: Tensor) -> Tensor:
    return _IS_NAN(input)


@op()
def isinf(input: Tensor) -> Tensor:
    return _IS_INF(input) if input.is_floating_point() else _IS_NAN(input)


@op()
def isfinite(input: Tensor) -> Tensor:
    return _IS_FINITE(input)


@op()
def isposinf(input: Tensor) -> Tensor:
    return input == math.inf


@op()
def isneginf(input: Tensor) -> Tensor:
    return input == -math.inf


@op()
def isclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    both_tensors("isclose", input, other)
    if input.dtype is not other.dtype:
        raise RuntimeError(f"isclose: {input.dtype} did not match {other.dtype}")
    if rtol < 0 or atol < 0:
        raise RuntimeError(f"rtol and atol must be greater than or equal to zero, but got {rtol} and {atol}")
    close = _IS_CLOSE(input, other, float(rtol), float(atol))
    return close | (isnan(input) & isnan(other)) if equal_nan else close


@op()
def allclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    return bool(isclose(input, other, rtol, atol, equal_nan).all())


@op()
def equal(input: Tensor, other: Tensor) -> bool:
    return input.shape == other.shape and bool((input == other).all())


@method()
def __contains__(self: Tensor, element: Any) -> bool:
    if not isinstance(element, Tensor | numbers.Real):
        raise RuntimeError(f"`in` looks for a Tensor or a number in a tensor, not for a {type(element).__name__}")
    return bool((self == element).any())


def _checked_mask(mask: Tensor, name: str) -> Tensor:
    if not isinstance(mask, Tensor):
        raise TypeError(f"{name} expected a boolean tensor, but got {type(mask).__name__}")
    if mask.dtype is not dtypes.bool_:
        raise RuntimeError(f"{name} expected a boolean tensor, but got a tensor with dtype {mask.dtype}")
    return mask


@op(method=False)
def where(condition: Tensor, input: Any = None, other: Any = None) -> Any:
    if input is None and other is None:
        return condition.nonzero(as_tuple=True)
    return WHERE(_checked_mask(condition, "where"), input, other)


bind("where", lambda self, condition, other: where(condition, self, other))


@elementwise_op()
def masked_fill(input: Tensor, mask: Tensor, value: Any) -> Any:
    if isinstance(value, Tensor) and value.ndim:
        raise RuntimeError(f"masked_fill only supports a 0-dimensional value tensor, but got {value.ndim} dimension(s)")
    value = value.to(input.dtype) if isinstance(value, Tensor) else number_for(input.dtype, value)
    return WHERE, _checked_mask(mask, "masked_fill"), value, input


export("is_tensor", lambda obj: isinstance(obj, Tensor))
