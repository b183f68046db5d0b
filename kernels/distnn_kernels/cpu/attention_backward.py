"""Attention's backward kernel, which recomputes the weights a block at a time; see `attention_tiles`."""

from distnn_kernels.cpu.attention_tiles import (
    COLUMN,
    DEPTH_TABLE_BYTES,
    DK,
    DQ,
    DV,
    GRAD,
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
from distnn_kernels.cpu.jit import LANES, Longs, Pointer, kernel, routine
from distnn_kernels.cpu.jit.simd import (
    as_longs,
    clear,
    item_size,
    load,
    scratch,
    splat,
    store,
)
from distnn_kernels.cpu.tile import PANEL_BYTES
from distnn_kernels.cpu.transpose import copy_block
from distnn_kernels.formula import where


@routine
def _clear_keys(plan: Longs, dk: Pointer, dv: Pointer, batch: int, head: int, first: int, last: int) -> None:
    for key in range(first, last):
        clear(row_at(dk, plan + DK, batch, head, key), plan[4])
        clear(row_at(dv, plan + DV, batch, head, key), plan[5])


@kernel
def attend_backward(
    start: int, stop: int, plan: Longs, q: Pointer, k: Pointer, v: Pointer, mask: Pointer, out: Pointer, grad: Pointer,
    dq: Pointer, dk: Pointer, dv: Pointer, dmask: Pointer, statistics: Pointer, scale: float, chance: float,
    boost: float, seed: int,
) -> None:  # fmt: skip
    """An item is one head of keys, with the heads of queries that use it. `dmask`, if given, is dense and zero."""
    heads, group, length, key_count, depth, value_depth = plan[0], plan[1], plan[2], plan[3], plan[4], plan[5]
    width = PANEL_BYTES // item_size(q)
    blocks, depth_row, value_row = (length + width - 1) // width, padded(depth), padded(value_depth)
    weights, slopes, centres = scratch(q, SCORE_BYTES), scratch(q, SCORE_BYTES), scratch(q, PANEL_BYTES)
    q_columns, grad_columns, dq_columns = scratch(q, PACK_BYTES), scratch(q, PACK_BYTES), scratch(q, PACK_BYTES)
    q_rows, grad_rows = scratch(q, PACK_BYTES), scratch(q, PACK_BYTES)
    key_rows, value_rows = as_longs(scratch(q, KEY_TABLE_BYTES)), as_longs(scratch(q, KEY_TABLE_BYTES))
    dk_rows, dv_rows = as_longs(scratch(q, KEY_TABLE_BYTES)), as_longs(scratch(q, KEY_TABLE_BYTES))
    key_columns = as_longs(scratch(q, DEPTH_TABLE_BYTES))
    fill_table(key_rows, min(KEYS, key_count), plan[K + ROW], width)
    fill_table(value_rows, min(KEYS, key_count), plan[V + ROW], width)
    fill_table(dk_rows, min(KEYS, key_count), width, plan[DK + ROW])
    fill_table(dv_rows, min(KEYS, key_count), width, plan[DV + ROW])
    fill_table(key_columns, depth, plan[K + COLUMN], width)

    written = 0  # the keys before this have gradients to add to
    for item in range(start * group * blocks, stop * group * blocks):
        matrix, top = item // blocks, item % blocks * width
        batch, head, queries = matrix // heads, matrix % heads, min(width, length - top)
        key_head = head // group
        if item % (group * blocks) == 0:
            written = 0
        masks = row_at(mask, plan + MASK, batch, head, top) if mask else mask
        source = row_at(q, plan + Q, batch, head, top)
        pack_block(q_rows, depth_row, source, plan[Q + ROW], plan[Q + COLUMN], queries, depth, scale)
        pack_block(q_columns, width, q_rows, 1, depth_row, depth, queries, 1.0)
        source = row_at(grad, plan + GRAD, batch, head, top)
        pack_block(grad_rows, value_row, source, plan[GRAD + ROW], plan[GRAD + COLUMN], queries, value_depth, 1.0)
        pack_block(grad_columns, width, grad_rows, 1, value_row, value_depth, queries, 1.0)
        # Softmax's gradient is centred on each query's result times that result's gradient.
        source = row_at(out, plan + OUT, batch, head, top)
        pack_block(dq_columns, width, source, 1, plan[OUT + ROW], value_depth, queries, 1.0)
        for column in range(0, queries, LANES):
            centre = splat(q, 0)
            for place in range(column, value_depth * width, width):
                centre += load(dq_columns + place) * load(grad_columns + place)
            store(centres + column, centre)

        first, end = 0, visible_keys(plan, masks, top, queries)
        if not end:
            clear(dq_columns, depth * width)
        while first < end:
            count, blind = next_keys(first, end, top, width, plan[6])
            keys, seeing, columns = row_at(k, plan + K, batch, key_head, first), queries - blind, padded(queries)
            score_block(
                weights + blind, plan, q_columns + blind, keys, key_rows,
                masks + (blind * plan[MASK + ROW] + first) if mask else mask, count, seeing, top + blind - first,
            )  # fmt: skip
            multiply_panels(
                slopes + blind, columns - blind, row_at(v, plan + V, batch, key_head, first), plan[V + COLUMN],
                grad_columns + blind, width, value_rows, count, value_depth, False,
            )  # fmt: skip
            for column in range(blind, queries, LANES):
                shift = load(statistics + (2 * item * width + column), queries - column)
                share = load(statistics + ((2 * item + 1) * width + column), queries - column)
                centre = load(centres + column)
                position = (matrix * length + top + column) * key_count + first
                for key in range(count):
                    place = key * width + column
                    weight, slope = exp_of_negative(load(weights + place) - shift) * share, load(slopes + place)
                    if chance:
                        kept = where(is_dropped(position + key, key_count, chance, seed), 0, splat(q, boost))
                        store(weights + place, weight * kept)
                        slope *= kept
                    else:
                        store(weights + place, weight)
                    store(slopes + place, weight * (slope - centre))
            adds = first < written
            if adds:
                _clear_keys(plan, dk, dv, batch, key_head, written, first + count)
            written = max(written, first + count)
            multiply_panels(
                row_at(dv, plan + DV, batch, key_head, first), value_depth, weights + blind, 1,
                grad_rows + blind * value_row, value_row, dv_rows, count, seeing, adds,
            )  # fmt: skip
            multiply_panels(
                row_at(dk, plan + DK, batch, key_head, first), depth, slopes + blind, 1,
                q_rows + blind * depth_row, depth_row, dk_rows, count, seeing, adds,
            )  # fmt: skip
            multiply_panels(
                dq_columns + blind, columns - blind, keys, plan[K + ROW], slopes + blind, width, key_columns, depth,
                count, first > 0,
            )  # fmt: skip
            if dmask:
                corner = dmask + ((matrix * length + top + blind) * key_count + first)
                copy_block(corner, key_count, slopes + blind, 1, width, seeing, count)
            first += count

        if (item + 1) % (group * blocks) == 0:
            _clear_keys(plan, dk, dv, batch, key_head, written, key_count)
        pack_block(q_rows, depth_row, dq_columns, 1, width, queries, depth, scale)
        copy_block(row_at(dq, plan + DQ, batch, head, top), plan[DQ + ROW], q_rows, depth_row, 1, queries, depth)
