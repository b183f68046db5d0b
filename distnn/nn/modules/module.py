"""The base of all layers and models."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

from distnn.autograd import no_grad
from distnn.autograd.attributes import clear_gradients
from distnn.core.tensor import Tensor
from distnn.nn.modules.members import members
from distnn.nn.parameter import Parameter

__all__ = ["Module"]


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not self.missing_keys and not self.unexpected_keys:
            return "<All keys matched successfully>"
        return f"_IncompatibleKeys(missing_keys={self.missing_keys}, unexpected_keys={self.unexpected_keys})"


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


class Module:
    """Assigning a Parameter or a Module to an attribute registers it. Subclasses define `forward`."""

    training: bool
    _parameter_names: dict[str, bool]
    _buffer_names: dict[str, bool]  # true for those that `state_dict` holds
    _module_names: dict[str, bool]
    _parameters, _buffers, _modules = members("_parameter_names"), members("_buffer_names"), members("_module_names")

    def __init__(self) -> None:
        self.__dict__.update(training=True, _parameter_names={}, _buffer_names={}, _module_names={})

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f'Module [{type(self).__name__}] is missing the required "forward" function')

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        state = self.__dict__
        if isinstance(value, Parameter) or name in state.get("_parameter_names", ()):
            self._register("_parameter_names", name, value, Parameter, replaces=True)
        elif isinstance(value, Module) or name in state.get("_module_names", ()):
            self._register("_module_names", name, value, Module, replaces=True)
        elif name in state.get("_buffer_names", ()):
            self._register("_buffer_names", name, value, Tensor)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        for names in (self._parameter_names, self._buffer_names, self._module_names):
            names.pop(name, None)

    def _register(self, registry: str, name: str, value: Any, kind: type, replaces: bool = False) -> None:
        if registry not in self.__dict__:
            raise AttributeError(f"cannot assign {name!r} before Module.__init__() call")
        if not isinstance(name, str):
            raise TypeError(f"a member's name should be a string, not {type(name).__name__}")
        if not name or "." in name:
            raise KeyError(f"a member's name can't be empty or contain '.', but got {name!r}")
        if value is not None and not isinstance(value, kind):
            raise TypeError(f"cannot assign {type(value).__name__!r} as {name!r} ({kind.__name__} or None expected)")
        names = self.__dict__[registry]
        if name not in names:
            if replaces and name in self.__dict__:
                delattr(self, name)
            if hasattr(self, name) and not (replaces and not hasattr(getattr(type(self), name), "__get__")):
                raise KeyError(f"attribute {name!r} already exists")
            names[name] = True
        self.__dict__[name] = value

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        self._register("_parameter_names", name, param, Parameter)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        self._register("_buffer_names", name, tensor, Tensor)
        self._buffer_names[name] = persistent

    def add_module(self, name: str, module: "Module | None") -> None:
        self._register("_module_names", name, module, Module)

    def named_modules(
        self, memo: "set[Module] | None" = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, "Module"]]:
        memo = set() if memo is None else memo
        if self not in memo:
            if remove_duplicate:
                memo.add(self)
            yield prefix, self
            for name in self._module_names:
                if (child := self.__dict__[name]) is not None:
                    yield from child.named_modules(memo, _joined(prefix, name), remove_duplicate)

    def _named(self, registry: str, prefix: str, recurse: bool, remove_duplicate: bool) -> Iterator[tuple[str, Any]]:
        seen = set()
        for path, module in self.named_modules(None, prefix, remove_duplicate) if recurse else [(prefix, self)]:
            for name in module.__dict__[registry]:
                member = module.__dict__[name]
                if member is not None and not (remove_duplicate and id(member) in seen):
                    seen.add(id(member))
                    yield _joined(path, name), member

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        return self._named("_parameter_names", prefix, recurse, remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        return self._named("_buffer_names", prefix, recurse, remove_duplicate)

    def named_children(self) -> Iterator[tuple[str, "Module"]]:
        return self._named("_module_names", "", False, True)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def children(self) -> Iterator["Module"]:
        return (child for _, child in self.named_children())

    def modules(self) -> Iterator["Module"]:
        return (module for _, module in self.named_modules())

    def apply(self, fn: Callable[["Module"], Any]) -> Self:
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def train(self, mode: bool = True) -> Self:
        if not isinstance(mode, bool):
            raise ValueError(f"training mode is expected to be boolean, but got {mode!r}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        clear_gradients(self.parameters(), set_to_none)

    def _stored(self) -> Iterator[tuple[str, Tensor]]:
        """Every name under which a parameter or a persistent buffer is reached."""
        for path, module in self.named_modules(remove_duplicate=False):
            for name, kept in itertools.chain(module._parameter_names.items(), module._buffer_names.items()):
                if kept and (tensor := module.__dict__[name]) is not None:
                    yield _joined(path, name), tensor

    def state_dict(self) -> dict[str, Tensor]:
        """Parameters and persistent buffers by name. They share memory with the module's own."""
        return OrderedDict((name, tensor.detach()) for name, tensor in self._stored())

    def load_state_dict(self, state_dict: Mapping[str, Tensor], strict: bool = True) -> IncompatibleKeys:
        """Copy values in. If anything is wrong with them, nothing changes."""
        own = dict(self._stored())
        keys = IncompatibleKeys(
            [key for key in own if key not in state_dict], [key for key in state_dict if key not in own]
        )
        faults = [
            f"{kind} key(s) in state_dict: {names}"
            for kind, names in zip(("Missing", "Unexpected"), keys)
            if names and strict
        ]
        pairs = {key: (own[key], state_dict[key]) for key in own if key in state_dict}
        for key, (target, source) in pairs.items():
            if not isinstance(source, Tensor) or source.shape != target.shape:
                found = list(source.shape) if isinstance(source, Tensor) else type(source).__name__
                faults.append(f"size mismatch for {key}: got {found}, but the model has {list(target.shape)}")
        if faults:
            raise RuntimeError("\n\t".join([f"Error(s) in loading state_dict for {type(self).__name__}:", *faults]))
        with no_grad():
            for target, source in pairs.values():
                target.copy_(source)
        return keys

    def extra_repr(self) -> str:
        return ""

    def __repr__(self) -> str:
        extra = self.extra_repr().splitlines()
        lines = extra + [f"({name}): {child!r}" for name, child in self._modules.items()]
        body = "".join(extra) if len(lines) == len(extra) <= 1 else "\n".join(["", *lines]).replace("\n", "\n  ") + "\n"
        return f"{type(self).__name__}({body})"
