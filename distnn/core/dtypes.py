"""Element types, and PyTorch's rules for mixing them."""

import functools
from typing import Any

import ml_dtypes
import numpy as np

BOOLEAN, INTEGRAL, FLOATING = range(3)


class dtype:
    is_complex = False

    def __init__(self, name: str, category: int, numpy_type: Any = None) -> None:
        self.name, self.category, self.numpy = name, category, np.dtype(numpy_type or name)
        self.itemsize = self.numpy.itemsize
        self.is_floating_point = category == FLOATING
        self.is_signed = self.numpy.kind not in "bu"
        BY_NUMPY[self.numpy] = self

    def __repr__(self) -> str:
        return f"distnn.{self.name}"

    def __reduce__(self) -> str:
        return "bool_" if self.name == "bool" else self.name


BY_NUMPY: dict[np.dtype, dtype] = {}

bool_ = dtype("bool", BOOLEAN)
uint8, int8, int16, int32, int64 = (dtype(name, INTEGRAL) for name in ("uint8", "int8", "int16", "int32", "int64"))
float16, float32, float64 = (dtype(name, FLOATING) for name in ("float16", "float32", "float64"))
bfloat16 = dtype("bfloat16", FLOATING, ml_dtypes.bfloat16)

FLOATS = frozenset(key for key, value in BY_NUMPY.items() if value.is_floating_point)


class quantized_dtype(dtype):
    """Integer `codes` that stand for float32 values. To an op that knows nothing of the codes, it is float32."""

    def __init__(self, name: str, codes: dtype) -> None:
        vars(self).update(vars(float32), name=name, is_signed=codes.is_signed)
        self.codes = codes


quint8, qint8 = quantized_dtype("quint8", uint8), quantized_dtype("qint8", int8)

_default = float32


def get_default_dtype() -> dtype:
    return _default


def set_default_dtype(d: dtype) -> None:
    global _default
    if not (isinstance(d, dtype) and d.is_floating_point):
        raise TypeError(f"only floating-point types are supported as the default type, but got {d!r}")
    _default = d


def from_numpy_dtype(numpy_type: np.dtype) -> dtype:
    if numpy_type not in BY_NUMPY:
        supported = ", ".join(known.name for known in BY_NUMPY.values())
        raise TypeError(f"can't convert an array of type {numpy_type}; the supported types are {supported}")
    return BY_NUMPY[numpy_type]


def checked(given: Any, fallback: dtype) -> dtype:
    """A `dtype=` argument, which may also be None or one of Python's number types."""
    if given is None:
        return fallback
    if isinstance(given, dtype):
        return given
    if given in (bool, int, float):
        return {bool: bool_, int: int64, float: float64}[given]
    raise TypeError(f"dtype must be a distnn.dtype, not {given!r}")


def of_number(number: Any) -> dtype:
    return bool_ if isinstance(number, bool) else int64 if isinstance(number, int) else _default


@functools.cache
def promote_types(type1: dtype, type2: dtype) -> dtype:
    """The smallest dtype that can stand for both."""
    if type1.category != type2.category:
        return max(type1, type2, key=lambda kind: kind.category)
    if type1 is not type2 and type1.itemsize == type2.itemsize:
        return float32 if type1.is_floating_point else int16
    return max(type1, type2, key=lambda kind: kind.itemsize)


def can_cast(from_: dtype, to: dtype) -> bool:
    return from_.category <= to.category


class finfo:
    """The limits of a floating-point dtype."""

    def __init__(self, type: dtype | None = None) -> None:
        type = checked(type, _default)
        if not type.is_floating_point:
            raise TypeError(f"finfo() requires a floating point input type, not {type}. Use iinfo for integers.")
        info = ml_dtypes.finfo(type.numpy)
        self.bits, self.dtype, self.resolution = info.bits, type.name, 10.0**-info.precision
        self.eps, self.max, self.min = float(info.eps), float(info.max), float(info.min)
        self.tiny = self.smallest_normal = float(info.tiny)


class iinfo:
    """The limits of an integer dtype."""

    def __init__(self, type: dtype) -> None:
        type = checked(type, int64)
        if type.category != INTEGRAL:
            raise TypeError(f"iinfo() requires an integer input type, not {type}. Use finfo for floats.")
        info = np.iinfo(type.numpy)
        self.bits, self.dtype, self.max, self.min = info.bits, type.name, int(info.max), int(info.min)


LIMITS: dict[dtype, Any] = {
    kind: finfo(kind) if kind.is_floating_point else iinfo(kind) for kind in BY_NUMPY.values() if kind is not bool_
}
LIMITS[quint8] = LIMITS[qint8] = LIMITS[float32]
