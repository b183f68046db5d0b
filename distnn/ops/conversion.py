"""Copies, changes of dtype and device, and the way out to Python and NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from distnn.autograd.aliasing import check_writable, rebase
from distnn.autograd.graph import attach, parents_of, record
from distnn.core import devices, dtypes
from distnn.core.binding import bind, method
from distnn.core.size import broadcast
from distnn.core.tensor import Tensor, wrap
from distnn.ops.creation import as_tensor, number_for
from distnn.ops.declaration import check_fits, op
from distnn.ops.formats import contiguous_format, preserve_format, strides_for
from distnn_kernels.formula import identity


def _converted(input: Tensor, dtype: Any, backward: Callable[..., Any]) -> Tensor:
    """A copy that keeps the order of the strides."""
    array = input._device.kernels.elementwise(identity, input._array.dtype, (input._array,), dtype)
    result = wrap(array, input._device)
    result._private = input._private
    return record(result, backward, (input,))


def clone_backward(grad: Tensor, needs: Any) -> tuple[Tensor]:
    return (grad,)


def to_copy_backward(grad: Tensor, needs: Any, device: devices.device | None = None) -> tuple[Tensor]:
    return (grad if device is None else grad.to(device),)


def _formatted(input: Tensor, dtype: Any, memory_format: Any, backward: Callable[..., Any]) -> Tensor:
    if memory_format is None or memory_format is preserve_format:
        return _converted(input, dtype, backward)
    array = input._array
    array = input._device.kernels.copy(array, dtype, strides_for(memory_format, array.shape, dtype.itemsize))
    return record(wrap(array, input._device), backward, (input,))


@op()
def clone(input: Tensor, *, memory_format: Any = None) -> Tensor:
    return _formatted(input, input._array.dtype, memory_format, clone_backward)


@method()
def contiguous(self: Tensor, memory_format: Any = contiguous_format) -> Tensor:
    if self.is_contiguous(memory_format):
        return self
    if memory_format is preserve_format:
        raise RuntimeError("preserve memory format is unsupported by the contiguous operator")
    return _formatted(self, self._array.dtype, memory_format, clone_backward)


def destination(args: tuple[Any, ...], device: Any, dtype: Any) -> tuple[Any, Any]:
    """The device and the dtype among the arguments of `to`; either may be None."""
    for argument in args:
        if isinstance(argument, Tensor):
            device, dtype = argument._device, argument.dtype
        elif isinstance(argument, (dtypes.dtype, type)):
            dtype = argument
        elif argument is not None and not isinstance(argument, bool):
            device = argument
    return device, dtype


@method()
def to(
    self: Tensor,
    *args: Any,
    device: Any = None,
    dtype: Any = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: Any = None,
) -> Tensor:
    """`to(device)`, `to(dtype)`, `to(device, dtype)` or `to(other)`. Returns `self` if nothing has to change."""
    device, dtype = destination(args, device, dtype)
    device, dtype = devices.resolve(device, self._device), dtypes.checked(dtype, self.dtype)
    if len(args) > 2:  # `non_blocking` and `copy` may follow by position
        copy = copy or [argument for argument in args if isinstance(argument, bool)][1:] == [True]
    if device is not self._device:
        host = self._device.kernels.to_host(self._device.kernels.copy(self._array, dtype.numpy))
        moved = record(wrap(device.kernels.from_host(host), device), to_copy_backward, (self,), self._device)
        return to(moved, memory_format=memory_format)
    is_formatted = memory_format is None or memory_format is preserve_format or self.is_contiguous(memory_format)
    if is_formatted and not copy and dtype is self.dtype:
        return self
    return _formatted(self, dtype.numpy, memory_format, to_copy_backward)


def _caster(dtype: dtypes.dtype) -> Callable[..., Tensor]:
    def cast(self: Tensor, memory_format: Any = None) -> Tensor:
        if memory_format is not None:
            return to(self, dtype, memory_format=memory_format)
        return self if self._array.dtype == dtype.numpy else _converted(self, dtype.numpy, to_copy_backward)

    return cast


_CASTS = {
    "bool": dtypes.bool_, "byte": dtypes.uint8, "char": dtypes.int8, "short": dtypes.int16, "int": dtypes.int32,
    "long": dtypes.int64, "half": dtypes.float16, "bfloat16": dtypes.bfloat16, "float": dtypes.float32,
    "double": dtypes.float64,
}  # fmt: skip
for _name, _dtype in _CASTS.items():
    bind(_name, _caster(_dtype))


@method()
def type_as(self: Tensor, other: Tensor) -> Tensor:
    return to(self, other)


@method()
def cpu(self: Tensor, memory_format: Any = None) -> Tensor:
    return to(self, devices.CPU, memory_format=memory_format)


@method()
def cuda(self: Tensor, device: Any = None, non_blocking: bool = False, memory_format: Any = None) -> Tensor:
    return to(self, "cuda" if device is None else device, memory_format=memory_format)


@method()
def pin_memory(self: Tensor) -> Tensor:
    """The tensor itself: pinning only speeds up copies to a GPU."""
    return self


@method()
def is_pinned(self: Tensor) -> bool:
    return False


def copy_backward(grad: Tensor, needs: Any) -> tuple[Tensor | None, Tensor]:
    return grad.new_zeros(()).expand(grad.shape) if needs[0] else None, grad


def _assign(target: Tensor, source: Any) -> Tensor:
    is_tensor = isinstance(source, Tensor)
    parents = parents_of((target, source if is_tensor else None))
    check_writable(target, parents is not None)
    kernels, values = target._device.kernels, source._array if is_tensor else source
    if is_tensor and values.shape != target._array.shape:
        check_fits(target, broadcast((target._array.shape, values.shape)), target.dtype)
    if not (is_tensor and kernels.xp.may_share_memory(target._array, values)):
        kernels.copy_into(target._array, values)
    elif not (source.dtype is target.dtype and kernels.coincide(target._array, values)):  # `x[key] += y` coincides
        kernels.copy_into(target._array, kernels.copy(values))
    target._storage.version += 1
    if parents is not None:
        old_node = target._node
        rebase(attach(target, copy_backward, parents), old_node)
    return target


@method()
def copy_(self: Tensor, src: Any, non_blocking: bool = False) -> Tensor:
    if not isinstance(src, Tensor):
        return fill_(self, src)
    return _assign(self, src if src._device is self._device else to(src, self._device))


@method()
def fill_(self: Tensor, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        return _assign(self, number_for(self.dtype, value))
    if value.ndim:
        raise RuntimeError(f"fill_ only supports a 0-dimension value tensor, but got one with {value.ndim} dimensions")
    return copy_(self, value)


@method()
def zero_(self: Tensor) -> Tensor:
    return _assign(self, 0)


@method()
def numpy(self: Tensor, *, force: bool = False) -> np.ndarray:
    """An array that shares the tensor's memory."""
    if force:
        return numpy(self.detach().cpu())
    if parents_of((self,)):
        raise RuntimeError("Can't call numpy() on Tensor that requires grad. Use tensor.detach().numpy() instead.")
    if self._device is not devices.CPU:
        raise TypeError(f"can't convert a tensor on {self._device} to numpy. Use Tensor.cpu() first.")
    return self._exposed().view()


@method()
def __array__(self: Tensor, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    return np.array(numpy(self), dtype, copy=copy)


@method()
def __array_wrap__(self: Tensor, array: np.ndarray, context: Any = None, return_scalar: bool = False) -> Tensor:
    """NumPy's elementwise functions give tensors for tensors."""
    return as_tensor(array)


@method()
def apply_(self: Tensor, callable: Callable[[Any], Any]) -> Tensor:
    """Replace each element by what a Python function gives for it. This is slow."""
    values = numpy(self)
    return copy_(self, self.new_tensor(list(map(callable, values.ravel().tolist()))).view(values.shape))


@method()
def item(self: Tensor) -> Any:
    if self._array.size != 1:
        raise RuntimeError(f"a Tensor with {self._array.size} elements cannot be converted to Scalar")
    return self._array.item()


@method()
def tolist(self: Tensor) -> Any:
    return self._array.tolist()


@method()
def __bool__(self: Tensor) -> bool:
    if self._array.size != 1:
        raise RuntimeError(f"Boolean value of Tensor with {self._array.size} values is ambiguous")
    return bool(self._array.item())


def _python_number(tensor: Tensor) -> Any:
    if tensor._array.size != 1:
        raise ValueError(f"only one element tensors can be converted to Python scalars, not shape {list(tensor.shape)}")
    return tensor._array.item()


@method()
def __float__(self: Tensor) -> float:
    return float(_python_number(self))


@method()
def __int__(self: Tensor) -> int:
    return int(_python_number(self))


@method()
def __index__(self: Tensor) -> int:
    if self._array.size != 1 or self.is_floating_point():
        raise TypeError(
            f"only integer tensors of a single element can be an index, not {self.dtype} {list(self.shape)}"
        )
    return int(self._array.item())
