"""Vector operations for kernels. Vectors also take `+ - * /`, comparisons, `where`, `maximum` and `minimum`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from distnn_kernels.cpu.jit.bindings import emitted, emitted_with_constants
from distnn_kernels.cpu.jit.host import LANES
from distnn_kernels.cpu.jit.memory_access import ADDRESS, Pointer, first_lanes, register_dtype
from distnn_kernels.cpu.jit.values import FLOAT64, INT32, INT64, Value, call_function
from distnn_kernels.formula import maximum, minimum


@emitted
def load(source: Pointer, count: Value | None = None) -> Value:
    """One vector; with `count`, at most that many elements, and zeros after them."""
    return source.load(LANES) if count is None else source.load_up_to(LANES, count)


@emitted
def store(target: Pointer, vector: Value, count: Value | None = None) -> None:
    """One vector, converted to the target's dtype; with `count`, at most that many elements."""
    if count is None:
        target.store(vector)
    else:
        target.store_up_to(vector, count)


@emitted
def splat(like: Pointer, number: Value) -> Value:
    """A vector of `number`, of the dtype that loading from `like` gives."""
    return number.to(register_dtype(like.dtype)).splat(LANES)


@emitted
def lowest(like: Pointer) -> Value:
    """A vector that nothing loaded from `like` is below."""
    dtype = register_dtype(like.dtype)
    return like.address().constant(-np.inf if dtype.kind == "f" else np.iinfo(dtype).min, dtype, LANES)


@emitted
def lane_numbers(first: Value) -> Value:
    """The int32 vector first, first + 1, ..."""
    return first.constant(range(LANES), INT32, LANES) + first


@emitted
def lanes_below(count: Value) -> Value:
    return first_lanes(count, LANES)


@emitted
def to_double(x: Value) -> Value:
    return x.to(FLOAT64)


@emitted
def exp(x: Value) -> Value:
    return x.exp()


@emitted
def log(x: Value) -> Value:
    return x.log()


def fold_lanes(vector: Value, combine: Callable[[Any, Any], Any]) -> Value:
    while vector.lanes > 1:
        half = vector.lanes // 2
        vector = combine(vector.shuffle(vector, range(half)), vector.shuffle(vector, range(half, 2 * half)))
    return vector.lane(0)


@emitted
def sum_lanes(vector: Value) -> Value:
    return fold_lanes(vector, lambda a, b: a + b)


@emitted
def max_lanes(vector: Value) -> Value:
    return fold_lanes(vector, maximum)


@emitted
def min_lanes(vector: Value) -> Value:
    return fold_lanes(vector, minimum)


@emitted
def item_size(array: Pointer) -> int:
    return array.dtype.itemsize


@emitted
def address_of(array: Pointer) -> Value:
    return array.address()


@emitted
def null(like: Pointer) -> Pointer:
    """What None arrives as: a pointer that is false."""
    return Pointer(like.builder, ADDRESS(None), like.dtype)


@emitted
def clear(target: Pointer, count: Value) -> None:
    arguments = [target.code, ir.IntType(8)(0), (count * target.dtype.itemsize).code, cgutils.false_bit]
    call_function(target.builder, "llvm.memset.p0.i64", ir.VoidType(), arguments)


@emitted
def prefetch(place: Pointer) -> None:
    """Start fetching a cache line. Any address will do, in bounds or not."""
    place.prefetch()


@emitted_with_constants
def scratch(like: Pointer, size_in_bytes: int) -> Pointer:
    """Aligned stack memory of `like`'s dtype. A thread's stack may be as small as 2 MiB."""
    with like.builder.goto_entry_block():
        block = like.builder.alloca(ir.ArrayType(ir.IntType(8), size_in_bytes))
    block.align = 64
    return Pointer(like.builder, like.builder.bitcast(block, ADDRESS), like.dtype)


@emitted
def as_longs(array: Pointer) -> Pointer:
    return Pointer(array.builder, array.code, INT64)
