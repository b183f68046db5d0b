"""Tensors that modules register and optimizers train."""

import copy
from typing import Any

from distnn.core.tensor import Tensor
from distnn.ops.copying import leaf_of_type, user_attributes
from distnn.ops.creation import empty


class Parameter(Tensor):
    """A leaf that shares `data`'s memory. Assigning one to a module's attribute registers it."""

    def __init__(self, data: Tensor | None = None, requires_grad: bool = True) -> None:
        data = empty(0) if data is None else data
        if not isinstance(data, Tensor):
            raise TypeError(f"Parameter takes a Tensor, not {type(data).__name__}")
        self._array, self._storage, self._device = data._exposed(), data._storage, data._device
        self.requires_grad_(requires_grad)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Tensor:
        """A copy has memory of its own, and no gradient."""
        twin = memo[id(self)] = leaf_of_type(type(self), self.detach().clone(), self.requires_grad)
        vars(twin).update(copy.deepcopy(user_attributes(self), memo))
        return twin

    def __repr__(self) -> str:
        return "Parameter containing:\n" + super().__repr__()
