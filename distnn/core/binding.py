"""Give `Tensor` the methods and properties that higher layers define."""

from collections.abc import Callable
from typing import Any, TypeVar

from distnn.core.tensor import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

BOUND: dict[str, Any] = {}


def bind(name: str, member: Any) -> None:
    if name in BOUND:
        raise ValueError(f"Tensor.{name} is defined twice")
    BOUND[name] = member
    setattr(Tensor, name, member)


def method(*names: str) -> Callable[[Function], Function]:
    """Make a function a Tensor method, under its own name unless others are given."""

    def register(function: Function) -> Function:
        for name in names or (function.__name__,):
            bind(name, function)
        return function

    return register
