"""Attention, a block of queries against a block of keys at a time, so that memory is linear in length.

Scores are kept transposed: a row for each key, and a vector lane for each query. Softmax then needs no sums across
lanes, the tile is at its widest whatever the size of a head, and keys and values are read where they lie.

A plan holds (heads, query heads a key head, queries, keys, depth, value depth, causal), and then the strides
(batch, head, row, column) of each array in the order of the kernel's parameters. Results and masks have dense rows.
"""

import math

from distnn_kernels.cpu.jit import LANES, Longs, Pointer, Value, emitted, inline, routine
from distnn_kernels.cpu.jit.simd import (
    as_longs,
    item_size,
    lane_numbers,
    lanes_below,
    load,
    null,
    scratch,
    splat,
    store,
    sum_lanes,
)
from distnn_kernels.cpu.jit.values import FLOAT32, INT32, INT64
from distnn_kernels.cpu.jit.vector_math import polynomial
from distnn_kernels.cpu.tile import PANEL_BYTES, multiply_panel
from distnn_kernels.cpu.transpose import copy_block
from distnn_kernels.formula import where

MAX_DEPTH = 512
KEYS = 96  # in a block; its scores stay in the level-1 cache
SCORE_BYTES, PACK_BYTES = KEYS * PANEL_BYTES, MAX_DEPTH * PANEL_BYTES
KEY_TABLE_BYTES, DEPTH_TABLE_BYTES = 16 * KEYS, 16 * MAX_DEPTH
Q, K, V, MASK, OUT, GRAD, DQ, DK, DV = range(7, 43, 4)
ROW, COLUMN = 2, 3
_EXP_SERIES = (
    1,
    0.999999707,
    0.499991495,
    0.166676362,
    0.0418979294,
    0.00829031453,
)  # of exp, to 1e-7 within ln(2) / 2 of zero


@emitted
def exp_of_negative(x: Value) -> Value:
    """exp(x) for x <= 0. It need not overflow nor reach denormals, which halves the work."""
    if x.dtype != FLOAT32:
        return x.exp()
    rounder = 1.5 * 2**23 + 127  # leaves a biased exponent in the low bits
    shifted = x.multiply_add(math.log2(math.e), rounder)
    rest = (shifted - rounder).multiply_add(-math.log(2), x)
    return where(x < -80, 0, polynomial(rest, _EXP_SERIES) * (shifted.view(INT32) << 23).view(FLOAT32))


@emitted
def is_dropped(first: Value, step: Value, chance: Value, seed: Value) -> Value:
    """Dropout's choice for the weights at positions first, first + step, ..."""
    return (first.constant(range(LANES), INT64, LANES) * step + first).uniform(seed.splat(LANES)) < chance


@inline
def row_at(array: Pointer, strides: Longs, batch: int, head: int, row: int) -> Pointer:
    return array + (batch * strides[0] + head * strides[1] + row * strides[2])


@inline
def padded(count: int) -> int:
    return (count + LANES - 1) // LANES * LANES


@inline
def next_keys(first: int, end: int, top: int, width: int, causal: int) -> tuple[int, int]:
    """(how many keys to take from `first`, how many of the block's queries see none of them)"""
    half = width // 2 // LANES * LANES
    if causal and first >= top + half:
        return min(KEYS, end - first), half
    return min(KEYS, (min(end, top + half) if causal else end) - first), 0


@routine
def fill_table(table: Longs, count: int, source_step: int, target_step: int) -> None:
    for row in range(count):
        table[2 * row], table[2 * row + 1] = row * source_step, row * target_step


@routine
def multiply_panels(
    c: Pointer, columns: int, a: Pointer, a_step: int, b: Pointer, b_step: int, rows: Longs, count: int, depth: int,
    accumulate: bool,
) -> None:  # fmt: skip
    width, one_block = PANEL_BYTES // item_size(c), as_longs(scratch(c, 16))
    one_block[0] = one_block[1] = 0
    for column in range(0, columns, width):
        multiply_panel(
            c + column, min(width, columns - column), a, a_step, b + column, b_step,
            rows, count, one_block, 1, depth, null(c), accumulate,
        )  # fmt: skip


@routine
def pack_block(
    target: Pointer, target_row: int, source: Pointer, source_row: int, source_column: int, rows: int, columns: int,
    factor: float,
) -> None:  # fmt: skip
    """`copy_block` times `factor`, with zeros up to whole vectors."""
    if columns % LANES:
        for row in range(rows):
            store(target + (row * target_row + columns // LANES * LANES), splat(target, 0))
    copy_block(target, target_row, source, source_row, source_column, rows, columns)
    if factor != 1:
        factors = splat(target, factor)
        for row in range(rows):
            for place in range(row * target_row, row * target_row + columns, LANES):
                store(target + place, load(target + place) * factors)


@inline
def visible_keys(plan: Longs, mask: Pointer, top: int, queries: int) -> int:
    """No query of the block sees a key past this many."""
    end = min(plan[3], top + queries) if plan[6] else plan[3]
    while mask and end:
        count, seen = (end - 1) % LANES + 1, splat(mask, 0)
        for query in range(queries if plan[MASK + ROW] else 1):
            seen = where(load(mask + (query * plan[MASK + ROW] + end - count), count) != -math.inf, 1, seen)
        if sum_lanes(where(lanes_below(count), seen, 0)):
            break
        end -= count
    return end


@routine
def score_block(
    scores: Pointer, plan: Longs, packed: Pointer, keys: Pointer, key_rows: Longs, mask: Pointer, count: int,
    queries: int, diagonal: int,
) -> None:  # fmt: skip
    """Masked scores of `count` keys. Under a causal mask, the first query sees keys up to `diagonal`."""
    width, columns = PANEL_BYTES // item_size(scores), padded(queries)
    if mask and plan[MASK + ROW]:
        pack_block(scores, width, mask, 1, plan[MASK + ROW], count, queries, 1.0)
    elif mask:
        for key in range(count):
            for column in range(0, columns, LANES):
                store(scores + (key * width + column), splat(scores, mask[key]))
    multiply_panels(scores, columns, keys, plan[K + COLUMN], packed, width, key_rows, count, plan[4], bool(mask))
    if plan[6]:
        for key in range(max(0, diagonal + 1), count):
            for column in range(0, min(columns, key - diagonal), LANES):
                place = scores + (key * width + column)
                store(place, where(lane_numbers(column) < key - diagonal, -math.inf, load(place)))
