"""Visit strided arrays of one shape in two-dimensional blocks.

A block loop is a compiled function `(rows, columns, operands, row_strides, column_strides)`. An operand is an
address or a scalar's bits, and strides are in bytes.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from distnn_kernels.cpu.jit import Longs, Slots, kernel
from distnn_kernels.cpu.jit.bindings import MAX_SLOTS
from distnn_kernels.cpu.jit.compiler import call
from distnn_kernels.cpu.jit.simd import scratch
from distnn_kernels.layout import axis_order, ceil_div

_BLOCK_ELEMENTS = 4096
_TRANSPOSED_COLUMNS = 64
_SLOT_BYTES = 8 * MAX_SLOTS
_HEADER = 7


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each operand


def merge_axes(shape: Sequence[int], all_strides: Sequence[Sequence[int]]) -> list[Axis]:
    """The fewest axes, and at least two, that visit the same elements; the first array sets their order."""
    axes: list[Axis] = []
    for index in axis_order(shape, all_strides[:1]):
        size, strides = shape[index], tuple(own[index] for own in all_strides)
        if size != 1:
            if axes and axes[-1].strides == tuple(size * stride for stride in strides):
                size *= axes.pop().size
            axes.append(Axis(size, strides))
    return [Axis(1, (0,) * len(all_strides))] * (2 - len(axes)) + axes


def plan_walk(block_loop: int, axes: Sequence[Axis], square_blocks: bool = False) -> tuple[int, np.ndarray]:
    """(number of blocks, table) for `walk`. The last two axes are the blocks' rows and columns."""
    *outer, rows, columns = axes
    block_columns = max(1, min(columns.size, _TRANSPOSED_COLUMNS if square_blocks else _BLOCK_ELEMENTS))
    block_rows = (
        ceil_div(_BLOCK_ELEMENTS // block_columns, 16) * 16 if square_blocks else _BLOCK_ELEMENTS // block_columns
    )
    steps = [
        Axis(ceil_div(axis.size, block), tuple(block * stride for stride in axis.strides))
        for axis, block in ((columns, block_columns), (rows, block_rows))
    ] + outer[::-1]
    table = [block_loop, len(rows.strides), len(steps), columns.size, block_columns, rows.size, block_rows]
    table += [*rows.strides, *columns.strides]
    for step in steps:
        table += [step.size, *step.strides]
    return prod(step.size for step in steps), np.array(table, np.int64)


@kernel
def _walk(start: int, stop: int, table: Longs, operands: Slots) -> None:
    count, row_strides = table[1], table + _HEADER
    here = scratch(table, _SLOT_BYTES)
    for block in range(start, stop):
        for operand in range(count):
            here[operand] = operands[operand]
        rest, rows, columns = block, 0, 0
        for level in range(table[2]):
            step = row_strides + (2 * count + level * (count + 1))
            index = rest
            if rest >= step[0]:
                rest, index = divmod(rest, step[0])
            else:
                rest = 0
            for operand in range(count):
                here[operand] += index * step[1 + operand]
            if level == 0:
                columns = min(table[4], table[3] - index * table[4])
            elif level == 1:
                rows = min(table[6], table[5] - index * table[6])
        call(table[0], rows, columns, here, row_strides, row_strides + count)


def walker() -> Callable[..., None]:
    """`walker()(blocks, cycles, table, operands)` runs a plan."""
    return _walk["int64"]
