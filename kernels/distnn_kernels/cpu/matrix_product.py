"""Matrix products of any shape and strides, on the register tile."""

import functools
from math import prod

import numpy as np

from distnn_kernels.cpu.jit import Longs, Pointer, inline, kernel, routine
from distnn_kernels.cpu.jit.host import VECTOR_BYTES
from distnn_kernels.cpu.jit.simd import as_longs, clear, item_size, null, scratch
from distnn_kernels.cpu.memory import empty
from distnn_kernels.cpu.precision import NATIVE_FLOATS, widened
from distnn_kernels.cpu.tile import PANEL_BYTES, ROW_MULTIPLE, multiply_cycles, multiply_panel, panel_width
from distnn_kernels.cpu.transpose import copy_block
from distnn_kernels.layout import ceil_div

__all__ = ["matmul"]

# A block of a and a panel of b stay in the level-2 cache together.
_MAX_DEPTH = 512
_A_BLOCK_BYTES = 480 << 10
_B_PANEL_BYTES = _MAX_DEPTH * PANEL_BYTES
_MAX_ROWS = 960
_ROW_TABLE_BYTES = 16 * _MAX_ROWS
_STRIP = 2 * ROW_MULTIPLE  # a transposed block of a is packed in strips of this many rows
_SMALL_BYTES = 32 << 10  # an operand that spans no more than this gains nothing from packing
_MIN_PARTS = 8


@inline
def _even_step(total: int, most: int, multiple: int) -> int:
    """The step, a multiple of `multiple`, that covers `total` in equal parts of at most about `most`."""
    parts = max(1, (total + most - 1) // most)
    return max(1, (total + parts * multiple - 1) // (parts * multiple)) * multiple


@routine
def multiply(
    c: Pointer,
    c_row: int,
    a: Pointer,
    a_row: int,
    a_step: int,
    b: Pointer,
    b_step: int,
    b_column: int,
    m: int,
    n: int,
    k: int,
    bias: Pointer,
    accumulate: bool,
) -> None:
    """c[m, n] = a[m, k] @ b[k, n], plus `bias[n]` if given, plus c if asked. Serial; strides count elements."""
    size = item_size(c)
    lanes = VECTOR_BYTES // size
    panel, packed_a = scratch(c, _B_PANEL_BYTES), scratch(c, _A_BLOCK_BYTES)
    rows, one_block = as_longs(scratch(c, _ROW_TABLE_BYTES)), as_longs(scratch(c, 16))
    one_block[0] = one_block[1] = 0
    width = _even_step(n, PANEL_BYTES // size, lanes)
    depth_step = _even_step(k, _MAX_DEPTH, 16)
    row_step = _even_step(m, min(_MAX_ROWS, _A_BLOCK_BYTES // (size * depth_step)) // _STRIP * _STRIP, _STRIP)
    packs_a = a_step != 1 and a_step * depth_step * size > _SMALL_BYTES and m > 8
    reads_b_in_place = b_column == 1 and (m <= 12 or b_step * depth_step * size <= _SMALL_BYTES)

    for top in range(0, m, row_step):
        height = min(row_step, m - top)
        for front in range(0, max(k, 1), depth_step):
            depth = min(depth_step, k - front)
            left, left_step = a + (top * a_row + front * a_step), a_step
            for row in range(height):
                rows[2 * row] = row // _STRIP * _STRIP * depth + row % _STRIP if packs_a else row * a_row
                rows[2 * row + 1] = (top + row) * c_row
            if packs_a:
                for row in range(0, height, _STRIP):
                    strip = min(_STRIP, height - row)
                    copy_block(packed_a + row * depth, _STRIP, left + row * a_row, a_step, a_row, depth, strip)
                left, left_step = packed_a, _STRIP
            for column in range(0, n, width):
                columns = min(width, n - column)
                right, right_step = b + (front * b_step + column * b_column), b_step
                if columns % lanes or not reads_b_in_place:
                    right_step = (columns + lanes - 1) // lanes * lanes
                    if columns % lanes:
                        clear(panel, depth * right_step)  # leftover denormals would slow the spare lanes
                    copy_block(panel, right_step, right, b_step, b_column, depth, columns)
                    right = panel
                start = bias + column if bias and front == 0 else null(bias)
                multiply_panel(
                    c + column, columns, left, left_step, right, right_step,
                    rows, height, one_block, 1, depth, start, accumulate or front > 0,
                )  # fmt: skip


@kernel
def _matmul(start: int, stop: int, plan: Longs, c: Pointer, a: Pointer, b: Pointer, bias: Pointer) -> None:
    """An item is one panel of one band of rows of one matrix."""
    m, n, k, height, width, bands, panels = plan[0], plan[1], plan[2], plan[3], plan[4], plan[5], plan[6]
    a_row, a_step, b_step, b_column, batch_axes = plan[7], plan[8], plan[9], plan[10], plan[11]
    item = start
    while item < stop:
        band, panel = divmod(item, panels)
        matrix, band = divmod(band, bands)
        run = min(stop - item, panels - panel)
        top, column = band * height, panel * width
        target = c + ((matrix * m + top) * n + column)
        left, right = a + top * a_row, b + column * b_column
        for axis in range(batch_axes):
            matrix, index = divmod(matrix, plan[12 + 3 * axis])
            left, right = left + index * plan[13 + 3 * axis], right + index * plan[14 + 3 * axis]
        multiply(
            target, n, left, a_row, a_step, right, b_step, b_column,
            min(height, m - top), min(run * width, n - column), k, bias + column if bias else bias, False,
        )  # fmt: skip
        item += run


_Shape = tuple[int, ...]


@functools.lru_cache(4096)
def _plan(dtype: np.dtype, a_shape: _Shape, a_strides: _Shape, b_shape: _Shape, b_strides: _Shape) -> tuple:
    (*batch, m, k), n = a_shape, b_shape[-1]
    if b_shape != (*batch, k, n):
        raise ValueError(f"cannot multiply arrays of shapes {a_shape} and {b_shape}")
    *a_batch, a_row, a_step = (stride // dtype.itemsize for stride in a_strides)
    *b_batch, b_step, b_column = (stride // dtype.itemsize for stride in b_strides)
    width = panel_width(n, dtype)
    panels, matrices = ceil_div(n, width), prod(batch)
    # Each band packs b anew, so cut the rows only as far as the cache or the threads need.
    bands = max(1, ceil_div(m, _MAX_ROWS // 2), min(m // _STRIP, _MIN_PARTS // max(1, panels * matrices)))
    height = ceil_div(max(m, 1), bands * ROW_MULTIPLE) * ROW_MULTIPLE
    bands = ceil_div(m, height)
    table = [m, n, k, height, width, bands, panels, a_row, a_step, b_step, b_column, len(batch)]
    for axis in reversed(list(zip(batch, a_batch, b_batch))):
        table += axis
    cycles = multiply_cycles(matrices * max(m, 8) * panels * width * (k + 4), dtype) // 3
    return _matmul[dtype], (*batch, m, n), matrices * bands * panels, cycles, np.array(table, np.int64)


def matmul(a: np.ndarray, b: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
    """a[..., m, k] @ b[..., k, n] + bias[n], with equal batch shapes and dtypes, and a contiguous bias."""
    dtype = a.dtype
    if dtype not in NATIVE_FLOATS:
        return _other_matmul(a, b, bias)
    run, shape, items, cycles, table = _plan(dtype, a.shape, a.strides, b.shape, b.strides)
    result = empty(shape, dtype)
    run(items, cycles, table, result, a, b, bias)
    return result


@widened
def _other_matmul(a: np.ndarray, b: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    if a.dtype in NATIVE_FLOATS:
        return matmul(a, b, bias)
    return np.matmul(a, b) if bias is None else np.matmul(a, b) + bias
