"""Loops over a run of adjacent elements, for `@emitted` functions. Each `for` here runs while code is generated, and
emits its body once for each variant."""

from collections.abc import Iterator

from distnn_kernels.cpu.jit import LANES, Pointer, Value, emitted, inline
from distnn_kernels.cpu.jit.memory_access import first_lanes, register_dtype
from distnn_kernels.cpu.jit.values import FLOAT64, either, loop, when
from distnn_kernels.formula import minimum, where

STRETCH = 128 * LANES  # terms summed in their own precision before they join a float64 total


def vectors(stop: Value, start: Value | int = 0) -> Iterator[tuple[Value, Value | None]]:
    """(first element, None) in a loop over the whole vectors; then (first element, count) for what is left."""
    left = (stop - start) & (LANES - 1)
    with loop(stop - left, start, LANES) as first:
        yield first, None
    with when(left > 0):
        yield stop - left, left


def stretches(size: Value) -> Iterator[tuple[Value, Value]]:
    """(stop, start) for `vectors`."""
    with loop(size, 0, STRETCH) as start:
        yield minimum(start + STRETCH, size), start


def optional(array: Pointer) -> Iterator[Pointer | None]:
    """The array where the kernel was given one, and None where it was not."""
    with either(array.address() != 0) as (given, absent):
        with given:
            yield array
        with absent:
            yield None


def cases(flag: Value) -> Iterator[bool]:
    with either(flag != 0) as (raised, lowered):
        with raised:
            yield True
        with lowered:
            yield False


def padded(vector: Value, count: Value | None, filler: Value | float) -> Value:
    """`filler` in the lanes after `count`."""
    return vector if count is None else where(first_lanes(count, LANES), vector, filler)


def accumulate(totals: Pointer, vector: Value, count: Value | None) -> None:
    totals.store(totals.load(LANES, count) + vector.to(totals.dtype), count)


@emitted
def wide_pointer(table: Pointer, like: Pointer) -> Pointer:
    """`table` as an array of the dtype that arithmetic on `like` runs in."""
    return Pointer(table.builder, table.code, register_dtype(like.dtype))


@emitted
def narrowed(like: Pointer, x: Value) -> Value:
    """In the dtype that arithmetic on `like` runs in."""
    return x.to(register_dtype(like.dtype))


@emitted
def rounded(like: Pointer, number: Value) -> Value:
    """The nearest float64 that `narrowed` leaves exact."""
    return narrowed(like, number).to(FLOAT64)


@inline
def rows_together(size: int) -> int:
    """How many rows, up to LANES, to take through each stage at once, so that the waits of short ones overlap."""
    return min(max(2048 // size, 1), LANES)
