"""Make a module's tensor a function of other tensors, which are trained in its place."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from distnn.autograd import no_grad
from distnn.core.tensor import Tensor
from distnn.nn.modules.container import ModuleDict, ModuleList
from distnn.nn.modules.module import Module
from distnn.nn.parameter import Parameter

AnyModule = TypeVar("AnyModule", bound=Module)


class _Cache(threading.local):
    values: "dict[ParametrizationList, Tensor] | None" = None


_cache = _Cache()


@contextlib.contextmanager
def cached() -> Iterator[None]:
    """Within this block, each parametrized tensor is computed once."""
    outer = _cache.values
    _cache.values = {} if outer is None else outer
    try:
        yield
    finally:
        _cache.values = outer


def _register(module: Module, name: str, tensor: Tensor) -> None:
    if isinstance(tensor, Parameter):
        module.register_parameter(name, tensor)
    else:
        module.register_buffer(name, tensor)


def _inverted(parametrization: Any, value: Any) -> Any:
    """Without a usable `right_inverse`, a value stands for itself."""
    with no_grad(), contextlib.suppress(NotImplementedError):
        return parametrization.right_inverse(value) if hasattr(parametrization, "right_inverse") else value
    return value


def _check_alike(result: Any, like: Tensor, source: str, shapes_too: bool = True) -> None:
    if not isinstance(result, Tensor):
        raise ValueError(f"{source} must return a tensor, but returned {type(result).__name__}")
    if (result.dtype, result.device) != (like.dtype, like.device) or (shapes_too and result.shape != like.shape):
        raise ValueError(
            f"{source} may not change a tensor of {like.dtype} {list(like.shape)} on {like.device} "
            f"to one of {result.dtype} {list(result.shape)} on {result.device}"
        )


class ParametrizationList(ModuleList):
    """One tensor's parametrizations, and their input: `original`, or `original0`, `original1`, ..."""

    original: Tensor

    def __init__(self, modules: Sequence[Module], original: Tensor, unsafe: bool = False) -> None:
        if not modules:
            raise ValueError("ParametrizationList requires one or more modules.")
        super().__init__(modules)
        self.unsafe, before = unsafe, original.data
        inputs: Any = original
        for module in reversed(modules):
            inputs = _inverted(module, inputs)
        self.is_tensor = isinstance(inputs, Tensor)
        if not self.is_tensor and not (isinstance(inputs, Sequence) and all(isinstance(x, Tensor) for x in inputs)):
            raise ValueError(f"right_inverse must return a tensor or a sequence of them, but returned {inputs!r}")
        self.ntensors = 1 if self.is_tensor else len(inputs)
        if self.is_tensor:  # the same object, which an optimizer may already hold
            _register(self, "original", original)
            self._store([inputs])
        else:
            for name, part in zip(self._original_names(), inputs):
                part = Parameter(part, False) if isinstance(original, Parameter) else part.detach()
                _register(self, name, part.requires_grad_(original.requires_grad))
        if not unsafe:
            try:
                _check_alike(self(), before, "without unsafe=True, a parametrization")
            except ValueError:
                original.data = before
                raise

    def _original_names(self) -> list[str]:
        return ["original"] if self.is_tensor else [f"original{number}" for number in range(self.ntensors)]

    def _store(self, values: Any) -> None:
        if not isinstance(values, Sequence) or len(values) != self.ntensors:
            raise ValueError(f"right_inverse must return {self.ntensors} tensors, but returned {values!r}")
        originals = [getattr(self, name) for name in self._original_names()]
        for original, value in zip(originals, values):
            _check_alike(value, original, "right_inverse", shapes_too=False)
        for original, value in zip(originals, values):
            if value is not original:
                original.data = value

    @no_grad()
    def right_inverse(self, value: Any) -> None:
        """Change the originals so that they give `value`."""
        for module in reversed(list(self)):
            if not hasattr(module, "right_inverse"):
                raise RuntimeError(f"parametrization {type(module).__name__} does not implement right_inverse.")
            value = module.right_inverse(value)
        self._store([value] if self.is_tensor else value)

    def forward(self) -> Tensor:
        inputs = [getattr(self, name) for name in self._original_names()]
        for module in self:
            inputs = [module(*inputs)]
        return inputs[0]


def _computed(name: str) -> property:
    def read(module: Any) -> Tensor:
        steps, values = module.parametrizations[name], _cache.values
        if values is None:
            return steps()
        if steps not in values:
            values[steps] = steps()
        return values[steps]

    return property(read, lambda module, value: module.parametrizations[name].right_inverse(value))


@functools.cache
def _parametrized_class(plain: type, names: tuple[str, ...]) -> Any:
    """A subclass in which these attributes are computed. It has no importable name, so pickles say how to make it."""

    def reduce(module: Module, protocol: int) -> tuple[Any, ...]:
        return _blank_module, (plain, names), module.__getstate__()

    members = {name: _computed(name) for name in names} | {"__reduce_ex__": reduce, "_plain_class": plain}
    return type(f"Parametrized{plain.__name__}", (plain,), members) if names else plain


def _blank_module(plain: type, names: tuple[str, ...]) -> Module:
    return object.__new__(_parametrized_class(plain, names))


def _refresh_class(module: Any) -> None:
    module.__class__ = _parametrized_class(type_before_parametrizations(module), tuple(module.parametrizations))


def type_before_parametrizations(module: Module) -> type:
    return getattr(module, "_plain_class", type(module))


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    table = getattr(module, "parametrizations", None)
    return isinstance(table, ModuleDict) and (len(table) > 0 if tensor_name is None else tensor_name in table)


def register_parametrization(
    module: AnyModule, tensor_name: str, parametrization: Module, *, unsafe: bool = False
) -> AnyModule:
    """From now on, the named tensor is `parametrization(what it was)`. Only if `unsafe` may that change its shape.

    If the parametrization has a `right_inverse`, the tensor keeps its value, and can be assigned to.
    """
    parametrization.train(module.training)
    if is_parametrized(module, tensor_name):
        if not unsafe:
            before = getattr(module, tensor_name)
            _check_alike(after := parametrization(before), before, "without unsafe=True, a parametrization")
            _check_alike(_inverted(parametrization, after), before, "without unsafe=True, right_inverse")
        module.parametrizations[tensor_name].append(parametrization).unsafe |= unsafe
        return module
    original = module._parameters.get(tensor_name, module._buffers.get(tensor_name))
    if original is None:
        raise ValueError(f"{type(module).__name__} has no parameter or buffer named {tensor_name!r}")
    steps = ParametrizationList([parametrization], original, unsafe)
    delattr(module, tensor_name)
    if not is_parametrized(module):
        module.parametrizations = ModuleDict()
    module.parametrizations[tensor_name] = steps
    _refresh_class(module)
    return module


def remove_parametrizations(module: AnyModule, tensor_name: str, leave_parametrized: bool = True) -> AnyModule:
    """Make the tensor a plain one again, with its present value if `leave_parametrized`, and else its original's."""
    if not is_parametrized(module, tensor_name):
        raise ValueError(f"{type(module).__name__} has no parametrization on {tensor_name!r}")
    steps = module.parametrizations[tensor_name]
    if steps.is_tensor:
        tensor = steps.original
        if leave_parametrized:
            tensor.data = getattr(module, tensor_name)
    elif leave_parametrized:
        tensor = getattr(module, tensor_name).detach()
        if isinstance(steps.original0, Parameter):
            tensor = Parameter(tensor, steps.original0.requires_grad)
    else:
        raise ValueError(f"{tensor_name!r} has {steps.ntensors} originals, so it needs leave_parametrized=True")
    del module.parametrizations[tensor_name]
    _refresh_class(module)
    if not is_parametrized(module):
        del module.parametrizations
    _register(module, tensor_name, tensor)
    return module


def transfer_parametrizations_and_params(
    from_module: Module, to_module: AnyModule, tensor_name: str | None = None
) -> AnyModule:
    """Let `to_module` share `from_module`'s parametrizations and their originals."""
    if is_parametrized(from_module):
        for name in from_module.parametrizations if tensor_name is None else [tensor_name]:
            steps = from_module.parametrizations[name]
            if not hasattr(to_module, name):
                setattr(to_module, name, Parameter(getattr(from_module, name)))
            for parametrization in steps:
                register_parametrization(to_module, name, parametrization, unsafe=steps.unsafe)
            for original in steps._original_names():
                setattr(to_module.parametrizations[name], original, getattr(steps, original))
    return to_module
