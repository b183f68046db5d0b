"""Turn an elementwise formula into a SIMD block loop."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from distnn_kernels.cpu.jit import LANES, Longs, Pointer, Value, emitted
from distnn_kernels.cpu.jit.compiler import address
from distnn_kernels.cpu.jit.memory_access import register_dtype
from distnn_kernels.cpu.jit.values import FLOAT64, INT64, Variable, either, loop, when
from distnn_kernels.formula import Bits, Formula, Position, describe, where

# An operand's kind is an array's dtype, or one of the types float, int, Bits and Position.
Kind = Any


@functools.cache
def block_loop(formula: Formula, dtype: np.dtype, results: tuple[np.dtype, ...], inputs: tuple[Kind, ...]) -> int:
    """The address of a loop whose operands are the results followed by the inputs."""

    @emitted
    def emit(rows: Value, columns: Value, operands: Pointer, row_strides: Pointer, column_strides: Pointer) -> None:
        streams = [
            _Stream(kind, register_dtype(dtype), operands[index], row_strides[index], column_strides[index])
            for index, kind in enumerate(results + inputs)
        ]
        _emit_rows(formula, streams[: len(results)], streams[len(results) :], rows, columns)

    def elementwise(rows: int, columns: int, operands: Longs, row_strides: Longs, column_strides: Longs) -> None:
        emit(rows, columns, operands, row_strides, column_strides)

    return address(elementwise, INT64, repr((describe(formula, len(inputs)), register_dtype(dtype), results, inputs)))


class _Stream:
    """One operand, a vector at a time."""

    def __init__(self, kind: Kind, dtype: np.dtype, word: Value, row_stride: Value, stride: Value) -> None:
        self.kind, self.dtype, self.word, self.row_stride, self.stride = kind, dtype, word, row_stride, stride
        self.is_array = isinstance(kind, np.dtype)
        self.lane_numbers = word.constant(range(LANES), INT64, LANES)

    def is_dense(self) -> Value:
        return self.stride == self.kind.itemsize

    def start_row(self, row: Value) -> None:
        self.row_start = self.word + row * self.row_stride

    def read(self, column: Value, count: Value | None) -> Value:
        """Without `count`, the row is known to be dense and to have a whole vector left."""
        if self.kind is Position:
            return self.lane_numbers * self.stride + (self.row_start + column * self.stride)
        if self.kind is Bits:
            return self.word
        if not self.is_array:
            return (self.word.view(FLOAT64) if self.kind is float else self.word).to(self.dtype).splat(LANES)
        if count is None:
            return (Pointer.at(self.row_start, self.kind) + column).load(LANES).to(self.dtype)
        source = self._element(column)
        vector = Variable(source[0].splat(LANES))
        with when(self.stride != 0), either(self.is_dense()) as (dense, strided):
            with dense:
                vector.set(source.load_up_to(LANES, count))
            with strided:
                vector.set(source.gather(self._offsets(), count))
        return vector.get().to(self.dtype)

    def write(self, column: Value, count: Value | None, vector: Value) -> None:
        if count is None:
            (Pointer.at(self.row_start, self.kind) + column).store(vector)
            return
        with either(self.is_dense()) as (dense, strided):
            with dense:
                self._element(column).store_up_to(vector, count)
            with strided:
                self._element(column).scatter(self._offsets(), vector, count)

    def _element(self, column: Value) -> Pointer:
        return Pointer.at(self.row_start + column * self.stride, self.kind)

    def _offsets(self) -> Value:
        return self.lane_numbers * (self.stride >> (self.kind.itemsize.bit_length() - 1))


def _emit_rows(
    formula: Formula, results: Sequence[_Stream], inputs: Sequence[_Stream], rows: Value, columns: Value
) -> None:
    def step(column: Value, count: Value | None) -> None:
        values = formula(*[stream.read(column, count) for stream in inputs])
        for stream, value in zip(results, values if isinstance(values, tuple) else (values,), strict=True):
            stream.write(column, count, value)

    streams = [*results, *inputs]
    all_dense = functools.reduce(Value.__and__, [stream.is_dense() for stream in streams if stream.is_array])
    dense_columns = where(all_dense, columns & -LANES, 0)
    with loop(rows) as row:
        for stream in streams:
            stream.start_row(row)
        with loop(dense_columns, step=LANES) as column:
            step(column, None)
        with loop(columns, dense_columns, LANES) as column:
            step(column, columns - column)
