"""Attention, a block of queries against a block of keys at a time, so that memory is linear in length.

Scores are kept transposed: a row for each key, and a vector lane for each query. Softmax then needs no sums across
lanes, the tile is at its widest whatever the size of a head, and keys and values are read where they lie.

A plan holds (heads, query heads a key head, queries, keys, depth, value depth, causal), and then the strides
(batch, head, row, column) of each array in the order of the kernel's parameters. Results and masks have dense rows.
"""

import math

from distnn_kernels.cpu.jit import LANES, Longs, Pointer, Value, emitted, inline, kernel, routine
from distnn_kernels.cpu.jit.simd import (
    as_longs,
    clear,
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
from distnn_kernels.cpu.jit.vector_math import fitted
from distnn_kernels.cpu.tile import PANEL_BYTES, multiply_panel
from distnn_kernels.cpu.transpose import copy_block
from distnn_kernels.formula import where

MAX_DEPTH = 512
_KEYS = 96  # in a block; its scores stay in the level-1 cache
_SCORE_BYTES, _PACK_BYTES = _KEYS * PANEL_BYTES, MAX_DEPTH * PANEL_BYTES
_KEY_TABLE_BYTES, _DEPTH_TABLE_BYTES = 16 * _KEYS, 16 * MAX_DEPTH
_Q, _K, _V, _MASK, _OUT, _GRAD, _DQ, _DK, _DV = range(7, 43, 4)
_ROW, _COLUMN = 2, 3


@emitted
def _power(x: Value) -> Value:
    """exp(x) for x <= 0. It need not overflow nor reach denormals, which halves the work."""
    if x.dtype != FLOAT32:
        return x.exp()
    rounder = 1.5 * 2**23 + 127  # leaves a biased exponent in the low bits
    shifted = x.multiply_add(math.log2(math.e), rounder)
    rest = (shifted - rounder).multiply_add(-math.log(2), x)
    growth = fitted(rest, lambda point: math.expm1(point) / point, -0.35, 0.35, 4).multiply_add(rest, 1)
    return where(x < -80, 0, growth * (shifted.view(INT32) << 23).view(FLOAT32))


@emitted
def _is_dropped(first: Value, step: Value, chance: Value, seed: Value) -> Value:
    """Dropout's choice for the weights at positions first, first + step, ..."""
    return (first.constant(range(LANES), INT64, LANES) * step + first).uniform(seed.splat(LANES)) < chance


@inline
def _row_at(array: Pointer, strides: Longs, batch: int, head: int, row: int) -> Pointer:
    return array + (batch * strides[0] + head * strides[1] + row * strides[2])


@inline
def _padded(count: int) -> int:
    return (count + LANES - 1) // LANES * LANES


@inline
def _next_keys(first: int, end: int, top: int, width: int, causal: int) -> tuple[int, int]:
    """(how many keys to take from `first`, how many of the block's queries see none of them)"""
    half = width // 2 // LANES * LANES
    if causal and first >= top + half:
        return min(_KEYS, end - first), half
    return min(_KEYS, (min(end, top + half) if causal else end) - first), 0


@routine
def _fill_table(table: Longs, count: int, source_step: int, target_step: int) -> None:
    for row in range(count):
        table[2 * row], table[2 * row + 1] = row * source_step, row * target_step


@routine
def _product(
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
def _pack(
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
def _visible_keys(plan: Longs, mask: Pointer, top: int, queries: int) -> int:
    """No query of the block sees a key past this many."""
    end = min(plan[3], top + queries) if plan[6] else plan[3]
    while mask and end:
        count, seen = (end - 1) % LANES + 1, splat(mask, 0)
        for query in range(queries if plan[_MASK + _ROW] else 1):
            seen = where(load(mask + (query * plan[_MASK + _ROW] + end - count), count) != -math.inf, 1, seen)
        if sum_lanes(where(lanes_below(count), seen, 0)):
            break
        end -= count
    return end


@routine
def _score(
    scores: Pointer, plan: Longs, packed: Pointer, keys: Pointer, key_rows: Longs, mask: Pointer, count: int,
    queries: int, diagonal: int,
) -> None:  # fmt: skip
    """Masked scores of `count` keys. Under a causal mask, the first query sees keys up to `diagonal`."""
    width, columns = PANEL_BYTES // item_size(scores), _padded(queries)
    if mask and plan[_MASK + _ROW]:
        _pack(scores, width, mask, 1, plan[_MASK + _ROW], count, queries, 1.0)
    elif mask:
        for key in range(count):
            for column in range(0, columns, LANES):
                store(scores + (key * width + column), splat(scores, mask[key]))
    _product(scores, columns, keys, plan[_K + _COLUMN], packed, width, key_rows, count, plan[4], bool(mask))
    if plan[6]:
        for key in range(max(0, diagonal + 1), count):
            for column in range(0, min(columns, key - diagonal), LANES):
                place = scores + (key * width + column)
                store(place, where(lane_numbers(column) < key - diagonal, -math.inf, load(place)))


@kernel
def attend(
    start: int, stop: int, plan: Longs, q: Pointer, k: Pointer, v: Pointer, mask: Pointer, out: Pointer,
    statistics: Pointer, scale: float, chance: float, boost: float, seed: int,
) -> None:  # fmt: skip
    """An item is a block of queries of one head. Its statistics are a row of maxima and a row of 1 / sum."""
    heads, group, length, key_count, depth, value_depth = plan[0], plan[1], plan[2], plan[3], plan[4], plan[5]
    width = PANEL_BYTES // item_size(q)
    blocks = (length + width - 1) // width
    scores, packed, mixed = scratch(q, _SCORE_BYTES), scratch(q, _PACK_BYTES), scratch(q, _PACK_BYTES)
    key_rows, value_columns = as_longs(scratch(q, _KEY_TABLE_BYTES)), as_longs(scratch(q, _DEPTH_TABLE_BYTES))
    _fill_table(key_rows, min(_KEYS, key_count), plan[_K + _ROW], width)
    _fill_table(value_columns, value_depth, plan[_V + _COLUMN], width)

    for item in range(start, stop):
        matrix, top = item // blocks, item % blocks * width
        batch, head, queries = matrix // heads, matrix % heads, min(width, length - top)
        maxima, sums = statistics + 2 * item * width, statistics + (2 * item + 1) * width
        masks = _row_at(mask, plan + _MASK, batch, head, top) if mask else mask
        source = _row_at(q, plan + _Q, batch, head, top)
        _pack(packed, width, source, plan[_Q + _COLUMN], plan[_Q + _ROW], depth, queries, scale)
        for column in range(0, width, LANES):
            store(maxima + column, splat(q, -math.inf))
            store(sums + column, splat(q, 0))

        first, end = 0, _visible_keys(plan, masks, top, queries)
        if not end:
            clear(mixed, value_depth * width)
        while first < end:
            count, blind = _next_keys(first, end, top, width, plan[6])
            _score(
                scores + blind, plan, packed + blind, _row_at(k, plan + _K, batch, head // group, first), key_rows,
                masks + (blind * plan[_MASK + _ROW] + first) if mask else mask, count, queries - blind,
                top + blind - first,
            )  # fmt: skip
            for column in range(blind, queries, LANES):
                old = peak = load(maxima + column)
                for key in range(count):
                    score = load(scores + (key * width + column))
                    peak = where(score > peak, score, peak)  # a NaN shows in the powers
                shift = where(peak == -math.inf, 0, peak)
                shrink = _power(old - shift)
                total = splat(q, 0)
                position = (matrix * length + top + column) * key_count + first
                for key in range(count):
                    power = _power(load(scores + (key * width + column)) - shift)
                    total += power
                    if chance:
                        power = where(_is_dropped(position + key, key_count, chance, seed), 0, power)
                    store(scores + (key * width + column), power)
                store(maxima + column, peak)
                store(sums + column, load(sums + column) * shrink + total)
                if first:
                    for row in range(value_depth):
                        store(mixed + (row * width + column), load(mixed + (row * width + column)) * shrink)
            _product(
                mixed + blind, _padded(queries) - blind, _row_at(v, plan + _V, batch, head // group, first),
                plan[_V + _ROW], scores + blind, width, value_columns, value_depth, count, first > 0,
            )  # fmt: skip
            first += count

        for column in range(0, queries, LANES):
            peak, total = load(maxima + column), load(sums + column)
            share = where(total == 0, 0, 1 / total)  # a query that sees no key gives zeros
            store(maxima + column, where(peak == -math.inf, 0, peak))
            store(sums + column, share)
            share *= boost
            for row in range(value_depth):
                store(mixed + (row * width + column), load(mixed + (row * width + column)) * share)
        copy_block(
            _row_at(out, plan + _OUT, batch, head, top), plan[_OUT + _ROW], mixed, 1, width, queries, value_depth
        )


@routine
def _clear_rows(target: Pointer, row_step: int, rows: int, columns: int) -> None:
    for row in range(rows):
        for column in range(0, columns, LANES):
            store(target + (row * row_step + column), splat(target, 0), columns - column)


@kernel
def attend_backward(
    start: int, stop: int, plan: Longs, q: Pointer, k: Pointer, v: Pointer, mask: Pointer, out: Pointer, grad: Pointer,
    dq: Pointer, dk: Pointer, dv: Pointer, dmask: Pointer, statistics: Pointer, scale: float, chance: float,
    boost: float, seed: int,
) -> None:  # fmt: skip
    """An item is one head of keys, with the heads of queries that use it. `dmask`, if given, is dense and zero."""
    heads, group, length, key_count, depth, value_depth = plan[0], plan[1], plan[2], plan[3], plan[4], plan[5]
    width = PANEL_BYTES // item_size(q)
    blocks, depth_row, value_row = (length + width - 1) // width, _padded(depth), _padded(value_depth)
    weights, slopes, centres = scratch(q, _SCORE_BYTES), scratch(q, _SCORE_BYTES), scratch(q, PANEL_BYTES)
    q_columns, grad_columns, dq_columns = scratch(q, _PACK_BYTES), scratch(q, _PACK_BYTES), scratch(q, _PACK_BYTES)
    q_rows, grad_rows = scratch(q, _PACK_BYTES), scratch(q, _PACK_BYTES)
    key_rows, value_rows = as_longs(scratch(q, _KEY_TABLE_BYTES)), as_longs(scratch(q, _KEY_TABLE_BYTES))
    dk_rows, dv_rows = as_longs(scratch(q, _KEY_TABLE_BYTES)), as_longs(scratch(q, _KEY_TABLE_BYTES))
    key_columns = as_longs(scratch(q, _DEPTH_TABLE_BYTES))
    _fill_table(key_rows, min(_KEYS, key_count), plan[_K + _ROW], width)
    _fill_table(value_rows, min(_KEYS, key_count), plan[_V + _ROW], width)
    _fill_table(dk_rows, min(_KEYS, key_count), width, plan[_DK + _ROW])
    _fill_table(dv_rows, min(_KEYS, key_count), width, plan[_DV + _ROW])
    _fill_table(key_columns, depth, plan[_K + _COLUMN], width)

    for item in range(start * group * blocks, stop * group * blocks):
        matrix, top = item // blocks, item % blocks * width
        batch, head, queries = matrix // heads, matrix % heads, min(width, length - top)
        key_head = head // group
        if item % (group * blocks) == 0:
            _clear_rows(_row_at(dk, plan + _DK, batch, key_head, 0), plan[_DK + _ROW], key_count, depth)
            _clear_rows(_row_at(dv, plan + _DV, batch, key_head, 0), plan[_DV + _ROW], key_count, value_depth)
        masks = _row_at(mask, plan + _MASK, batch, head, top) if mask else mask
        source = _row_at(q, plan + _Q, batch, head, top)
        _pack(q_rows, depth_row, source, plan[_Q + _ROW], plan[_Q + _COLUMN], queries, depth, scale)
        _pack(q_columns, width, q_rows, 1, depth_row, depth, queries, 1.0)
        source = _row_at(grad, plan + _GRAD, batch, head, top)
        _pack(grad_rows, value_row, source, plan[_GRAD + _ROW], plan[_GRAD + _COLUMN], queries, value_depth, 1.0)
        _pack(grad_columns, width, grad_rows, 1, value_row, value_depth, queries, 1.0)
        # Softmax's gradient is centred on each query's result times that result's gradient.
        source = _row_at(out, plan + _OUT, batch, head, top)
        _pack(dq_columns, width, source, 1, plan[_OUT + _ROW], value_depth, queries, 1.0)
        for column in range(0, queries, LANES):
            centre = splat(q, 0)
            for place in range(column, value_depth * width, width):
                centre += load(dq_columns + place) * load(grad_columns + place)
            store(centres + column, centre)

        first, end = 0, _visible_keys(plan, masks, top, queries)
        if not end:
            clear(dq_columns, depth * width)
        while first < end:
            count, blind = _next_keys(first, end, top, width, plan[6])
            keys, seeing, columns = _row_at(k, plan + _K, batch, key_head, first), queries - blind, _padded(queries)
            _score(
                weights + blind, plan, q_columns + blind, keys, key_rows,
                masks + (blind * plan[_MASK + _ROW] + first) if mask else mask, count, seeing, top + blind - first,
            )  # fmt: skip
            _product(
                slopes + blind, columns - blind, _row_at(v, plan + _V, batch, key_head, first), plan[_V + _COLUMN],
                grad_columns + blind, width, value_rows, count, value_depth, False,
            )  # fmt: skip
            for column in range(blind, queries, LANES):
                shift = load(statistics + (2 * item * width + column))
                share, centre = load(statistics + ((2 * item + 1) * width + column)), load(centres + column)
                position = (matrix * length + top + column) * key_count + first
                for key in range(count):
                    place = key * width + column
                    weight, slope = _power(load(weights + place) - shift) * share, load(slopes + place)
                    if chance:
                        kept = where(_is_dropped(position + key, key_count, chance, seed), 0, splat(q, boost))
                        store(weights + place, weight * kept)
                        slope *= kept
                    else:
                        store(weights + place, weight)
                    store(slopes + place, weight * (slope - centre))
            _product(
                _row_at(dv, plan + _DV, batch, key_head, first), value_depth, weights + blind, 1,
                grad_rows + blind * value_row, value_row, dv_rows, count, seeing, True,
            )  # fmt: skip
            _product(
                _row_at(dk, plan + _DK, batch, key_head, first), depth, slopes + blind, 1,
                q_rows + blind * depth_row, depth_row, dk_rows, count, seeing, True,
            )  # fmt: skip
            _product(
                dq_columns + blind, columns - blind, keys, plan[_K + _ROW], slopes + blind, width, key_columns, depth,
                count, first > 0,
            )  # fmt: skip
            if dmask:
                corner = dmask + ((matrix * length + top + blind) * key_count + first)
                copy_block(corner, key_count, slopes + blind, 1, width, seeing, count)
            first += count

        _pack(q_rows, depth_row, dq_columns, 1, width, queries, depth, scale)
        copy_block(_row_at(dq, plan + _DQ, batch, head, top), plan[_DQ + _ROW], q_rows, depth_row, 1, queries, depth)
