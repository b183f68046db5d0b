"""Reduce several ranks' arrays to one, in rank order. Half types add up in float32 and round once."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from distnn_kernels.cpu.jit import LANES, Longs, Pointer, Value, emitted
from distnn_kernels.cpu.jit.compiler import address, call, compiled, parameter_types
from distnn_kernels.cpu.jit.memory_access import register_dtype
from distnn_kernels.cpu.jit.values import Variable, loop, when
from distnn_kernels.formula import maximum, minimum

SUM, AVERAGE, PRODUCT, MINIMUM, MAXIMUM, AND, OR, XOR = range(8)

_FOR_NUMBERS: dict[int, Any] = {SUM: operator.add, PRODUCT: operator.mul, MINIMUM: minimum, MAXIMUM: maximum}
_FOR_FLOATS = _FOR_NUMBERS | {AVERAGE: operator.add}
_FOR_INTEGERS = _FOR_NUMBERS | {AND: operator.and_, OR: operator.or_, XOR: operator.xor}
_BLOCK = 4 * LANES


@emitted
def _emit_combine(like: Pointer, op: Value, table: Pointer, sources: Value, targets: Value, size: Value) -> None:
    is_float = register_dtype(like.dtype).kind == "f"

    def combine_at(start: Value, lanes: int) -> None:
        total = Variable((Pointer.at(table[0], like.dtype) + start).load(lanes))
        with loop(sources, 1) as source:
            term = (Pointer.at(table[source], like.dtype) + start).load(lanes)
            for code, formula in (_FOR_FLOATS if is_float else _FOR_INTEGERS).items():
                with when(op == code):
                    total.set(formula(total.get(), term))
        if is_float:
            with when(op == AVERAGE):
                total.set(total.get() / sources)
        with loop(sources + targets, sources) as target:
            (Pointer.at(table[target], like.dtype) + start).store(total.get())

    count = size / like.dtype.itemsize
    blocked = count / _BLOCK * _BLOCK
    with loop(blocked, 0, _BLOCK) as start:
        combine_at(start, _BLOCK)
    with loop(count, blocked) as start:
        combine_at(start, 0)


def _combine(like: Pointer, op: int, table: Longs, sources: int, targets: int, size: int) -> None:
    """`table` holds the sources' addresses, then the targets'. Each has `size` bytes. `like` is not read."""
    _emit_combine(like, op, table, sources, targets, size)


@functools.cache
def combiner(dtype: np.dtype) -> int:
    """The address of `_combine` for a dtype, so that its callers compile once for all dtypes."""
    return address(_combine, dtype)


@functools.cache
def python_entry(function: Callable[..., None]) -> Callable[..., None]:
    """Runs on the calling thread, without the GIL."""
    return compiled(function, parameter_types(function, "uint8"), from_python=True).entry_point


def _call_combiner(code: int, op: int, table: Longs, sources: int, targets: int, size: int) -> None:
    call(code, table, op, table, sources, targets, size)


def combine(op: int, sources: Sequence[np.ndarray], target: np.ndarray) -> None:
    """All arrays are contiguous and have the same number of bytes. `target` gives the dtype, and may be a source."""
    table = np.array([array.ctypes.data for array in (*sources, target)], np.int64)
    python_entry(_call_combiner)(combiner(target.dtype), op, table, len(sources), 1, target.nbytes)
