"""Which operands of a two-operand op may be plain numbers."""

from collections.abc import Callable
from typing import Any

from distnn.core.tensor import Tensor
from distnn.ops.elementwise import Elementwise, elementwise_op

Rule = Callable[[str, Any, Any], None]


def _refusal(name: str, wanted: str, input: Any, other: Any) -> TypeError:
    return TypeError(f"{name}() needs {wanted}, but got {type(input).__name__} and {type(other).__name__}")


def both_tensors(name: str, input: Any, other: Any) -> None:
    if not (isinstance(input, Tensor) and isinstance(other, Tensor)):
        raise _refusal(name, "two tensors", input, other)


def first_tensor(name: str, input: Any, other: Any) -> None:
    if not isinstance(input, Tensor):
        raise _refusal(name, "a tensor as its first operand", input, other)


def either_tensor(name: str, input: Any, other: Any) -> None:
    if not (isinstance(input, Tensor) or isinstance(other, Tensor)):
        raise _refusal(name, "at least one tensor", input, other)


def checked_binary_op(
    rule: Rule, chosen: Elementwise, *aliases: str, in_place: bool = True, operator: str = ""
) -> Callable[..., Tensor]:
    """`binary_op`, for operands that keep to `rule`."""

    def choose(input: Any, other: Any) -> Any:
        rule(chosen.name, input, other)
        return chosen, input, other

    choose.__name__ = choose.__qualname__ = chosen.name
    return elementwise_op(chosen.name, *aliases, in_place=in_place, operator=operator)(choose)
