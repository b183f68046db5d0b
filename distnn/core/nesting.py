"""Tensors inside tuples, lists, dicts and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

from distnn.core.tensor import Tensor


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """`value` rebuilt with `function(tensor)` in the place of each tensor."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, tuple | list):
        parts = [map_tensors(function, part) for part in value]
        if all(new is old for new, old in zip(parts, value)):
            return value
        return value._make(parts) if hasattr(value, "_make") else type(value)(parts)
    if isinstance(value, dict):
        rebuilt = copy.copy(value)
        for key, part in value.items():
            rebuilt[key] = map_tensors(function, part)
        return rebuilt
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        twin = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(twin, field.name, map_tensors(function, getattr(value, field.name)))
        return twin
    return value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found
