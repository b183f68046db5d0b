"""Matrix products of any shape and strides, on the register tile."""

import functools
from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np

from distnn_kernels.cpu.jit import Longs, Pointer, inline, kernel, routine
from distnn_kernels.cpu.jit.host import VECTOR_BYTES
from distnn_kernels.cpu.jit.simd import as_longs, clear, item_size, null, scratch
from distnn_kernels.cpu.mapping import copy, copy_into, elementwise_into
from distnn_kernels.cpu.memory import empty
from distnn_kernels.cpu.precision import NATIVE_FLOATS, widened
from distnn_kernels.cpu.reduction import reduce
from distnn_kernels.cpu.thin_products import (
    A_ROW,
    A_STEP,
    B_COLUMN,
    B_STEP,
    BATCH_AXES,
    DOT_BAND,
    HEIGHT,
    MATRICES,
    WIDTH,
    M,
    N,
    dot_products,
    operands,
    tiny_products,
)
from distnn_kernels.cpu.tile import PANEL_BYTES, ROW_MULTIPLE, multiply_cycles, multiply_panel, panel_width, tile_lanes
from distnn_kernels.cpu.transpose import copy_block
from distnn_kernels.cpu.walk import merge_axes
from distnn_kernels.layout import ceil_div, dense_strides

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
_FEW_ROWS = 24  # so few rows of a do not repay packing b
_STREAMS = 16  # rows of a large operand that the prefetcher can follow at once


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
    streams_b = b_column == 1 and m <= _FEW_ROWS and n > 2 * width and k * n * size > _A_BLOCK_BYTES
    depth_step = _STREAMS if streams_b else _even_step(k, _MAX_DEPTH, 16)
    row_step = _even_step(m, min(_MAX_ROWS, _A_BLOCK_BYTES // (size * depth_step)) // _STRIP * _STRIP, _STRIP)
    packs_strips = a_step != 1 and a_step * depth_step * size > _SMALL_BYTES and m > 8
    reads_b_in_place = b_column == 1 and (
        streams_b or m <= _FEW_ROWS // 2 or b_step * min(k, depth_step) * size <= _SMALL_BYTES
    )

    for top in range(0, m, row_step):
        height = min(row_step, m - top)
        for front in range(0, max(k, 1), depth_step):
            depth = min(depth_step, k - front)
            left, left_step = a + (top * a_row + front * a_step), a_step
            if packs_strips:
                for near in range(0, depth, _STREAMS):
                    for row in range(0, height, _STRIP):
                        copy_block(
                            packed_a + (row * depth + near * _STRIP), _STRIP, left + (row * a_row + near * a_step),
                            a_step, a_row, min(_STREAMS, depth - near), min(_STRIP, height - row),
                        )  # fmt: skip
                left, left_step = packed_a, _STRIP
            for row in range(height):
                rows[2 * row] = row // _STRIP * _STRIP * depth + row % _STRIP if packs_strips else row * a_row
                rows[2 * row + 1] = (top + row) * c_row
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
    m, n, height, width = plan[M], plan[N], plan[HEIGHT], plan[WIDTH]
    bands, panels = (m + height - 1) // height, (n + width - 1) // width
    item = start
    while item < stop:
        band, panel = divmod(item, panels)
        matrix, band = divmod(band, bands)
        run = min(stop - item, panels - panel)
        top, column = band * height, panel * width
        left, right, depth = operands(plan, matrix, a, b)
        multiply(
            c + ((matrix * m + top) * n + column), n,
            left + top * plan[A_ROW], plan[A_ROW], plan[A_STEP],
            right + column * plan[B_COLUMN], plan[B_STEP], plan[B_COLUMN],
            min(height, m - top), min(run * width, n - column), depth,
            bias + column if bias and matrix < plan[MATRICES] else null(bias), False,
        )  # fmt: skip
        item += run


_Shape = tuple[int, ...]
_Rewrite = Callable[[np.ndarray, np.ndarray, np.ndarray, Any], None]

_TINY_PRODUCTS = 100  # multiplications, up to which setting up the tile costs more than scalar code
_WORTH_REWRITING = 1 << 14  # multiplications that repay another call from Python
_PART_DEPTH = 4096
_MOST_PARTS = 64


class _Plan(NamedTuple):
    """`run(items, cycles, table, result, a, b, bias)` fills a contiguous result of this shape."""

    run: Callable[..., None]
    shape: _Shape
    items: int = 0
    cycles: int = 0
    table: np.ndarray | None = None


def _product_plus(a: Any, b: Any, bias: Any) -> Any:
    return a * b + bias


def _as_outer_product(result: np.ndarray, a: np.ndarray, b: Any, bias: Any) -> None:
    elementwise_into(_product_plus, result.dtype, (a, b, 0.0 if bias is None else bias), (result,))


def _with_dense_rows(result: np.ndarray, a: np.ndarray, b: np.ndarray, bias: Any) -> None:
    matmul(copy(a), b, bias, result)


def _with_dense_columns(result: np.ndarray, a: np.ndarray, b: np.ndarray, bias: Any) -> None:
    matmul(a, copy(b.mT).mT, bias, result)


def _as_transpose(result: np.ndarray, a: np.ndarray, b: np.ndarray, bias: Any) -> None:
    _as_outer_product(result, matmul(b.mT, a.mT).mT, 1.0, bias)


def _suits_dot_products(m: int, n: int, k: int, lanes: int) -> bool:
    """Dot products need no packing and fill every lane, but each ends with a sum across its lanes."""
    return min(m, n) * lanes <= k and (n <= lanes // 2 or m <= 16)


def _rewrite(m: int, n: int, k: int, a_row: int, a_step: int, b_step: int, lanes: int) -> _Rewrite | None:
    """A way to turn a product into one that runs faster."""
    if k == 1 and min(m, n) == 1 and max(m, n) >= lanes:
        return _as_outer_product
    if n <= lanes // 2 and m >= 2 * lanes and a_row == 1 and a_step != 1:
        return _as_transpose
    if _suits_dot_products(m, n, k, lanes):
        if a_step == 1 and b_step != 1 and m >= 8 * n:
            return _with_dense_columns
        if b_step == 1 and a_step != 1 and n >= 8 * m:
            return _with_dense_rows
    return None


def _summing_parts(run: Callable[..., None], parts: int) -> Callable[..., None]:
    def run_in_parts(items: int, cycles: int, table: np.ndarray, result: np.ndarray, *inputs: Any) -> None:
        partial = empty((parts, *result.shape), result.dtype)
        run(items * parts, cycles, table, partial, *inputs)
        copy_into(result, reduce(partial, "sum", (0,))[0])

    return run_in_parts


@functools.lru_cache(4096)
def _plan(dtype: np.dtype, a_shape: _Shape, a_strides: _Shape, b_shape: _Shape, b_strides: _Shape) -> _Plan:
    (*batch, m, k), n = a_shape, b_shape[-1]
    if b_shape != (*batch, k, n):
        raise ValueError(f"cannot multiply arrays of shapes {a_shape} and {b_shape}")
    *a_batch, a_row, a_step = (stride // dtype.itemsize for stride in a_strides)
    *b_batch, b_step, b_column = (stride // dtype.itemsize for stride in b_strides)
    shape, matrices, lanes = (*batch, m, n), prod(batch), tile_lanes(dtype)
    if matrices * m * n * k >= _WORTH_REWRITING and (rewrite := _rewrite(m, n, k, a_row, a_step, b_step, lanes)):
        return _Plan(lambda items, cycles, table, *arrays: rewrite(*arrays), shape)

    height, width = m, panel_width(n, dtype)
    if a_step == b_step == 1 and m * n and _suits_dot_products(m, n, k, lanes):
        run, items = dot_products[dtype], matrices * ceil_div(max(m, n), DOT_BAND)
        cycles = matrices * (max(m, n) * (min(m, n) + 2) * (k + 4 * lanes) // (2 * lanes))
    elif matrices > 1 and m * n * k <= _TINY_PRODUCTS:
        run, items, cycles = tiny_products[dtype], matrices, matrices * m * n * (k + 4)
    else:
        panels = ceil_div(n, width)
        # Each band packs b anew, so cut the rows only as far as the cache or the threads need.
        wanted = _MIN_PARTS // max(1, panels * matrices * ceil_div(k, _PART_DEPTH))
        # A transposed a is packed anew by each thread that enters a band, so its bands are lower and shared less.
        bands = max(1, ceil_div(m, _MAX_ROWS // (2 if a_step == 1 else 4)), min(m // _STRIP, wanted))
        height = ceil_div(max(m, 1), bands * ROW_MULTIPLE) * ROW_MULTIPLE
        run, items = _matmul[dtype], matrices * ceil_div(m, height) * panels
        cycles = multiply_cycles(matrices * max(m, 8) * panels * width * (k + 4), dtype) // 3
    # With too few items for the threads, cut the depth: by the shapes alone, so that the sum's order is fixed.
    parts = min(ceil_div(k, _PART_DEPTH), _MOST_PARTS // items) if 0 < items < _MIN_PARTS and k else 1
    part = ceil_div(k, parts * 16) * 16
    # The kernels count matrices in the result's order, whatever the operands' is.
    axes = merge_axes(batch, [dense_strides(batch, range(len(batch)), 1), a_batch, b_batch])
    table = [m, n, k, part, matrices, a_row, a_step, b_step, b_column, height, width, 0]
    for size, strides in reversed(axes):
        if size > 1:
            table += [size, *strides[1:]]
            table[BATCH_AXES] += 1
    run = _summing_parts(run, ceil_div(k, part)) if parts > 1 else run
    return _Plan(run, shape, items, cycles, np.array(table, np.int64))


def matmul(a: np.ndarray, b: np.ndarray, bias: np.ndarray | None = None, out: np.ndarray | None = None) -> np.ndarray:
    """a[..., m, k] @ b[..., k, n] + bias[n], with equal batch shapes and dtypes. `bias` and `out` are contiguous."""
    dtype = a.dtype
    if dtype not in NATIVE_FLOATS:
        if out is None:
            return _other_matmul(a, b, bias)
        copy_into(out, _other_matmul(a, b, bias))
        return out
    run, shape, items, cycles, table = _plan(dtype, a.shape, a.strides, b.shape, b.strides)
    result = empty(shape, dtype) if out is None else out
    run(items, cycles, table, result, a, b, bias)
    return result


@widened
def _other_matmul(a: np.ndarray, b: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    if a.dtype in NATIVE_FLOATS:
        return matmul(a, b, bias)
    product = np.matmul(a, b, order="C")
    return product if bias is None else product + bias
