"""Copy a two-dimensional block between layouts, transposing in registers where that helps."""

import functools

import numpy as np

from distnn_kernels.cpu.jit import LANES, Longs, Pointer, Value, emitted, routine
from distnn_kernels.cpu.jit.compiler import address
from distnn_kernels.cpu.jit.host import VECTOR_BYTES
from distnn_kernels.cpu.jit.simd import item_size, load, store
from distnn_kernels.cpu.jit.values import either, when
from distnn_kernels.formula import where


@emitted
def _side(like: Pointer) -> int:
    return min(LANES, VECTOR_BYTES // like.dtype.itemsize)


def _transposed(vectors: list[Value]) -> list[Value]:
    """Swap the off-diagonal quarters of ever larger squares."""
    side, span = len(vectors), 1
    while span < side:
        low = [lane + side - span if lane & span else lane for lane in range(side)]
        high = [lane + side if lane & span else lane + span for lane in range(side)]
        vectors = [
            vectors[row - span].shuffle(vectors[row], high)
            if row & span
            else vectors[row].shuffle(vectors[row + span], low)
            for row in range(side)
        ]
        span *= 2
    return vectors


@emitted
def _transpose_square(
    target: Pointer, target_row: Value, source: Pointer, source_column: Value, rows: Value, columns: Value
) -> None:
    side = _side(source)
    with either((rows >= side) & (columns >= side)) as (whole, edge):
        with whole:
            for row, vector in enumerate(_transposed([(source + source_column * i).load(side) for i in range(side)])):
                (target + target_row * row).store(vector)
        with edge:
            starts = [source + source_column * where(columns > i, i, 0) for i in range(side)]
            for row, vector in enumerate(_transposed([start.load(side, rows) for start in starts])):
                with when(rows > row):
                    (target + target_row * row).store(vector, columns)


@routine
def copy_block(
    target: Pointer, target_row: int, source: Pointer, source_row: int, source_column: int, rows: int, columns: int
) -> None:
    """target[r * target_row + c] = source[r * source_row + c * source_column]"""
    if source_column == 1:
        for row in range(rows):
            for column in range(0, columns, LANES):
                vector = load(source + (row * source_row + column), columns - column)
                store(target + (row * target_row + column), vector, columns - column)
    elif source_row == 1:
        side = _side(source)
        for column in range(0, columns, side):
            for row in range(0, rows, side):
                corner = source + (row + column * source_column)
                _transpose_square(
                    target + (row * target_row + column),
                    target_row,
                    corner,
                    source_column,
                    rows - row,
                    columns - column,
                )
    else:
        for row in range(rows):
            for column in range(columns):
                target[row * target_row + column] = source[row * source_row + column * source_column]


@functools.cache
def transposing_loop(itemsize: int) -> int:
    """A block loop that copies a source with dense rows-axis to a target with dense columns-axis."""
    dtype = np.dtype({1: "uint8", 2: "uint16", 4: "float32", 8: "float64"}[itemsize])

    @emitted
    def operand(word: Value) -> Pointer:
        return Pointer.at(word, dtype)

    def transpose(rows: int, columns: int, operands: Longs, row_strides: Longs, column_strides: Longs) -> None:
        target, source = operand(operands[0]), operand(operands[1])
        size = item_size(target)
        copy_block(target, row_strides[0] // size, source, 1, column_strides[1] // size, rows, columns)

    return address(transpose, dtype, dtype.name)
