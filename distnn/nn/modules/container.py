"""Modules that hold other modules."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, Self

from distnn.nn.modules.module import Module

__all__ = ["Sequential"]


class Sequential(Module):
    """Calls its modules in order. It takes them one by one, or named in an OrderedDict."""

    def __init__(self, *args: Any) -> None:
        super().__init__()
        named = args[0].items() if len(args) == 1 and isinstance(args[0], Mapping) else enumerate(args)
        for name, module in named:
            self.add_module(str(name), module)

    def __len__(self) -> int:
        return len(self._module_names)

    def __iter__(self) -> Iterator[Module]:
        return map(self.__dict__.__getitem__, self._module_names)

    def __getitem__(self, index: int | slice) -> Any:
        return (
            type(self)(OrderedDict(list(self._modules.items())[index]))
            if isinstance(index, slice)
            else list(self)[index]
        )

    def append(self, module: Module) -> Self:
        self.add_module(str(len(self)), module)
        return self

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input
