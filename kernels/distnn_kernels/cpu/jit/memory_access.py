"""Pointers while code is being generated. Half types widen to float32 on loading and round on storing."""

import math
from typing import Annotated, Any

import ml_dtypes
import numpy as np
from llvmlite import ir

from distnn_kernels.cpu.jit import host
from distnn_kernels.cpu.jit.values import (
    BOOL,
    FLOAT32,
    I32,
    I64,
    INT64,
    Value,
    Variable,
    call_function,
    either,
    llvm_type,
    type_suffix,
)
from distnn_kernels.formula import where

ADDRESS = ir.IntType(8).as_pointer()
FLOAT16, BFLOAT16 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
_STORED_AS: dict[np.dtype, np.dtype] = {
    BOOL: np.dtype(np.uint8),
    FLOAT16: np.dtype(np.uint16),
    BFLOAT16: np.dtype(np.uint16),
}


def register_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype that arithmetic on `dtype` runs in."""
    return FLOAT32 if dtype in (FLOAT16, BFLOAT16) else _STORED_AS.get(dtype, dtype)


class Pointer:
    """The address of an element. As a kernel's annotation: an array of the kernel's dtype, or None."""

    def __init__(self, builder: Any, code: Any, dtype: np.dtype) -> None:
        self.builder, self.code, self.dtype = builder, code, dtype
        self._stored = _STORED_AS.get(dtype, dtype)

    @staticmethod
    def at(address: Value, dtype: np.dtype) -> "Pointer":
        return Pointer(address.builder, address.builder.inttoptr(address.code, ADDRESS), dtype)

    def address(self) -> Value:
        return Value(self.builder, self.builder.ptrtoint(self.code, I64), INT64)

    def __add__(self, elements: Any) -> "Pointer":
        offset = elements.to(INT64).code if isinstance(elements, Value) else I64(elements)
        moved = self.builder.gep(self._typed(0), [offset])
        return Pointer(self.builder, self.builder.bitcast(moved, ADDRESS), self.dtype)

    def __getitem__(self, index: Any) -> Any:
        return (self + index).load(0)

    def __setitem__(self, index: Any, value: Any) -> None:
        (self + index).store(value)

    def load(self, lanes: int, count: Value | None = None) -> Value:
        """Read `lanes` elements, or only the first `count`, with zeros after them."""
        if count is None:
            return self._decode(self.builder.load(self._typed(lanes), align=1))
        return self._masked_read("load", self._typed(lanes), lanes, count)

    def store(self, value: Value, count: Value | None = None) -> None:
        """Write a value's lanes, or only the first `count`."""
        if count is None:
            self.builder.store(self._encode(value), self._typed(value.lanes), align=1)
        else:
            self._masked_write("store", self._typed(value.lanes), value, count)

    def load_up_to(self, lanes: int, count: Value) -> Value:
        """Like `load`, but a whole vector skips the mask, which is slow without AVX-512."""
        result = Variable(count.constant(0, register_dtype(self.dtype), lanes))
        with either(count >= lanes) as (whole, part):
            with whole:
                result.set(self.load(lanes))
            with part:
                result.set(self.load(lanes, count))
        return result.get()

    def store_up_to(self, value: Value, count: Value) -> None:
        with either(count >= value.lanes) as (whole, part):
            with whole:
                self.store(value)
            with part:
                self.store(value, count)

    def gather(self, offsets: Value, count: Value) -> Value:
        """Read the elements at the first `count` of a vector of offsets."""
        return self._masked_read("gather", self._addresses(offsets), offsets.lanes, count)

    def scatter(self, offsets: Value, value: Value, count: Value) -> None:
        self._masked_write("scatter", self._addresses(offsets), value, count)

    def prefetch(self) -> None:
        call_function(self.builder, "llvm.prefetch.p0", ir.VoidType(), [self.code, I32(0), I32(3), I32(1)])

    def _typed(self, lanes: int) -> Any:
        return self.builder.bitcast(self.code, llvm_type(self._stored, lanes).as_pointer())

    def _addresses(self, offsets: Value) -> Any:
        addresses = offsets.to(INT64) * self.dtype.itemsize + self.address()
        return self.builder.inttoptr(addresses.code, ir.VectorType(llvm_type(self._stored).as_pointer(), offsets.lanes))

    def _masked_name(self, action: str, lanes: int) -> str:
        pointers = "p0" if action in ("load", "store") else f"v{lanes}p0"
        return f"llvm.masked.{action}.{type_suffix(llvm_type(self._stored, lanes))}.{pointers}"

    def _masked_read(self, action: str, source: Any, lanes: int, count: Value) -> Value:
        kind = llvm_type(self._stored, lanes)
        arguments = [source, I32(1), first_lanes(count, lanes).code, kind(None)]
        return self._decode(call_function(self.builder, self._masked_name(action, lanes), kind, arguments))

    def _masked_write(self, action: str, target: Any, value: Value, count: Value) -> None:
        arguments = [self._encode(value), target, I32(1), first_lanes(count, value.lanes).code]
        call_function(self.builder, self._masked_name(action, value.lanes), ir.VoidType(), arguments)

    def _decode(self, code: Any) -> Value:
        stored = Value(self.builder, code, self._stored)
        if self.dtype == BFLOAT16:
            return (stored.to(np.uint32) << 16).view(FLOAT32)
        return _widen_float16(stored) if self.dtype == FLOAT16 else stored

    def _encode(self, value: Value) -> Any:
        if self.dtype == BFLOAT16:
            value = _round_to_bfloat16(value.to(FLOAT32))
        elif self.dtype == FLOAT16:
            value = _round_to_float16(value.to(FLOAT32))
        elif self.dtype == BOOL:
            value = value.to(BOOL)
        return value.to(self._stored).code


def first_lanes(count: Value, lanes: int) -> Value:
    """A mask of the first `count` lanes."""
    return count.constant(range(lanes), np.int32, lanes) < where(count > lanes, lanes, count)


def _round_to_bfloat16(x: Value) -> Value:
    bits = x.view(np.uint32)
    return where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)


def _widen_float16(stored: Value) -> Value:
    if host.CONVERTS_FLOAT16:
        return stored.view(FLOAT16).to(FLOAT32)
    bits = stored.to(np.uint32)
    magnitude = (bits & 0x7FFF) << 13
    size = where(magnitude >= 0x7C00 << 13, (magnitude | 0x7F800000).view(FLOAT32), magnitude.view(FLOAT32) * 2.0**112)
    return size.copysign((bits << 16).view(FLOAT32))


def _round_to_float16(x: Value) -> Value:
    if host.CONVERTS_FLOAT16:
        return x.to(FLOAT16).view(np.uint16)
    size = x.abs()
    bits = size.view(np.uint32)
    normal = (bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13
    denormal = (size + 0.5).view(np.uint32) - (126 << 23)  # at 0.5, float32's step is float16's smallest
    finite = where(size < 2.0**-14, denormal, where(size < 65520, normal, 0x7C00))
    return where(size <= math.inf, finite, 0x7E00) | ((x.view(np.uint32) >> 16) & 0x8000)


# Annotations for arrays whose dtype is not the kernel's own.
Bytes = Annotated[Pointer, "uint8"]
Ints = Annotated[Pointer, "int32"]
Longs = Annotated[Pointer, "int64"]
Floats = Annotated[Pointer, "float32"]
Doubles = Annotated[Pointer, "float64"]
# A tuple of arrays, floats and integers, seen as 64-bit words: an address, a float's bits, an integer.
Slots = Annotated[Pointer, "int64", "slots"]
