"""New tensors: from data, and filled."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from distnn.core import devices, dtypes
from distnn.core.binding import bind, method
from distnn.core.size import Size, new_shape
from distnn.core.tensor import Tensor, common_device, wrap
from distnn.ops.declaration import op
from distnn.ops.formats import check_layout, strides_for, strides_like
from distnn_kernels.cpu.arrays import standalone

_UNINITIALISED = object()
_BOXED, _NUMPY, _NUMBER, _NESTED = (np.generic, Tensor), (np.ndarray, np.generic), (int, float), (list, tuple)
_PLAIN_NUMBERS = frozenset([bool, int, float])


def finished(result: Tensor, requires_grad: bool) -> Tensor:
    return result.requires_grad_() if requires_grad else result


def number_for(dtype: dtypes.dtype, value: Any) -> bool | int | float:
    """A Python number of the dtype's kind, if `value` fits in the dtype."""
    value = value.item() if isinstance(value, _BOXED) else value
    if not isinstance(value, _NUMBER):
        raise TypeError(f"expected a number, but got {type(value).__name__}")
    if dtype is dtypes.bool_:
        return bool(value)
    if dtype.is_floating_point:
        fits = not math.isfinite(value) or abs(value) <= dtypes.LIMITS[dtype].max
    else:
        limits = dtypes.LIMITS[dtype]
        fits = (limits.min if dtype.is_signed else -limits.max) <= value <= limits.max  # unsigned types wrap round
    if not fits:
        raise RuntimeError(f"value {value} cannot be converted to type {dtype} without overflow")
    return float(value) if dtype.is_floating_point else int(value)


@op(method=False)
def from_numpy(array: np.ndarray) -> Tensor:
    """A tensor that shares the array's memory."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"expected np.ndarray (got {type(array).__name__})")
    if not array.dtype.isnative:
        raise ValueError(f"the array's byte order ({array.dtype.str}) is not the machine's; convert it with astype()")
    dtype = dtypes.from_numpy_dtype(array.dtype)
    if not _is_shareable(array):
        raise ValueError(
            f"the array's strides {array.strides} must be non-negative multiples of its item size; use array.copy()"
        )
    view = array.view(dtype.numpy, np.ndarray)  # since the owner may assign to the array's `shape`
    is_part = isinstance(array.base, np.ndarray) and array.base.nbytes != array.nbytes
    return wrap(standalone(view) if is_part else view)


def _is_shareable(array: np.ndarray) -> bool:
    if array.flags.c_contiguous:
        return True
    return all(size <= 1 or (step >= 0 and not step % array.itemsize) for size, step in zip(array.shape, array.strides))


def _natural_dtype(data: Any) -> dtypes.dtype:
    if isinstance(data, Tensor):
        return data.dtype
    if isinstance(data, _NUMPY):
        return dtypes.from_numpy_dtype(data.dtype.newbyteorder("="))
    if isinstance(data, _NUMBER):
        return dtypes.of_number(data)
    if type(data) not in _NESTED and (isinstance(data, str | bytes | dict | set) or not hasattr(data, "__len__")):
        error = TypeError if isinstance(data, str) else RuntimeError
        raise error(f"Could not infer dtype of {type(data).__name__}")
    kinds = set(map(type, data))
    if not kinds <= _PLAIN_NUMBERS:
        return functools.reduce(dtypes.promote_types, set(map(_natural_dtype, data)))
    if float in kinds or not kinds:
        return dtypes.get_default_dtype()
    return dtypes.int64 if int in kinds else dtypes.bool_


def _without_tensors(data: Any) -> Any:
    if isinstance(data, Tensor):
        return data._device.kernels.to_host(data._array)
    if isinstance(data, _NESTED) and not set(map(type, data)) <= _PLAIN_NUMBERS:
        return [_without_tensors(part) for part in data]
    return data


@np.errstate(all="ignore")
def _host_array(data: Any, dtype: dtypes.dtype) -> np.ndarray:
    try:
        return np.array(_without_tensors(data), dtype.numpy, order="C")
    except OverflowError as error:
        raise RuntimeError(f"value cannot be converted to type {dtype} without overflow: {error}") from None


@op(method=False)
def tensor(
    data: Any,
    *,
    dtype: Any = None,
    device: Any = None,
    layout: Any = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """A copy of nested sequences, a number, an array or a tensor."""
    check_layout(layout)
    is_cast_array = dtype is not None and isinstance(data, np.ndarray) and data.dtype.kind == "u"
    natural = dtypes.int64 if is_cast_array else _natural_dtype(data)  # there is no dtype for uint16 and wider
    dtype = dtypes.checked(dtype, natural)
    if isinstance(data, Tensor):
        return finished(data.detach().to(device, dtype, copy=True), requires_grad)
    device = devices.resolve(device)
    return finished(wrap(device.kernels.from_host(_host_array(data, dtype)), device), requires_grad)


@op(method=False)
def as_tensor(data: Any, dtype: Any = None, device: Any = None) -> Tensor:
    """Like `tensor`, but shares memory and history where it can."""
    if isinstance(data, np.ndarray) and data.dtype in dtypes.BY_NUMPY and _is_shareable(data):
        data = from_numpy(data)
    return data.to(device, dtype) if isinstance(data, Tensor) else tensor(data, dtype=dtype, device=device)


@op(method=False)
def asarray(
    obj: Any, *, dtype: Any = None, device: Any = None, copy: bool | None = None, requires_grad: bool | None = None
) -> Tensor:
    """`as_tensor`, where `copy` can demand a copy or forbid one."""
    shared = obj if isinstance(obj, Tensor) else from_numpy(obj) if isinstance(obj, np.ndarray) else None
    result = tensor(obj, dtype=dtype, device=device) if shared is None else shared.to(device, dtype, copy=bool(copy))
    if copy is False and result is not shared:
        raise ValueError(f"can't alias a {type(obj).__name__} as a {result.dtype} tensor on {result.device}")
    if requires_grad is None or requires_grad == result.requires_grad:
        return result
    return result.detach().requires_grad_(requires_grad)


@op(method=False)
def frombuffer(buffer: Any, *, dtype: Any, count: int = -1, offset: int = 0, requires_grad: bool = False) -> Tensor:
    """A vector that shares the buffer's memory."""
    array = np.frombuffer(buffer, dtypes.checked(dtype, dtypes.uint8).numpy, count, offset)
    return finished(wrap(array), requires_grad)


@op(method=False)
def scalar_tensor(s: Any, *, dtype: Any = None, **options: Any) -> Tensor:
    return full((), s, dtype=dtype or dtypes.get_default_dtype(), **options)


def _construct(self: Tensor, *args: Any, device: Any = None) -> None:
    """`Tensor(data)` or `Tensor(*sizes)`, of the default dtype."""
    made = construct(dtypes.get_default_dtype(), args, device)
    self._array, self._storage, self._device = made._exposed(), made._storage, made._device


def construct(dtype: dtypes.dtype, args: tuple[Any, ...], device: Any = None) -> Tensor:
    if len(args) == 1 and isinstance(args[0], float):
        raise TypeError(f"a tensor type takes sizes or a sequence, not the number {args[0]}; use distnn.tensor()")
    if len(args) == 1 and not isinstance(args[0], int | np.integer | Size):
        return as_tensor(args[0], dtype, device)
    return empty(*args or (0,), dtype=dtype, device=device)


bind("__init__", _construct)


def _allocated(
    shape: tuple[int, ...], dtype: dtypes.dtype, strides: Any, device: devices.device, value: Any, requires_grad: bool
) -> Tensor:
    if type(value) is int and not value:
        array = device.kernels.zeros(shape, dtype.numpy, strides)
    else:
        array = device.kernels.empty(shape, dtype.numpy, strides)
        if value is not _UNINITIALISED:
            device.kernels.copy_into(array, number_for(dtype, value))
    return wrap(array, device).requires_grad_() if requires_grad else wrap(array, device)


def _factory(value: Any) -> Callable[..., Tensor]:
    """A function like `zeros`, for another value."""

    def make(
        *sizes: Any,
        size: Any = None,
        dtype: Any = None,
        device: Any = None,
        layout: Any = None,
        requires_grad: bool = False,
        pin_memory: bool = False,
        memory_format: Any = None,
    ) -> Tensor:
        if layout is not None:
            check_layout(layout)
        shape = new_shape(sizes if size is None else (size,))
        dtype = dtypes.get_default_dtype() if dtype is None else dtypes.checked(dtype, dtype)
        strides = memory_format and strides_for(memory_format, shape, dtype.itemsize)
        return _allocated(shape, dtype, strides, devices.resolve(device), value, requires_grad)

    return make


def _like_factory(value: Any) -> Callable[..., Tensor]:
    """A function like `zeros_like`, for another value."""

    def make(
        input: Tensor,
        *,
        dtype: Any = None,
        device: Any = None,
        layout: Any = None,
        requires_grad: bool = False,
        pin_memory: bool = False,
        memory_format: Any = None,
    ) -> Tensor:
        """Keeps the order of the input's strides, unless `memory_format` names another."""
        if layout is not None:
            check_layout(layout)
        device, dtype = devices.resolve(device, common_device(input)), dtypes.checked(dtype, input.dtype)
        strides = strides_like(input, memory_format, dtype.itemsize)
        return _allocated(input._array.shape, dtype, strides, device, value, requires_grad)

    return make


def _new_factory(value: Any) -> Callable[..., Tensor]:
    """A method like `new_zeros`, for another value."""

    def make(self: Tensor, *sizes: Any, dtype: Any = None, device: Any = None, **options: Any) -> Tensor:
        if dtype is None and device is None and not options:
            return _allocated(new_shape(sizes), self.dtype, None, self._device, value, False)
        device = self._device if device is None else device
        return _factory(value)(*sizes, dtype=dtype or self.dtype, device=device, **options)

    return make


def _published(name: str, make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    make.__name__ = make.__qualname__ = name
    return op(method=False)(make)


empty = _published("empty", _factory(_UNINITIALISED))
zeros = _published("zeros", _factory(0))
ones = _published("ones", _factory(1))
empty_like = _published("empty_like", _like_factory(_UNINITIALISED))
zeros_like = _published("zeros_like", _like_factory(0))
ones_like = _published("ones_like", _like_factory(1))
bind("new_empty", _new_factory(_UNINITIALISED))
bind("new_zeros", _new_factory(0))
bind("new_ones", _new_factory(1))


@method()
def new_tensor(self: Tensor, data: Any, *, dtype: Any = None, device: Any = None, **options: Any) -> Tensor:
    return tensor(data, dtype=dtype or self.dtype, device=self._device if device is None else device, **options)


@op(method=False)
def full(size: Any, fill_value: Any, *, dtype: Any = None, **options: Any) -> Tensor:
    value = fill_value.item() if isinstance(fill_value, _BOXED) else fill_value
    return _factory(value)(size, dtype=dtype or dtypes.of_number(value), **options)


@op(method=False)
def full_like(input: Tensor, fill_value: Any, **options: Any) -> Tensor:
    return _like_factory(fill_value)(input, **options)


@method()
def new_full(self: Tensor, size: Any, fill_value: Any, **options: Any) -> Tensor:
    return _new_factory(fill_value)(self, size, **options)


@op(method=False)
def arange(
    start: Any = 0, end: Any = None, step: Any = 1, *, dtype: Any = None, device: Any = None, **options: Any
) -> Tensor:
    if end is None:
        start, end = 0, start
    counts_up = type(start) is type(end) is type(step) is int and 0 <= start <= end < 2**32 and step > 0
    if counts_up and (dtype is None or dtype is dtypes.int64) and not options:
        device = devices.resolve(device)
        return wrap(device.kernels.xp.arange(start, end, step, np.int64), device)
    start, end, step = bounds = [x.item() if isinstance(x, _BOXED) else x for x in (start, end, step)]
    if dtype is dtypes.int64 and all(map(math.isfinite, bounds)):
        start, end, step = bounds = list(map(int, bounds))
    whole = not any(isinstance(x, float) for x in bounds)
    if step == 0 or not (math.isfinite(start) and math.isfinite(end)) or (end - start) * step < 0:
        raise RuntimeError(f"arange cannot go from {start} to {end} in steps of {step}")
    count = len(range(start, end, step)) if whole else math.ceil((end - start) / step)
    if count >= 2**62:
        raise RuntimeError(f"arange from {start} to {end} in steps of {step} has too many elements")
    values = start + step * np.arange(count, dtype=np.int64 if whole else np.float64)
    dtype = dtype or (dtypes.int64 if whole else dtypes.get_default_dtype())
    return tensor(values, dtype=dtype, device=device, **options)
