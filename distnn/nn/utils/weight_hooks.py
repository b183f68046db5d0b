"""Weights that a forward pre-hook computes from other parameters, and leaves in a plain attribute."""

from typing import Any

from distnn.autograd import no_grad
from distnn.core.tensor import Tensor
from distnn.nn.modules.module import Module
from distnn.nn.parameter import Parameter


class WeightHook:
    suffixes: tuple[str, ...]  # the weight's name plus these are the members that it is computed from

    def __init__(self, name: str) -> None:
        self.name = name

    def compute_weight(self, module: Module) -> Tensor:
        raise NotImplementedError

    def __call__(self, module: Module, inputs: Any) -> None:
        setattr(module, self.name, self.compute_weight(module))

    def sources(self, module: Module) -> list[Tensor]:
        return [getattr(module, self.name + suffix) for suffix in self.suffixes]

    @classmethod
    def _keys(cls, module: Module, name: str) -> list[int]:
        return [key for key, hook in module._forward_pre_hooks.items() if isinstance(hook, cls) and hook.name == name]

    def weight_to_replace(self, module: Module) -> Parameter:
        if self._keys(module, self.name):
            raise RuntimeError(f"Cannot register two {type(self).__name__} hooks on the same parameter {self.name}")
        if module._parameters.get(self.name) is None:
            raise ValueError(f"{type(module).__name__} has no parameter named {self.name!r}")
        return module._parameters[self.name]

    def attach(self, module: Module, *sources: Tensor) -> None:
        """Put `sources` in the weight's place."""
        delattr(module, self.name)
        for suffix, source in zip(self.suffixes, sources, strict=True):
            register: Any = module.register_parameter if isinstance(source, Parameter) else module.register_buffer
            register(self.name + suffix, source)
        module.register_forward_pre_hook(self)

    @classmethod
    @no_grad()
    def detach(cls, module: Module, name: str) -> None:
        """Make the weight a parameter again, with its present value."""
        keys = cls._keys(module, name)
        if not keys:
            raise ValueError(f"{type(module).__name__} has no {cls.__name__} hook on {name!r}")
        hook: Any = module._forward_pre_hooks.pop(keys[0])
        weight = Parameter(hook.compute_weight(module), hook.sources(module)[0].requires_grad)
        for suffix in ("", *hook.suffixes):
            delattr(module, name + suffix)
        module.register_parameter(name, weight)
