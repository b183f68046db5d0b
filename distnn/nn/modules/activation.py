"""Activation layers."""

from distnn.core.tensor import Tensor
from distnn.nn import functional as F
from distnn.nn.modules.module import Module

__all__ = ["ReLU"]


class ReLU(Module):
    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace

    def forward(self, input: Tensor) -> Tensor:
        return F.relu(input, self.inplace)

    def extra_repr(self) -> str:
        return "inplace=True" if self.inplace else ""
