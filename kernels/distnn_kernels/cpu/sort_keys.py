"""Integers that are ordered as the elements are, and a stable sort of them."""

import numpy as np
from llvmlite import ir

from distnn_kernels.cpu.jit import LANES, Ints, Pointer, Value, emitted, inline, routine
from distnn_kernels.cpu.jit.simd import clear, item_size, lane_numbers, load, scratch, store
from distnn_kernels.cpu.jit.values import I64, INT32, INT64, call_function, type_suffix
from distnn_kernels.cpu.jit.vector_math import lane_bits
from distnn_kernels.formula import where

MOST_POSITIONS = 2**31 - 2 * LANES  # positions travel as int32
_MOST_COMPARED = 6 * LANES  # up to here, comparing all pairs beats a radix sort
_NARROW_DIGIT, _WIDE_DIGIT = 8, 11  # bits
_TALLY_BYTES = 4 << _WIDE_DIGIT


def _key_dtype(dtype: np.dtype) -> np.dtype:
    return INT64 if dtype.itemsize == 8 else INT32


@emitted
def as_keys(room: Pointer, like: Pointer) -> Pointer:
    return Pointer(room.builder, room.code, _key_dtype(like.dtype))


@emitted
def as_positions(room: Pointer) -> Pointer:
    return Pointer(room.builder, room.code, INT32)


@emitted
def keys_of(vector: Value, reverses: Value, nan_is_last: Value) -> Value:
    """Keys that rise with the elements, or else fall. Both zeros have one key, and every NaN an extreme one."""
    dtype = _key_dtype(vector.dtype)
    flip, limits = (0 - reverses.to(dtype)), np.iinfo(dtype)
    if vector.dtype.kind != "f":
        return vector.to(dtype) ^ flip
    bits = (vector + 0.0).view(dtype)
    keys = bits ^ ((bits >> (limits.bits - 1)) & limits.max) ^ flip
    return where(vector != vector, nan_is_last.to(dtype) * -1 ^ limits.min, keys)


@emitted
def any_lane(mask: Value) -> Value:
    return lane_bits(mask) != 0


@emitted
def append_where(mask: Value, target: Pointer, vector: Value) -> Value:
    """Store the chosen lanes side by side, and count them."""
    builder = mask.builder
    place = builder.bitcast(target.code, vector.code.type.element.as_pointer())
    name = f"llvm.masked.compressstore.{type_suffix(vector.code.type)}"
    call_function(builder, name, ir.VoidType(), [vector.code, place, mask.code])
    return Value(builder, call_function(builder, "llvm.ctpop.i64", I64, [lane_bits(mask).code]), INT64)


@inline
def _sort_by_comparing(
    keys: Pointer, positions: Ints, new_keys: Pointer, new_positions: Ints, count: int, ranks: Ints
) -> None:
    """A key's rank is the number of keys that go before it."""
    for first in range(0, count, LANES):
        own, numbers, last = load(keys + first, count - first), lane_numbers(first), min(first + LANES, count)
        before = numbers * 0
        for other in range(first):
            before = where(own >= keys[other], before + 1, before)
        for other in range(first, last):
            before = where((own > keys[other]) | ((own == keys[other]) & (numbers > other)), before + 1, before)
        for other in range(last, count):
            before = where(own > keys[other], before + 1, before)
        store(ranks + first, before)
    for index in range(count):
        new_keys[ranks[index]], new_positions[ranks[index]] = keys[index], positions[index]


@inline
def _sort_by_digit(
    keys: Pointer, positions: Ints, new_keys: Pointer, new_positions: Ints, count: int,
    tally: Ints, shift: int, bits: int, sign: int,
) -> bool:  # fmt: skip
    """One pass of a radix sort; False if all keys have the same digit and nothing was written."""
    mask = (1 << bits) - 1
    clear(tally, mask + 1)
    for index in range(count):
        tally[((keys[index] >> shift) & mask) ^ sign] += 1
    if tally[((keys[0] >> shift) & mask) ^ sign] == count:
        return False
    passed = 0
    for digit in range(mask + 1):
        tally[digit], passed = passed, passed + tally[digit]
    for index in range(count):
        key = keys[index]
        digit = ((key >> shift) & mask) ^ sign
        place = tally[digit]
        tally[digit] = place + 1
        new_keys[place], new_positions[place] = key, positions[index]
    return True


@routine
def sort_keys(keys: Pointer, positions: Ints, spare_keys: Pointer, spare_positions: Ints, count: int) -> None:
    """Sort keys, and their positions with them, in place. The spare arrays are as long."""
    tally, is_in_spare = scratch(positions, _TALLY_BYTES), False
    if count <= _MOST_COMPARED:
        _sort_by_comparing(keys, positions, spare_keys, spare_positions, count, tally)
        keys, positions, spare_keys, spare_positions, is_in_spare = spare_keys, spare_positions, keys, positions, True
    else:
        width, step = 8 * item_size(keys), _WIDE_DIGIT if count > 2 << _WIDE_DIGIT else _NARROW_DIGIT
        for shift in range(0, width, step):
            bits = min(step, width - shift)
            sign = 1 << (bits - 1) if shift + bits == width else 0
            if _sort_by_digit(keys, positions, spare_keys, spare_positions, count, tally, shift, bits, sign):
                keys, positions, spare_keys, spare_positions = spare_keys, spare_positions, keys, positions
                is_in_spare = not is_in_spare
    if is_in_spare:
        for first in range(0, count, LANES):
            store(spare_keys + first, load(keys + first, count - first), count - first)
            store(spare_positions + first, load(positions + first, count - first), count - first)
