"""Tensors that modules register and optimizers train."""

import copy
from typing import Any

from distnn.core.tensor import Tensor
from distnn.ops.copying import leaf_of_type, user_attributes
from distnn.ops.creation import empty


class Parameter(Tensor):
    """A leaf that shares `data`'s memory. Assigning one to a module's attribute registers it."""

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> "Parameter":
        data = empty(0) if data is None else data
        if not isinstance(data, Tensor):
            raise TypeError(f"Parameter takes a Tensor, not {type(data).__name__}")
        return leaf_of_type(cls, data, requires_grad)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """`__new__` does the work, since that is what subclasses written for PyTorch override."""

    def __deepcopy__(self, memo: dict[Any, Any]) -> Tensor:
        """A copy has memory of its own, and no gradient."""
        twin = memo[id(self)] = leaf_of_type(type(self), self.detach().clone(), self.requires_grad)
        vars(twin).update(copy.deepcopy(user_attributes(self), memo))
        return twin

    def __repr__(self) -> str:
        return "Parameter containing:\n" + super().__repr__()
