"""Attention's forward kernels; see `attention_tiles`."""

import math

from distnn_kernels.cpu.attention_tiles import (
    COLUMN,
    DEPTH_TABLE_BYTES,
    KEY_TABLE_BYTES,
    KEYS,
    MASK,
    OUT,
    PACK_BYTES,
    ROW,
    SCORE_BYTES,
    K,
    Q,
    V,
    exp_of_negative,
    fill_table,
    is_dropped,
    multiply_panels,
    next_keys,
    pack_block,
    padded,
    row_at,
    score_block,
    visible_keys,
)
from distnn_kernels.cpu.jit import LANES, Longs, Pointer, kernel
from distnn_kernels.cpu.jit.simd import (
    as_longs,
    clear,
    item_size,
    load,
    max_lanes,
    scratch,
    splat,
    store,
    sum_lanes,
)
from distnn_kernels.cpu.tile import PANEL_BYTES
from distnn_kernels.cpu.transpose import copy_block
from distnn_kernels.formula import maximum, where


@kernel
def attend(
    start: int, stop: int, plan: Longs, q: Pointer, k: Pointer, v: Pointer, mask: Pointer, out: Pointer,
    statistics: Pointer, scale: float, chance: float, boost: float, seed: int,
) -> None:  # fmt: skip
    """An item is a block of queries of one head. Its statistics are a row of maxima and a row of 1 / sum."""
    heads, group, length, key_count, depth, value_depth = plan[0], plan[1], plan[2], plan[3], plan[4], plan[5]
    width = PANEL_BYTES // item_size(q)
    blocks = (length + width - 1) // width
    scores, packed, mixed = scratch(q, SCORE_BYTES), scratch(q, PACK_BYTES), scratch(q, PACK_BYTES)
    key_rows, value_columns = as_longs(scratch(q, KEY_TABLE_BYTES)), as_longs(scratch(q, DEPTH_TABLE_BYTES))
    fill_table(key_rows, min(KEYS, key_count), plan[K + ROW], width)
    fill_table(value_columns, value_depth, plan[V + COLUMN], width)

    for item in range(start, stop):
        matrix, top = item // blocks, item % blocks * width
        batch, head, queries = matrix // heads, matrix % heads, min(width, length - top)
        maxima, sums = statistics + 2 * item * width, statistics + (2 * item + 1) * width
        masks = row_at(mask, plan + MASK, batch, head, top) if mask else mask
        source = row_at(q, plan + Q, batch, head, top)
        pack_block(packed, width, source, plan[Q + COLUMN], plan[Q + ROW], depth, queries, scale)
        for column in range(0, width, LANES):
            store(maxima + column, splat(q, -math.inf))
            store(sums + column, splat(q, 0))

        first, end = 0, visible_keys(plan, masks, top, queries)
        if not end:
            clear(mixed, value_depth * width)
        while first < end:
            count, blind = next_keys(first, end, top, width, plan[6])
            score_block(
                scores + blind, plan, packed + blind, row_at(k, plan + K, batch, head // group, first), key_rows,
                masks + (blind * plan[MASK + ROW] + first) if mask else mask, count, queries - blind,
                top + blind - first,
            )  # fmt: skip
            for column in range(blind, queries, LANES):
                old = peak = load(maxima + column)
                for key in range(count):
                    score = load(scores + (key * width + column))
                    peak = where(score > peak, score, peak)  # a NaN shows in the powers
                shift = where(peak == -math.inf, 0, peak)
                shrink = exp_of_negative(old - shift)
                total = splat(q, 0)
                position = (matrix * length + top + column) * key_count + first
                for key in range(count):
                    power = exp_of_negative(load(scores + (key * width + column)) - shift)
                    total += power
                    if chance:
                        power = where(is_dropped(position + key, key_count, chance, seed), 0, power)
                    store(scores + (key * width + column), power)
                store(maxima + column, peak)
                store(sums + column, load(sums + column) * shrink + total)
                if first:
                    for row in range(value_depth):
                        store(mixed + (row * width + column), load(mixed + (row * width + column)) * shrink)
            multiply_panels(
                mixed + blind, padded(queries) - blind, row_at(v, plan + V, batch, head // group, first),
                plan[V + ROW], scores + blind, width, value_columns, value_depth, count, first > 0,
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
        copy_block(row_at(out, plan + OUT, batch, head, top), plan[OUT + ROW], mixed, 1, width, queries, value_depth)


@kernel
def attend_singly(
    start: int, stop: int, plan: Longs, q: Pointer, k: Pointer, v: Pointer, mask: Pointer, out: Pointer,
    statistics: Pointer, scale: float,
) -> None:  # fmt: skip
    """`attend` for too few queries to fill a vector, as in decoding. An item is one query; all rows are dense."""
    heads, group, length, depth, value_depth = plan[0], plan[1], plan[2], plan[4], plan[5]
    width = PANEL_BYTES // item_size(q)
    scores, query, mixed = scratch(q, SCORE_BYTES), scratch(q, PACK_BYTES), scratch(q, PACK_BYTES)
    for item in range(start, stop):
        matrix, row = item // length, item % length
        batch, head = matrix // heads, matrix % heads
        masks = row_at(mask, plan + MASK, batch, head, row) if mask else mask
        pack_block(query, 0, row_at(q, plan + Q, batch, head, row), 0, 1, 1, depth, scale)
        clear(mixed, padded(value_depth))
        peak, shift, total = splat(q, -math.inf), splat(q, 0), splat(q, 0)
        end = visible_keys(plan, masks, row, 1)
        for first in range(0, end, KEYS):
            count, old = min(KEYS, end - first), peak
            store(scores + count // LANES * LANES, splat(q, -math.inf))
            for key in range(count):
                source, products = row_at(k, plan + K, batch, head // group, first + key), splat(q, 0)
                for column in range(0, depth, LANES):
                    products += load(query + column) * load(source + column, depth - column)
                scores[key] = sum_lanes(products) + masks[first + key] if mask else sum_lanes(products)
            for key in range(0, count, LANES):
                peak = maximum(peak, load(scores + key))
            peak = splat(q, max_lanes(peak))
            shift = where(peak == -math.inf, 0, peak)
            shrink = exp_of_negative(old - shift)
            total *= shrink
            for key in range(0, count, LANES):
                power = exp_of_negative(load(scores + key) - shift)
                total += power
                store(scores + key, power)
            for column in range(0, value_depth, LANES):
                store(mixed + column, load(mixed + column) * shrink)
            for key in range(count):
                source, weight = row_at(v, plan + V, batch, head // group, first + key), splat(q, scores[key])
                for column in range(0, value_depth, LANES):
                    store(mixed + column, load(mixed + column) + weight * load(source + column, value_depth - column))

        total = splat(q, sum_lanes(total))
        share, target = where(total == 0, 0, 1 / total), row_at(out, plan + OUT, batch, head, row)
        store(statistics + (2 * matrix * width + row), shift, 1)
        store(statistics + ((2 * matrix + 1) * width + row), share, 1)
        for column in range(0, value_depth, LANES):
            store(target + column, load(mixed + column) * share, value_depth - column)
