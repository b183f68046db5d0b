"""The register tile's arithmetic for 8-bit operands: exact int32 sums, scaled as they leave the registers.

A 32-bit word holds neighbouring elements of an operand, and one step adds the dot product of two words to each sum.
With VNNI those are four bytes. Without it they are two int16, since the older instruction for bytes saturates.
"""

from typing import Any

import numpy as np

from distnn_kernels.cpu.jit import LANES, Pointer, Value
from distnn_kernels.cpu.jit.bindings import emitted_with_constants
from distnn_kernels.cpu.jit.host import FEATURES, VECTOR_BYTES
from distnn_kernels.cpu.jit.simd import scratch
from distnn_kernels.cpu.jit.values import FLOAT32, INT32, call_function, llvm_type, loop
from distnn_kernels.cpu.tile import Arithmetic, Place, emit_panel
from distnn_kernels.formula import where

_BITS, _FEATURES = 8 * VECTOR_BYTES, set(FEATURES.split(","))
HAS_VNNI = {"+avx512vnni", "+avx512vl"} <= _FEATURES or ("+avxvnni" in _FEATURES and _BITS < 512)
ACTIVATION, WEIGHT = map(np.dtype, ("uint8", "int8") if HAS_VNNI else ("int16", "int16"))
PER_WORD = 4 // ACTIVATION.itemsize

_PAIRS_FEATURE, _PAIRS_INSTRUCTION = {
    128: ("+sse2", "llvm.x86.sse2.pmadd.wd"),
    256: ("+avx2", "llvm.x86.avx2.pmadd.wd"),
    512: ("+avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
}[_BITS]
_ROUNDER = 2.0**23  # adding it leaves a small float32, rounded, in the low bits


def _add_dot_products(left: Value, right: Value, total: Value) -> Value:
    builder, kind = total.builder, total.code.type
    if HAS_VNNI:
        operands = [total.code, left.code, right.code]
        return total.like(call_function(builder, f"llvm.x86.avx512.vpdpbusd.{_BITS}", kind, operands))
    if _PAIRS_FEATURE in _FEATURES:
        operands = [builder.bitcast(words.code, llvm_type(WEIGHT, 2 * LANES)) for words in (left, right)]
        return total + total.like(call_function(builder, _PAIRS_INSTRUCTION, kind, operands))
    return total + (left & 0xFFFF) * (right << 16 >> 16) + (left >> 16) * (right >> 16)


def _store_bytes(target: Pointer, vector: Value, count: Value | None) -> None:
    if count is None or "+avx512bw" in _FEATURES:
        target.store(vector, count)
        return
    # Elsewhere a masked store of bytes becomes a branch for each lane, which takes seconds to compile.
    spare = scratch(target, LANES)
    spare.store(vector)
    with loop(count) as lane:
        target[lane] = spare[lane]


def _read_word(place: Pointer, width: int) -> list[Value]:
    return [Pointer(place.builder, place.code, INT32)[0].splat(LANES)] * width


def _read_channels(place: Pointer, width: int) -> list[Value]:
    return [(place + j * LANES).load(LANES).to(INT32) for j in range(width)]


@emitted_with_constants
def multiply_codes(
    is_depthwise: bool, weight_sums: Pointer, scales: Pointer, bias: Pointer, zero_point: Value,
    gain: Value, bias_gain: Value, shift: Value, floor: Value, *operands: Any,
) -> None:  # fmt: skip
    """Stores `max(floor, ((a - zero_point) @ b) * scales * gain + bias * bias_gain + shift)`, as float32 or uint8.

    `operands` are those of `emit_panel`. The three arrays have an entry a column, and are padded to whole vectors.
    If `is_depthwise`, column `j` reads its own element of `a`, `j` further on, as a word of one element.
    """

    def start(width: int) -> list[Value]:
        return [(weight_sums + j * LANES).load(LANES) * -zero_point for j in range(width)]

    def finish(places: list[Place]) -> None:
        columns = sorted({place.column for place in places})
        factors = {column: (scales + column).load(LANES) * gain for column in columns}
        offsets = {column: (bias + column).load(LANES) * bias_gain + shift for column in columns}
        for target, total, column, count in places:
            value = total.get().to(FLOAT32).multiply_add(factors[column], offsets[column])
            value = where(value < floor, floor, value)
            if target.dtype == FLOAT32:
                target.store(value, count)
            else:
                _store_bytes(target, (where(value < 255, value, 255) + _ROUNDER).view(INT32), count)

    emit_panel(Arithmetic(start, _read_channels if is_depthwise else _read_word, _add_dot_products, finish), *operands)
