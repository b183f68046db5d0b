"""A dictionary key for the layouts of a call's operands, made in compiled code.

Reading `dtype`, `shape` and `strides` in Python, and hashing them, costs more than a small op's arithmetic.
"""

import functools
from collections.abc import Callable
from typing import Any

from numba import types
from numba.extending import NativeValue, box, models, register_model, unbox

from distnn_kernels.cpu.jit import Pointer, Value
from distnn_kernels.cpu.jit.bindings import MAX_SLOTS, external_address
from distnn_kernels.cpu.jit.compiler import compiled
from distnn_kernels.cpu.jit.simd import scratch
from distnn_kernels.cpu.jit.values import INT32, INT64, Variable, call_function, either, loop, when

_MAX_DIMENSIONS = 64  # NumPy's
# Word offsets in Python's and NumPy's stable structures.
_TYPE = object.__basicsize__ // 8 - 1
_NDIM, _SHAPE, _STRIDES, _, _DTYPE = range(_TYPE + 2, _TYPE + 7)
_DTYPE_NUMBER = 2 * (_TYPE + 2) + 1  # in 32-bit words


class _Key(types.Type):
    """Arrives as a tuple of operands and leaves as bytes. Unboxing does the work, since it holds the GIL."""

    def __init__(self) -> None:
        super().__init__("LayoutKey")


register_model(_Key)(models.OpaqueModel)
box(_Key)(lambda kind, key, boxing: key)


@unbox(_Key)
def _describe(kind: Any, operands: Any, unboxing: Any) -> Any:
    builder, api = unboxing.builder, unboxing.pyapi
    count = Value(builder, api.tuple_size(operands), INT64)
    words = scratch(Pointer(builder, operands, INT64), 8 * MAX_SLOTS * (1 + 2 * _MAX_DIMENSIONS))
    length = Variable(count * 0)

    def append(word: Value) -> None:
        words[length.get()] = word
        length.set(length.get() + 1)

    # The call itself refuses more operands than this.
    with loop((count > MAX_SLOTS)._choose(0, count)) as index:
        item = Pointer(builder, call_function(builder, "PyTuple_GetItem", api.pyobj, [operands, index.code]), INT64)
        with either(item[_TYPE] == external_address(builder, "distnn_type_ndarray")) as (array, other):
            with array:
                ndim = Pointer.at((item + _NDIM).address(), INT32)[0].to(INT64)
                append(Pointer.at(item[_DTYPE], INT32)[_DTYPE_NUMBER].to(INT64) << 8 | ndim)
                with loop(ndim) as axis:
                    append(Pointer.at(item[_SHAPE], INT64)[axis])
                    append(Pointer.at(item[_STRIDES], INT64)[axis])
            with other:
                append(-item[_TYPE])
    key = Variable(count * 0)
    with when(count >= 0):
        key.set(Pointer(builder, api.bytes_from_string_and_size(words.code, (length.get() * 8).code), INT64).address())
    return NativeValue(Pointer.at(key.get(), INT64).code, is_error=(key.get() == 0).code)


def _pass_through(key: bytes) -> bytes:
    return key


class _Layouts:
    @functools.cached_property
    def key(self) -> Callable[[tuple[Any, ...]], bytes]:
        """`layouts.key(operands)` tells arrays apart by dtype, shape and strides, and other operands by type."""
        return compiled(_pass_through, (_Key(),), from_python=True).entry_point


layouts = _Layouts()
