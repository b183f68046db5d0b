"""Memory formats: the order in which a tensor's elements lie."""

import functools
from collections.abc import Sequence
from typing import Any

from distnn.core.binding import bind, method
from distnn.core.tensor import Tensor, wrap, wrap_result
from distnn.ops.declaration import export
from distnn_kernels.layout import axis_order, dense_strides, is_dense


class _Constant:
    def __init__(self, name: str) -> None:
        self._name = name
        export(name, self)

    def __repr__(self) -> str:
        return f"distnn.{self._name}"

    def __reduce__(self) -> str:
        return self._name


class layout(_Constant):
    """How a tensor stores its elements. All are `strided`."""


class memory_format(_Constant):
    def __init__(self, name: str, order: tuple[int, ...] | None = None) -> None:
        super().__init__(name)
        self.order = order  # of the axes, from slowest to fastest


strided = layout("strided")
contiguous_format, preserve_format = memory_format("contiguous_format"), memory_format("preserve_format")
channels_last = memory_format("channels_last", (0, 2, 3, 1))
channels_last_3d = memory_format("channels_last_3d", (0, 2, 3, 4, 1))

export("layout", layout)
export("memory_format", memory_format)
bind("layout", property(lambda self: strided))


def check_layout(given: Any) -> None:
    if given is not None and given is not strided:
        raise TypeError(f"layout must be distnn.strided, not {given!r}")


def _checked(given: Any) -> memory_format:
    if not isinstance(given, memory_format):
        raise TypeError(f"memory_format must be a distnn.memory_format, not {given!r}")
    return given


def strides_for(given: Any, shape: Sequence[int], itemsize: int) -> tuple[int, ...] | None:
    """The byte strides that a `memory_format=` argument asks for; None stands for contiguous ones."""
    if given is None or given is contiguous_format:
        return None
    order = _checked(given).order
    if order is None:
        raise RuntimeError(f"{given} is not supported here: there is no format to preserve")
    if len(order) != len(shape):
        raise RuntimeError(f"required rank {len(order)} tensor to use {given}, but got shape {list(shape)}")
    return dense_strides(shape, order, itemsize)


def strides_like(model: Tensor, given: Any, itemsize: int) -> tuple[int, ...] | None:
    """`strides_for` a new tensor of the model's shape. By default, its axes keep their order."""
    array = model._array
    if given is not None and given is not preserve_format:
        return strides_for(given, array.shape, itemsize)
    if model._private or array.flags.c_contiguous or not is_dense(array.shape, array.strides, array.itemsize):
        return None
    return tuple(stride // array.itemsize * itemsize for stride in array.strides)


@method()
def is_contiguous(self: Tensor, memory_format: Any = contiguous_format) -> bool:
    if memory_format is contiguous_format or (order := _checked(memory_format).order) is None:
        return self._private or self._array.flags.c_contiguous
    return len(order) == self._array.ndim and self._exposed().transpose(order).flags.c_contiguous


@functools.lru_cache(1024)
def strides_in_order(shape: Any, itemsize: int, model_shape: Any, model_strides: Any) -> tuple[int, ...]:
    """Dense strides whose axes have the order of the model's."""
    return dense_strides(shape, axis_order(model_shape, [model_strides]), itemsize)


def blank_result(model: Tensor, shape: tuple[int, ...], dtype: Any = None, zeroed: bool = False) -> Tensor:
    """A tensor for an op to fill. It looks contiguous, but follows a private model, so images stay channels-last."""
    array, device = model._array, model._device
    dtype, allocate = dtype or array.dtype, device.kernels.zeros if zeroed else device.kernels.empty
    if not model._private or array.ndim != len(shape):
        return wrap(allocate(shape, dtype), device)
    strides = strides_in_order(shape, dtype.itemsize, array.shape, array.strides)
    return wrap_result(allocate(shape, dtype, strides), device)
