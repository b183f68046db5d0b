"""The register tile: the one multiply-add loop under matrix products and convolutions.

It multiplies rows of `a`, found through tables of offsets, by a panel of `b`:

    c[row.c + j] = sum over blocks and k < depth of  a[row.a + block.a + k * a_step] * b[block.b + k * b_step + j]

With one block that is a matrix product. With a row a pixel and a block a filter tap it is a convolution, of any
stride, dilation and number of dimensions. `b` is read in whole vectors, so its rows must be padded to them.
How `a` is read, and how the sums start, grow and are stored, is data, an `Arithmetic`: int8 layers bring their own.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from distnn_kernels.cpu.jit import Longs, Pointer, Value, emitted, routine
from distnn_kernels.cpu.jit.host import REGISTERS, VECTOR_BYTES
from distnn_kernels.cpu.jit.values import Variable, either, loop, when
from distnn_kernels.formula import where
from distnn_kernels.layout import ceil_div

# For each width in vectors, the heights of its tiles. The sums, a row of b and one element of a fill the registers.
_HEIGHTS = {1: (8, 4), 2: (8, 4), 3: (8, 4), 4: (6, 4, 2)} if REGISTERS == 32 else {1: (8, 4), 2: (6, 4, 2)}
ROW_MULTIPLE = 24  # of every height
PANEL_BYTES = max(_HEIGHTS) * VECTOR_BYTES


class Place(NamedTuple):
    """A finished vector of sums, and where it goes."""

    target: Pointer
    total: Variable
    column: int  # of its first lane, within the panel
    lanes: Value | None  # how many to store; None for all


class Arithmetic(NamedTuple):
    start: Callable[[int], list[Value]]  # a row's first sums, given the panel's width in vectors
    read: Callable[[Pointer, int], list[Value]]  # from a place in `a`, the left operand of each of those sums
    multiply_add: Callable[[Value, Value, Value], Value]  # (left, right, sums) to the new sums
    finish: Callable[[list[Place]], None]


def tile_lanes(dtype: np.dtype) -> int:
    return VECTOR_BYTES // dtype.itemsize


def panel_width(columns: int, dtype: np.dtype) -> int:
    """The width that cuts `columns` into the fewest and most even panels."""
    vectors = max(1, ceil_div(columns, tile_lanes(dtype)))
    return ceil_div(vectors, ceil_div(vectors, max(_HEIGHTS))) * tile_lanes(dtype)


def multiply_cycles(products: int, dtype: np.dtype) -> int:
    return products // tile_lanes(dtype)


@routine
def multiply_panel(
    c: Pointer,
    columns: int,
    a: Pointer,
    a_step: int,
    b: Pointer,
    b_step: int,
    rows: Longs,
    row_count: int,
    blocks: Longs,
    block_count: int,
    depth: int,
    bias: Pointer,
    accumulate: bool,
) -> None:
    """`rows` holds (a, c) pairs of offsets and `blocks` (a, b) pairs. Adds `bias[j]`, if given, and c, if asked."""
    _emit_plain_panel(c, bias, accumulate, columns, a, a_step, b, b_step, rows, row_count, blocks, block_count, depth)


@emitted
def _emit_plain_panel(c: Pointer, bias: Pointer, accumulate: Value, columns: Value, *operands: Any) -> None:
    lanes = tile_lanes(c.dtype)

    def start(width: int) -> list[Value]:
        starts = [Variable(columns.constant(0, c.dtype, lanes)) for _ in range(width)]
        with when(bias.address() != 0):
            for j, first in enumerate(starts):
                first.set((bias + j * lanes).load(lanes, columns - j * lanes))
        return [first.get() for first in starts]

    def read(place: Pointer, width: int) -> list[Value]:
        return [place[0].splat(lanes)] * width

    def finish(places: list[Place]) -> None:
        with when(accumulate != 0):
            for target, total, _, count in places:
                total.set(total.get() + target.load(lanes, count))
        for target, total, _, count in places:
            target.store(total.get(), count)

    emit_panel(Arithmetic(start, read, Value.multiply_add, finish), c, columns, *operands)


def emit_panel(
    arithmetic: Arithmetic,
    c: Pointer,
    columns: Value,
    a: Pointer,
    a_step: Value,
    b: Pointer,
    b_step: Value,
    rows: Pointer,
    row_count: Value,
    blocks: Pointer,
    block_count: Value,
    depth: Value,
) -> None:
    """The sums have `b`'s dtype; `a` and `c` may have others."""
    lanes = tile_lanes(b.dtype)

    def multiply(first_row: Value, height: int, starts: list[Value]) -> None:
        # Rows past the end repeat the last one: they read valid memory and store equal values.
        entries = [rows + 2 * where(first_row + i < row_count, first_row + i, row_count - 1) for i in range(height)]
        a_offsets = [entry[0] for entry in entries]
        sums = [[Variable(start) for start in starts] for _ in entries]
        with loop(block_count) as block:
            a_block, b_block = a + blocks[2 * block], b + blocks[2 * block + 1]
            with loop(depth) as k:
                right = [(b_block + k * b_step + j * lanes).load(lanes) for j in range(len(starts))]
                a_here = _opaque(a_block + k * a_step)
                for offset, row in zip(a_offsets, sums):
                    for total, left, vector in zip(row, arithmetic.read(a_here + offset, len(row)), right):
                        total.set(arithmetic.multiply_add(left, vector, total.get()))
        _write_back(arithmetic, [c + entry[1] for entry in entries], sums, columns, lanes)

    for width, heights in _HEIGHTS.items():
        with when((columns > (width - 1) * lanes) & (columns <= width * lanes)):
            starts, done = arithmetic.start(width), Variable(row_count * 0)
            for height, next_height in zip(heights, (*heights[1:], 0)):
                with loop(row_count - next_height, done.get(), height) as first_row:
                    multiply(first_row, height, starts)
                    done.set(first_row + height)


def _opaque(pointer: Pointer) -> Pointer:
    """Hide where a pointer came from, or LLVM gives every row a moving pointer and runs out of registers."""
    kind = pointer.code.type
    code = pointer.builder.asm(ir.FunctionType(kind, [kind]), "", "=r,0", [pointer.code], side_effect=False)
    return Pointer(pointer.builder, code, pointer.dtype)


def _write_back(
    arithmetic: Arithmetic, targets: list[Pointer], sums: list[list[Variable]], columns: Value, lanes: int
) -> None:
    width = len(sums[0])

    def write(last_count: Value | None) -> None:
        places = [
            Place(target + j * lanes, total, j * lanes, last_count if j == width - 1 else None)
            for target, row in zip(targets, sums)
            for j, total in enumerate(row)
        ]
        arithmetic.finish(places)

    with either(columns == width * lanes) as (whole, ragged):
        with whole:
            write(None)
        with ragged:
            write(columns - (width - 1) * lanes)
