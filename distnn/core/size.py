"""Shapes, and the arguments that name shapes and dimensions."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any


class Size(tuple[int, ...]):
    __slots__ = ()

    def numel(self) -> int:
        return math.prod(self)

    def __getitem__(self, index: Any) -> Any:
        found = tuple.__getitem__(self, index)
        return Size(found) if type(index) is slice else found

    def __add__(self, other: Any) -> "Size":
        return Size(tuple.__add__(self, other))

    def __radd__(self, other: Any) -> "Size":
        return Size((*other, *self)) if isinstance(other, tuple) else NotImplemented

    def __repr__(self) -> str:
        return f"distnn.Size({list(self)})"


def integers(arguments: Sequence[Any]) -> tuple[int, ...]:
    """The integers of `f(2, 3)` or of `f((2, 3))`."""
    if len(arguments) == 1 and isinstance(arguments[0], tuple | list):
        arguments = arguments[0]
    return tuple(map(operator.index, arguments))


def new_shape(arguments: Sequence[Any]) -> tuple[int, ...]:
    shape = integers(arguments)
    if shape and min(shape) < 0:
        raise RuntimeError(f"Trying to create tensor with negative dimension {min(shape)}: {list(shape)}")
    return shape


def axis_of(dim: Any, ndim: int) -> int:
    """A dimension counted from the front. A scalar counts as having one."""
    dim, ndim = operator.index(dim), ndim or 1
    if not -ndim <= dim < ndim:
        raise IndexError(f"Dimension out of range (expected to be in range of [{-ndim}, {ndim - 1}], but got {dim})")
    return dim % ndim


def axes_of(dims: Any, ndim: int) -> tuple[int, ...]:
    """One dimension or several, counted from the front, in the order given."""
    axes = tuple(axis_of(dim, ndim) for dim in (dims if isinstance(dims, tuple | list | range) else (dims,)))
    if len(set(axes)) < len(axes):
        raise RuntimeError(f"dim {max(axes, key=axes.count)} appears multiple times in the list of dims")
    return axes


def broadcast(shapes: Iterable[Sequence[int]]) -> tuple[int, ...]:
    result: tuple[int, ...] = ()
    for shape in shapes:
        ndim = max(len(result), len(shape))
        pairs = list(zip((1,) * (ndim - len(result)) + result, (1,) * (ndim - len(shape)) + tuple(shape)))
        for dim, (a, b) in reversed(list(enumerate(pairs))):
            if a != b and 1 not in (a, b):
                raise RuntimeError(
                    f"The size of tensor a ({a}) must match the size of tensor b ({b}) at non-singleton dimension {dim}"
                    f" (shapes {list(result)} and {list(shape)})"
                )
        result = tuple(b if a == 1 else a for a, b in pairs)
    return result


def per_axis(value: Any, count: int, name: str) -> tuple[int, ...]:
    """An argument such as `stride`: one integer for all of `count` axes, or one for each."""
    if type(value) is int:
        return (value,) * count
    if type(value) is tuple and len(value) == count:
        return tuple(map(operator.index, value))
    values = integers((value,))
    if len(values) not in (1, count):
        raise RuntimeError(f"expected {name} to be a single integer or {count} of them, but got {list(values)}")
    return values * count if len(values) == 1 else values
