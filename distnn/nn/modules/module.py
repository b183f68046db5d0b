"""The base of all layers and models."""

from collections.abc import Callable, Iterator
from typing import Any, Self

from distnn.autograd import no_grad
from distnn.autograd.attributes import clear_gradients
from distnn.autograd.modes import mode
from distnn.core import devices, dtypes
from distnn.core.tensor import Tensor
from distnn.nn.modules.members import members
from distnn.nn.modules.module_calls import Hooked
from distnn.nn.modules.module_state import Stateful
from distnn.nn.parameter import Parameter
from distnn.ops.conversion import destination
from distnn.ops.creation import empty_like

__all__ = ["Buffer", "Module"]

_TABLES = """
    _parameter_names _buffer_names _module_names
    _forward_pre_hooks _forward_hooks _backward_pre_hooks _backward_hooks _hooks_with_kwargs _hooks_always_called
    _state_dict_pre_hooks _state_dict_hooks _load_state_dict_pre_hooks _load_state_dict_post_hooks
""".split()


def Buffer(data: Tensor, *, persistent: bool = True) -> Tensor:
    """An alias of `data` that assignment to a module's attribute registers as a buffer."""
    buffer = data.detach().requires_grad_(data.requires_grad)
    buffer._is_persistent_buffer = persistent
    return buffer


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


class Module(Hooked, Stateful):
    """Assigning a Parameter or a Module to an attribute registers it. Subclasses define `forward`."""

    training: bool
    _module_names: dict[str, bool]
    _parameters, _buffers, _modules = members("_parameter_names"), members("_buffer_names"), members("_module_names")

    def __init__(self) -> None:
        self.__dict__.update({name: {} for name in _TABLES}, training=True)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f'Module [{type(self).__name__}] is missing the required "forward" function')

    def __getattr__(self, name: str) -> Any:
        """Members are found without this. It is for the PyTorch code that calls it by name."""
        if name not in self.__dict__:
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        return self.__dict__[name]

    def __setattr__(self, name: str, value: Any) -> None:
        state = self.__dict__
        if isinstance(value, Parameter) or name in state.get("_parameter_names", ()):
            self._register("_parameter_names", name, value, Parameter, replaces=True)
        elif isinstance(value, Module) or name in state.get("_module_names", ()):
            self._register("_module_names", name, value, Module, replaces=True)
        elif isinstance(value, Tensor) and "_is_persistent_buffer" in value.__dict__:
            self._register("_buffer_names", name, value, Tensor, replaces=True)
            self._buffer_names[name] = value._is_persistent_buffer
        elif name in state.get("_buffer_names", ()):
            self._register("_buffer_names", name, value, Tensor)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        for names in (self._parameter_names, self._buffer_names, self._module_names):
            names.pop(name, None)

    def _register(self, registry: str, name: str, value: Any, kind: Any, replaces: bool = False) -> None:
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
            # A plain class attribute is only a default, which an assignment may hide; a method or a property is not.
            if hasattr(getattr(type(self), name, None), "__get__") if replaces else hasattr(self, name):
                raise KeyError(f"attribute {name!r} already exists")
            names[name] = True
        self.__dict__[name] = value
        if kind is Parameter and value is not None and mode.on_new_parameter:
            mode.on_new_parameter(value)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        self._register("_parameter_names", name, param, Parameter)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        self._register("_buffer_names", name, tensor, Tensor)
        self._buffer_names[name] = persistent

    def add_module(self, name: str, module: "Module | None") -> None:
        self._register("_module_names", name, module, Module)

    register_module = add_module

    def _member_at(self, target: str, kind: Any) -> Any:
        found = self
        for name in target.split(".") if target else ():
            found = getattr(found, name)
        if not isinstance(found, kind):
            raise AttributeError(f"`{target}` is not a {kind.__name__}")
        return found

    def get_submodule(self, target: str) -> "Module":
        return self._member_at(target, Module)

    def get_parameter(self, target: str) -> Parameter:
        return self._member_at(target, Parameter)

    def get_buffer(self, target: str) -> Tensor:
        path, _, name = target.rpartition(".")
        if name not in self.get_submodule(path)._buffer_names:
            raise AttributeError(f"`{target}` is not a buffer")
        return self._member_at(target, Tensor)

    def set_submodule(self, target: str, module: "Module", strict: bool = False) -> None:
        path, _, name = target.rpartition(".")
        parent = self.get_submodule(path)
        if strict or hasattr(parent, name):
            parent.get_submodule(name)
        parent.add_module(name, module)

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

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Replace each tensor by `fn` of it. Parameters stay the same objects, so optimizers and ties hold."""
        for child in self.children() if recurse else ():
            child._apply(fn)
        with no_grad():
            for parameter in self.parameters(recurse=False):
                if (changed := fn(parameter)) is not parameter:
                    parameter.data = changed
                if parameter.grad is not None:
                    parameter.grad = fn(parameter.grad)
        for name, buffer in self._buffers.items():
            if buffer is not None:
                self._buffers[name] = fn(buffer)
        return self

    def to(self, *args: Any, device: Any = None, dtype: Any = None, non_blocking: bool = False, **options: Any) -> Self:
        """Move parameters and buffers; a dtype applies to the floating-point ones."""
        device, dtype = destination(args, device, dtype)
        if dtype is not None and not dtypes.checked(dtype, dtypes.float32).is_floating_point:
            raise TypeError(f"nn.Module.to only accepts floating point dtypes, but got desired dtype={dtype}")
        devices.resolve(device)

        def convert(tensor: Tensor) -> Tensor:
            layout = options if tensor.ndim in (4, 5) else {}  # a memory_format is for images
            return tensor.to(device, dtype if tensor.is_floating_point() else None, **layout)

        if unknown := options.keys() - {"memory_format"}:
            raise TypeError(f"to() got unexpected keyword arguments {sorted(unknown)}")
        return self._apply(convert)

    def to_empty(self, *, device: Any, recurse: bool = True) -> Self:
        return self._apply(lambda tensor: empty_like(tensor, device=device), recurse)

    def share_memory(self) -> Self:
        return self._apply(lambda tensor: tensor.share_memory_())

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self, device: Any = None) -> Self:
        return self.to("cuda" if device is None else device)

    def type(self, dst_type: Any) -> Self:
        return self._apply(lambda tensor: tensor.type(dst_type))

    def half(self) -> Self:
        return self.to(dtypes.float16)

    def bfloat16(self) -> Self:
        return self.to(dtypes.bfloat16)

    def float(self) -> Self:
        return self.to(dtypes.float32)

    def double(self) -> Self:
        return self.to(dtypes.float64)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing, like `distnn.compile`: the kernels are compiled already."""

    def _get_name(self) -> str:
        return type(self).__name__

    def extra_repr(self) -> str:
        return ""

    def __repr__(self) -> str:
        extra = self.extra_repr().splitlines()
        lines = extra + [f"({name}): {child!r}" for name, child in self._modules.items()]
        body = "".join(extra) if len(lines) == len(extra) <= 1 else "\n".join(["", *lines]).replace("\n", "\n  ") + "\n"
        return f"{self._get_name()}({body})"
