"""Quantized tensors: 8-bit codes that stand for the values `(code - zero_point) * scale`."""

import copy
import enum
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from distnn.core import dtypes
from distnn.core.binding import bind
from distnn.core.size import axis_of
from distnn.core.tensor import Storage, Tensor, wrap
from distnn.ops.declaration import export, op
from distnn_kernels.formula import maximum, where

_FLOAT32 = dtypes.float32.numpy


class qscheme(enum.Enum):
    per_tensor_affine, per_channel_affine, per_tensor_symmetric, per_channel_symmetric = range(4)

    def __repr__(self) -> str:
        return f"distnn.{self.name}"

    __str__ = __repr__


for _scheme in qscheme:
    export(_scheme.name, _scheme)
export("quint8", dtypes.quint8)
export("qint8", dtypes.qint8)
bind("is_quantized", False)


def to_code(x: Any, inverse_scale: Any, zero_point: Any, low: Any, high: Any) -> Any:
    code = (x * inverse_scale + zero_point).round()
    code = where(code > low, code, low)
    return where(code < high, code, high)


def from_code(code: Any, scale: Any, zero_point: Any) -> Any:
    return (code - zero_point) * scale


def mapped(formula: Callable[..., Any], first: Tensor, *others: Any, dtype: dtypes.dtype) -> Tensor:
    """A formula computed in float32, outside the graph, and laid out like `first`."""
    array = first._device.kernels.elementwise(formula, _FLOAT32, (first._array, *others), dtype.numpy)
    result = wrap(array, first._device)
    result._private = first._private and not array.flags.c_contiguous
    return result


def _asks_codes(name: str) -> Callable[..., Any]:
    """A method about the shape, which needs no floats."""

    def method(self: "QuantizedTensor", *args: Any, **kwargs: Any) -> Any:
        return getattr(Tensor, name)(self._codes if self.is_quantized else self, *args, **kwargs)

    return method


def _moves_codes(name: str) -> Callable[..., Any]:
    """A method that picks or rearranges elements, and so keeps the tensor quantized."""

    def method(self: "QuantizedTensor", *args: Any, **kwargs: Any) -> Any:
        plain = getattr(Tensor, name)
        if not self.is_quantized or self._axis is not None:
            return plain(self._floats(), *args, **kwargs)
        codes = plain(self._codes, *args, **kwargs)
        if codes.dtype is not self._codes.dtype:
            raise RuntimeError(f"cannot view {self.dtype} as {codes.dtype}; call int_repr() or dequantize() first")
        if codes is self._codes:
            return self
        result = self.with_codes(codes)
        if codes._storage is self._codes._storage:  # the floats of a view must be a view too
            result._storage, result._decode = self._storage, lambda: plain(self._floats(), *args, **kwargs)
        return result

    return method


class _CodedStorage(Storage):
    is_decoded = False


class QuantizedTensor(Tensor):
    """`_array` is the dequantized values, made when an op first asks, so any op gives the answer for those floats.

    An op that writes in place changes only the floats. The tensor and its views are plain float32 from then on.
    """

    _storage: _CodedStorage
    _values: Any = None

    def __init__(self, codes: Tensor, scale: Any, zero_point: Any, axis: int | None = None) -> None:
        """With an `axis`, `scale` and `zero_point` are vectors along it."""
        self._codes, self._scale, self._zero_point, self._axis = codes, scale, zero_point, axis
        self._storage, self._device, self._private = _CodedStorage(), codes._device, codes._private

    def with_codes(self, codes: Tensor) -> "QuantizedTensor":
        return QuantizedTensor(codes, self._scale, self._zero_point, self._axis)

    def _dequantized(self) -> Tensor:
        grid = [self._scale, self._zero_point]
        if self._axis is not None:
            grid = [_along(part, self._axis, self.ndim) for part in grid]
        return mapped(from_code, self._codes, *grid, dtype=dtypes.float32)

    _decode: Callable[..., Tensor] = _dequantized

    @property
    def _array(self) -> Any:
        if self._values is None:
            floats = self._decode()
            self._values, self._private, self._storage.is_decoded = floats._array, floats._private, True
        return self._values

    @_array.setter
    def _array(self, array: Any) -> None:
        if self.is_quantized:
            raise RuntimeError("a quantized tensor's shape and data cannot be replaced in place; dequantize() it first")
        self._values = array

    def _floats(self) -> Tensor:
        return wrap(self._exposed(), self._device, self._storage) if self.is_quantized else self

    def _exposed(self) -> Any:
        array = self._array  # making it settles whether it is private
        if self._private:
            self._values, self._private = self._device.kernels.copy(array), False
        return self._values

    @property
    def is_quantized(self) -> bool:
        return not self._storage.version

    @property
    def has_one_scale(self) -> bool:
        return not self._storage.version and self._axis is None

    @property
    def dtype(self) -> dtypes.dtype:
        if not self.is_quantized:
            return super().dtype
        return dtypes.quint8 if self._codes.dtype is dtypes.uint8 else dtypes.qint8

    size, dim, numel, __len__ = map(_asks_codes, ["size", "dim", "numel", "__len__"])
    element_size, is_contiguous = map(_asks_codes, ["element_size", "is_contiguous"])
    shape, ndim = property(size), property(dim)
    view, reshape, flatten, unflatten = map(_moves_codes, ["view", "reshape", "flatten", "unflatten"])
    squeeze, unsqueeze, permute, transpose = map(_moves_codes, ["squeeze", "unsqueeze", "permute", "transpose"])
    contiguous, clone, detach, __getitem__ = map(_moves_codes, ["contiguous", "clone", "detach", "__getitem__"])
    data = property(detach, vars(Tensor)["data"].fset)

    def relu(self) -> Tensor:
        if not self.has_one_scale:
            return super().relu()
        codes = self._codes.clone()
        return self.with_codes(self._raised_to_zero(codes))

    def relu_(self) -> Tensor:
        if not self.has_one_scale:
            return super().relu_()
        if self._storage.is_decoded:
            self._device.kernels.elementwise_into(maximum, _FLOAT32, (self._array, 0), (self._array,))
        self._raised_to_zero(self._codes)
        return self

    def _raised_to_zero(self, codes: Tensor) -> Tensor:
        array = codes._array
        self._device.kernels.elementwise_into(maximum, array.dtype, (array, self._zero_point), (array,))
        return codes

    def numpy(self, *, force: bool = False) -> Any:
        if self.is_quantized:
            raise TypeError(f"NumPy has no {self.dtype}; call dequantize() or int_repr() first")
        return super().numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not self.is_quantized:
            return self.detach().__reduce_ex__(protocol)
        return QuantizedTensor, (self._codes, self._scale, self._zero_point, self._axis)

    def __copy__(self) -> Tensor:
        return self.detach()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.with_codes(copy.deepcopy(self._codes, memo)) if self.is_quantized else self.detach().clone()

    def __repr__(self) -> str:
        if not self.is_quantized:
            return repr(self.detach())
        grid = f"scale={self._scale}, zero_point={self._zero_point}" + f", axis={self._axis}" * (self._axis is not None)
        return (
            f"{repr(self._dequantized())[:-1]}, size={tuple(self.shape)}, dtype={self.dtype},\n"
            f"       quantization_scheme={_qscheme(self)}, {grid})"
        )


def _along(part: Tensor, axis: int, ndim: int) -> Any:
    return part._array.reshape(-1, *[1] * (ndim - 1 - axis))


def quantize(input: Tensor, scale: float, zero_point: int, dtype: Any = dtypes.quint8) -> QuantizedTensor:
    """`quantize_per_tensor`, for arguments that are known to be right."""
    limits = dtypes.LIMITS[dtype.codes]
    codes = mapped(to_code, input, 1 / scale, zero_point, limits.min, limits.max, dtype=dtype.codes)
    return QuantizedTensor(codes, scale, zero_point)


def _check(input: Tensor, scales: list[float], zero_points: list[int], dtype: Any) -> None:
    if not isinstance(input, Tensor):
        raise TypeError(f"expected a Tensor to quantize, but got {type(input).__name__}")
    if input.dtype is not dtypes.float32:
        raise RuntimeError(f"only float32 can be quantized, but got {input.dtype}")
    if not isinstance(dtype, dtypes.quantized_dtype):
        raise RuntimeError(f"the dtype must be distnn.quint8 or distnn.qint8, but got {dtype}")
    limits = dtypes.LIMITS[dtype.codes]
    for scale, zero_point in zip(scales, zero_points):
        if not 0 < scale < math.inf:
            raise RuntimeError(f"a scale must be positive and finite, but got {scale}")
        if not limits.min <= zero_point <= limits.max:
            raise RuntimeError(f"zero_point {zero_point} is outside the range of {dtype}")


@op(method=False)
def quantize_per_tensor(input: Tensor, scale: Any, zero_point: Any, dtype: Any) -> Tensor:
    scale, zero_point = float(scale), operator.index(zero_point)
    _check(input, [scale], [zero_point], dtype)
    # PyTorch inverts the scale in float32, which decides the values that lie halfway between two codes.
    result = quantize(input, float(np.float32(scale)), zero_point, dtype)
    result._scale = scale
    return result


@op(method=False)
def quantize_per_channel(input: Tensor, scales: Tensor, zero_points: Tensor, axis: int, dtype: Any) -> Tensor:
    axis = axis_of(axis, input.ndim)
    if not scales.shape == zero_points.shape == (input.size(axis),):
        raise RuntimeError(
            f"expected {input.size(axis)} scales and zero points for axis {axis}, "
            f"but got sizes {list(scales.shape)} and {list(zero_points.shape)}"
        )
    _check(input, scales.tolist(), zero_points.tolist(), dtype)
    scales, zero_points = scales.detach().to(dtypes.float64, copy=True), zero_points.to(dtypes.int64, copy=True)
    grid = [_along(part, axis, input.ndim) for part in (1 / scales.float(), zero_points)]
    limits = dtypes.LIMITS[dtype.codes]
    codes = mapped(to_code, input, *grid, limits.min, limits.max, dtype=dtype.codes)
    return QuantizedTensor(codes, scales, zero_points, axis)


@op()
def dequantize(input: Tensor) -> Tensor:
    """float32 values, of any tensor."""
    if input.is_quantized:
        return input._dequantized()
    return input.clone() if type(input) is QuantizedTensor else input.float()


def _quantized(input: Tensor, name: str, per_channel: bool | None = None) -> Any:
    if not input.is_quantized:
        raise NotImplementedError(f"{name} needs a quantized tensor, but got {input.dtype}")
    if per_channel is not None and per_channel != (input._axis is not None):
        raise RuntimeError(f"{name} is not defined for a tensor quantized as {_qscheme(input)}")
    return input


def _qscheme(self: Tensor) -> qscheme:
    return qscheme.per_tensor_affine if _quantized(self, "qscheme")._axis is None else qscheme.per_channel_affine


bind("qscheme", _qscheme)


@op()
def int_repr(input: Tensor) -> Tensor:
    return _quantized(input, "int_repr")._codes.clone()


@op()
def q_scale(input: Tensor) -> float:
    return _quantized(input, "q_scale", False)._scale


@op()
def q_zero_point(input: Tensor) -> int:
    return _quantized(input, "q_zero_point", False)._zero_point


@op()
def q_per_channel_scales(input: Tensor) -> Tensor:
    return _quantized(input, "q_per_channel_scales", True)._scale.clone()


@op()
def q_per_channel_zero_points(input: Tensor) -> Tensor:
    return _quantized(input, "q_per_channel_zero_points", True)._zero_point.clone()


@op()
def q_per_channel_axis(input: Tensor) -> int:
    return _quantized(input, "q_per_channel_axis", True)._axis
