"""Elementwise formulas: plain Python functions that every device evaluates over its own operands.

A formula uses arithmetic, comparisons, `& | ~`, the methods of `Operand` and the functions below.
It never branches on a value. Tensors offer the same methods, so a formula also runs on them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

Formula = Callable[..., Any]


class Position(NamedTuple):
    """An operand whose value is each element's index in the logical, row-major order of `shape`."""

    shape: tuple[int, ...]


class Bits(int):
    """An integer operand that reaches the formula as 64 bits, not converted to the formula's dtype."""


def _forward(name: str) -> Callable[..., Any]:
    return lambda self, *others: self.apply(name, self, *others)


def _reflected(name: str) -> Callable[..., Any]:
    return lambda self, other: self.apply(name, other, self)


class Operand:
    """What a formula may do with a value. A device supplies `apply`."""

    def apply(self, name: str, *operands: Any) -> Any:
        raise NotImplementedError

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on a value; use where()")

    __add__, __radd__ = _forward("add"), _reflected("add")
    __sub__, __rsub__ = _forward("sub"), _reflected("sub")
    __mul__, __rmul__ = _forward("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _forward("div"), _reflected("div")  # truncates integers
    __pow__, __rpow__ = _forward("pow"), _reflected("pow")
    __and__, __or__, __xor__ = _forward("and"), _forward("or"), _forward("xor")
    __lshift__, __rshift__ = _forward("shift_left"), _forward("shift_right")
    __lt__, __le__, __gt__, __ge__ = _forward("<"), _forward("<="), _forward(">"), _forward(">=")
    __eq__, __ne__ = _forward("=="), _forward("!=")
    __neg__, __invert__ = _forward("neg"), _forward("not")
    _choose = _forward("where")

    abs, copysign, fmod, sqrt = map(_forward, ["abs", "copysign", "fmod", "sqrt"])
    floor, ceil, round, trunc = map(_forward, ["floor", "ceil", "round", "trunc"])
    exp, expm1, erf, erfc, lgamma = map(_forward, ["exp", "expm1", "erf", "erfc", "lgamma"])
    log, log1p, log2, log10 = map(_forward, ["log", "log1p", "log2", "log10"])
    sinh, cosh, tanh = map(_forward, ["sinh", "cosh", "tanh"])
    sin, cos, tan = map(_forward, ["sin", "cos", "tan"])
    asin, acos, atan, atan2 = map(_forward, ["asin", "acos", "atan", "atan2"])
    uniform = _forward("uniform")  # position.uniform(key): a counter-based random number in [0, 1)


def where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    if isinstance(condition, bool):
        return chosen if condition else otherwise
    return condition._choose(chosen, otherwise)


def maximum(a: Any, b: Any) -> Any:
    """The larger one, or NaN if either is."""
    return where((a > b) | (a != a), a, b)


def minimum(a: Any, b: Any) -> Any:
    """The smaller one, or NaN if either is."""
    return where((a < b) | (a != a), a, b)


def sigmoid(x: Any) -> Any:
    # On tensors, differentiating the formula op by op would give NaN where the exponential overflows.
    return 1 / (1 + (-x).exp()) if isinstance(x, Operand) else x.sigmoid()


def identity(x: Any) -> Any:
    return x


class _Symbol(Operand):
    def __init__(self, steps: list[str], step: str) -> None:
        self.steps, self.number = steps, len(steps)
        steps.append(step)

    def __repr__(self) -> str:
        return f"${self.number}"

    def apply(self, name: str, *operands: Any) -> "_Symbol":
        return _Symbol(self.steps, f"{name}{operands}")


def describe(formula: Formula, arity: int) -> str:
    """The formula's steps as text: two formulas with the same text compute the same thing."""
    steps: list[str] = []
    results = formula(*[_Symbol(steps, "input") for _ in range(arity)])
    return ";".join([*steps, repr(results)])
