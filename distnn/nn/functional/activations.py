"""Activation functions."""

from distnn.core.tensor import Tensor
from distnn.ops import transcendental

__all__ = ["relu"]


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    return input.relu_() if inplace else transcendental.relu(input)
