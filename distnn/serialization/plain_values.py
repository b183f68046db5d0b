"""Python's and NumPy's values, rebuilt from a pickle's arguments without trusting them."""

import math
import re
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from distnn.serialization.errors import UnreadableFileError, require

_LARGEST_KEY = 1000  # items in nested tuples


def checked_keys(keys: Iterable[Any]) -> Any:
    """Hashing a tuple has no limit of its own on depth or time."""
    for key in keys:
        if isinstance(key, tuple):
            parts = list(key)
            for part in parts:
                require(len(parts) <= _LARGEST_KEY, f"it has a key of more than {_LARGEST_KEY} items")
                if isinstance(part, tuple):
                    parts.extend(part)
    return keys


def few(values: Any) -> Any:
    """Unpacking anything else, such as a range, could take any amount of memory."""
    require(
        isinstance(values, tuple | list) and len(values) <= _LARGEST_KEY, "its pickle lacks a tuple where one is due"
    )
    return values


def naturals(values: Any, what: str) -> tuple[int, ...]:
    if not all(type(value) is int and 0 <= value < 2**63 for value in few(values)):
        raise UnreadableFileError(f"{what} must be whole numbers, none of them negative")
    return tuple(values)


def _members(items: Any) -> list[Any]:
    require(type(items) is list, f"a set is made from a list, not from a {type(items).__name__}")
    return checked_keys(items)


def _ordered_dict(pairs: Any = ()) -> OrderedDict[Any, Any]:
    require(type(pairs) in (list, tuple), f"an OrderedDict is made from a list, not from a {type(pairs).__name__}")
    checked_keys(few(pair)[0] for pair in pairs)
    return OrderedDict(pairs)


def _counter(counts: Any) -> Counter[Any]:
    require(type(counts) is dict, f"a Counter is made from a dict, not from a {type(counts).__name__}")
    return Counter(counts)


def _as_bytes(data: Any = b"", encoding: str = "latin1") -> bytes:
    """Old protocols hold bytes as text."""
    require(isinstance(data, str | bytes | bytearray), f"bytes cannot be made from a {type(data).__name__}")
    require(encoding in ("latin1", "latin-1"), "bytes are encoded in something other than Latin-1")
    return data.encode("latin1") if isinstance(data, str) else bytes(data)


def _text(value: Any) -> str:
    return _as_bytes(value).decode("latin1")


def _numpy_dtype(code: Any, align: Any = False, copy: Any = True) -> np.dtype:
    code = _text(code)
    if not re.fullmatch(r"[biufcSU]\d{1,6}", code):
        raise UnreadableFileError(f"it holds NumPy values of type {code[:20]!r}; only numbers and strings are admitted")
    return np.dtype(code, copy=True)


def _set_byte_order(dtype: Any, state: Any) -> None:
    """The rest of a dtype's state could declare that its bytes are pointers."""
    version, _, *rest = dtype.__reduce__()[2]
    if _text(state[1]) == ">":
        dtype.__setstate__((version, ">", *rest))


def _array_bytes(data: Any, dtype: Any, shape: Any) -> bytes:
    require(isinstance(dtype, np.dtype), "a NumPy array has no dtype")
    data, size = _as_bytes(data), math.prod(naturals(shape, "an array's sizes")) * dtype.itemsize
    require(size == len(data), f"a NumPy array declares {size} bytes but has {len(data)}")
    return data


def _blank_array(kind: Any, shape: Any, code: Any) -> np.ndarray:
    return np.empty(0, np.uint8)


def _fill_array(array: Any, state: Any) -> None:
    version, shape, dtype, is_fortran, data = few(state)
    array.__setstate__((version, shape, dtype, is_fortran, _array_bytes(data, dtype, shape)))


def _array_from_buffer(data: Any, dtype: Any, shape: Any, order: Any, axis_order: Any = None) -> np.ndarray:
    flat = np.frombuffer(_array_bytes(data, dtype, shape), dtype).copy()
    return flat.reshape(shape, order=order) if axis_order is None else flat.reshape(shape).transpose(few(axis_order))


def _scalar(dtype: Any, data: Any) -> Any:
    return np.frombuffer(_array_bytes(data, dtype, ()), dtype)[0]


def _set_attributes(mapping: Any, state: Any) -> None:
    require(isinstance(state, dict), "an OrderedDict's attributes are not a dict")
    require(not any(hasattr(OrderedDict, name) for name in state), "it replaces a method of an OrderedDict")
    vars(mapping).update(state)


# What runs when a pickle calls a class. A class that is not here can be named, but not called.
CONSTRUCTORS: dict[Any, Callable[..., Any]] = {
    set: lambda items: set(_members(items)),
    frozenset: lambda items: frozenset(_members(items)),
    bytes: _as_bytes,
    bytearray: lambda *args: bytearray(_as_bytes(*args)),
    complex: complex,
    range: range,
    slice: slice,
    OrderedDict: _ordered_dict,
    Counter: _counter,
    defaultdict: lambda factory=None: defaultdict(factory),
    np.dtype: _numpy_dtype,
}
CLASSES = {f"{kind.__module__}.{kind.__name__}": kind for kind in (*CONSTRUCTORS, dict, list, int, float, np.ndarray)}
FUNCTIONS: dict[str, Callable[..., Any]] = {"_codecs.encode": _as_bytes}
for _core in ("numpy.core", "numpy._core"):
    FUNCTIONS[f"{_core}.multiarray._reconstruct"] = _blank_array
    FUNCTIONS[f"{_core}.multiarray.scalar"] = _scalar
    FUNCTIONS[f"{_core}.numeric._frombuffer"] = _array_from_buffer
STATE_SETTERS = {OrderedDict: _set_attributes, np.dtype: _set_byte_order, np.ndarray: _fill_array}
