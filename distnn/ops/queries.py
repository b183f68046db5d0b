"""Small questions about a tensor."""

from typing import Any

from distnn.autograd.attributes import detach
from distnn.core import devices, dtypes
from distnn.core.binding import bind, method
from distnn.core.promotion import common_dtype
from distnn.core.tensor import Tensor
from distnn.ops.declaration import export, op
from distnn_kernels.layout import axis_order

export("detach", detach)
export("numel", Tensor.numel)
export("is_floating_point", Tensor.is_floating_point)
bind("nelement", Tensor.numel)
bind("ndimension", Tensor.dim)
bind("itemsize", property(Tensor.element_size))
bind("nbytes", property(lambda self: self._array.nbytes))
bind("is_cpu", property(lambda self: self._device is devices.CPU))
bind("is_meta", property(lambda self: self._device.type == "meta"))
bind("is_sparse", False)
bind("is_nested", False)


@op()
def is_complex(input: Tensor) -> bool:
    return input.dtype.is_complex


@op()
def is_signed(input: Tensor) -> bool:
    return input.dtype.is_signed


@op()
def is_nonzero(input: Tensor) -> bool:
    return bool(input)


@op()
def is_same_size(input: Tensor, other: Tensor) -> bool:
    return input.shape == other.shape


@op()
def get_device(input: Tensor) -> int:
    """The device's index; -1 for the CPU."""
    return -1 if input._device.index is None else input._device.index


@op(method=False)
def result_type(tensor: Any, other: Any) -> dtypes.dtype:
    return common_dtype((tensor, other))


@method()
def dim_order(self: Tensor) -> tuple[int, ...]:
    """The dimensions, from the slowest in memory to the fastest."""
    return tuple(axis_order(self.shape, [self.stride()]))
