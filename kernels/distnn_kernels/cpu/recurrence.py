"""The time loop of a recurrent layer, forward or backward, with its weights packed once.

Arrays have a row for each sequence at each step, step after step, and the longest sequence first within a step.
`carried` holds what each row receives from the step before it, then one more row for each sequence: what its last step
passes on. A step has two phases:

1. The gate pass, on `carried[row] @ inward`.
2. `carried[next row] += source[row] @ onward`.

Forward, `inward` is the recurrent matrix and `onward` the projection, if any. Backward they trade places.
"""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from distnn_kernels.cpu.jit import Longs, Pointer, Slots, inline, kernel, routine
from distnn_kernels.cpu.jit.compiler import call
from distnn_kernels.cpu.jit.simd import address_of, as_longs, clear, item_size, null, scratch
from distnn_kernels.cpu.jit.threads import get_num_threads
from distnn_kernels.cpu.memory import empty
from distnn_kernels.cpu.tile import PANEL_BYTES, multiply_cycles, multiply_panel, panel_width
from distnn_kernels.cpu.transpose import copy_block
from distnn_kernels.layout import ceil_div

_ALIGNMENT = 64
_MAX_DEPTH = 512
_BLOCK_ROWS = 48
_TABLE_BYTES = 16 * (_BLOCK_ROWS + 1)
_PRODUCT_BYTES = 4 * _BLOCK_ROWS * PANEL_BYTES  # for at most four gates
_GATE_CYCLES = 2  # of one gate of one unit
_LEAST_BAND = 4  # fewer sequences than this leave the register tile waiting for weights
_WIDE_BAND = 12  # this many keep it busy while the weights come from the shared cache
_OWN_CACHE_BYTES, _SHARED_CACHE_BYTES = 600 << 10, 4 << 20  # weights up to these sizes stay there from step to step
_MEETING_CYCLES = 30_000  # a cheaper step does not pay for the threads' meeting after it


class Schedule(NamedTuple):
    """The order of the steps, in one direction."""

    steps: np.ndarray  # (first row, number of sequences) for each step, then (0, 0)
    entries: Any  # indexes the row at which each sequence starts
    lengths: np.ndarray
    rows: int

    def next_rows(self) -> np.ndarray:
        """For each row, the row of `carried` that it writes."""
        order = np.argsort(self.steps[:-1, 0])
        (first, _), (next_first, next_size) = (
            np.repeat(table[order], self.steps[order, 1], axis=0).T for table in (self.steps, self.steps[1:])
        )
        sequence = np.arange(self.rows) - first
        return sequence + np.where(sequence < next_size, next_first, self.rows)


@functools.lru_cache(256)
def schedule(sizes: tuple[int, ...], reverse: bool) -> Schedule:
    """`sizes` are the numbers of sequences at each step: positive, and never rising."""
    counts, batch = np.array(sizes, np.int64), sizes[0]
    firsts, sequences = np.cumsum(counts) - counts, np.arange(batch)
    lengths = np.searchsorted(-counts, -sequences)
    steps = np.zeros((len(sizes) + 1, 2), np.int64)
    steps[:-1] = np.stack([firsts, counts], axis=1)[:: -1 if reverse else 1]
    first = int(steps[0, 0])
    entries = slice(first, first + batch) if steps[0, 1] == batch else firsts[lengths - 1] + sequences
    return Schedule(steps, entries, lengths, sum(sizes))


@inline
def _aligned(array: Pointer) -> Pointer:
    return array + (-address_of(array) % _ALIGNMENT) // item_size(array)


@kernel
def _pack(
    start: int, stop: int, packed: Pointer, source: Pointer, source_row: int, source_column: int, depth: int,
    blocks: int, columns: int, width: int,
) -> None:  # fmt: skip
    for item in range(start, stop):
        group, block = divmod(item, blocks)
        panel, count = _aligned(packed) + item * depth * width, min(width, columns - group * width)
        if count < width:
            clear(panel, depth * width)
        corner = source + (block * columns + group * width) * source_column
        copy_block(panel, width, corner, source_row, source_column, depth, count)


class Panels(NamedTuple):
    """A matrix (depth, blocks * columns), laid out as (group of `width` columns, block, depth, width)."""

    array: np.ndarray | None
    depth: int
    blocks: int
    columns: int
    width: int


def panels(matrix: np.ndarray | None, blocks: int, columns: int, dtype: np.dtype) -> Panels:
    """Without a matrix, the product is left out."""
    width = _panel_width(columns, dtype)
    if matrix is None:
        return Panels(None, 0, blocks, columns, width)
    depth, count = len(matrix), ceil_div(columns, width) * blocks
    packed = empty((count * depth * width + _ALIGNMENT,), dtype)
    row, column = (stride // dtype.itemsize for stride in matrix.strides)
    _pack[dtype](count, packed.size // 2, packed, matrix, row, column, depth, blocks, columns, width)
    return Panels(packed, depth, blocks, columns, width)


_panel_width = functools.lru_cache(256)(panel_width)


@routine
def _times_panel(
    c: Pointer, c_row: int, a: Pointer, depth: int, count: int, panel: Pointer, width: int, columns: int,
    accumulate: bool,
) -> None:  # fmt: skip
    """c[count, columns] = a[count, depth] @ panel, plus c if asked."""
    one_block = as_longs(scratch(c, _TABLE_BYTES))
    one_block[0] = one_block[1] = 0
    rows = one_block + 2
    for row in range(min(count, _BLOCK_ROWS)):
        rows[2 * row], rows[2 * row + 1] = row * depth, row * c_row
    for front in range(0, depth, _MAX_DEPTH):
        for top in range(0, count, _BLOCK_ROWS):
            multiply_panel(
                c + top * c_row, columns, a + (top * depth + front), 1, panel + front * width, width,
                rows, min(_BLOCK_ROWS, count - top), one_block, 1, min(_MAX_DEPTH, depth - front), null(c),
                accumulate or front > 0,
            )  # fmt: skip


@kernel
def _phases(
    start: int, stop: int, first_phase: int, last_phase: int, plan: Longs, steps: Longs, gate_pass: int,
    operands: Slots, carried: Pointer, inward: Pointer, products: Pointer, onward: Pointer, source: Pointer,
) -> None:  # fmt: skip
    """An item is one part of the columns for one band of the sequences. Without `inward`, `products` are ready."""
    rows, parts, shapes, band_starts = plan[0], plan[1], plan + 2, plan + 10
    room = scratch(carried, _PRODUCT_BYTES)
    for item in range(start, stop):
        band, part = divmod(item, parts)
        for phase in range(first_phase, last_phase):
            step, is_onward = phase >> 1, phase & 1
            if is_onward and not onward:
                continue
            first, next_first, next_size = steps[2 * step], steps[2 * step + 2], steps[2 * step + 3]
            low, high = band_starts[band], min(band_starts[band + 1], steps[2 * step + 1])
            shape = shapes + 4 * is_onward
            depth, blocks, columns, width = shape[0], shape[1], shape[2], shape[3]
            groups = (columns + width - 1) // width
            first_group, last_group = groups * part // parts, groups * (part + 1) // parts
            for turn in range(first_group, last_group):
                # Going back and forth starts each step on the weights that are still in the cache.
                group = first_group + last_group - 1 - turn if step & 1 else turn
                column, top = group * width, low
                count, offset = min(width, columns - column), group * blocks * depth * width
                while top < high:
                    goes_on = top < next_size
                    height = min(_BLOCK_ROWS, (min(high, next_size) if goes_on else high) - top)
                    row, next_row = first + top, top + (next_first if goes_on else rows)
                    ready, gate_step = products + (row * blocks * columns + column), columns
                    if is_onward:
                        target, panel = carried + (next_row * columns + column), _aligned(onward) + offset
                        _times_panel(target, columns, source + row * depth, depth, height, panel, width, count, True)
                    elif inward:
                        ready, gate_step, states = room, width, carried + row * depth
                        for block in range(blocks):
                            target, panel = room + block * width, _aligned(inward) + (offset + block * depth * width)
                            _times_panel(target, blocks * width, states, depth, height, panel, width, count, False)
                    if not is_onward:
                        call(
                            gate_pass, operands, ready, blocks * gate_step, gate_step, row, next_row, top, height,
                            column, count, columns,
                        )  # fmt: skip
                    top += height


@functools.lru_cache(256)
def _plan(
    sizes: tuple[int, ...], inward: tuple[int, ...], onward: tuple[int, ...], dtype: np.dtype, threads: int
) -> tuple[np.ndarray, int, int, bool]:
    """(table, items, cycles, whether the threads meet after each step).

    Threads that take a band of the sequences each never wait for one another, but each reads all the weights.
    Threads that take a part of the columns each keep their own weights in their own cache.
    """
    order, batch = schedule(sizes, False), sizes[0]
    weights = sum(depth * blocks * columns for depth, blocks, columns, _ in (inward, onward))
    mean_batch = order.rows // len(sizes)
    step_cycles = multiply_cycles(max(mean_batch, _LEAST_BAND) * weights, dtype) // 2
    step_cycles += mean_batch * inward[1] * inward[2] * _GATE_CYCLES
    bands = max(1, min(threads, batch // _LEAST_BAND))
    parts = min(threads, ceil_div(inward[2], inward[3]))
    near_bytes = _SHARED_CACHE_BYTES if mean_batch >= _WIDE_BAND * threads else _OWN_CACHE_BYTES
    if step_cycles < _MEETING_CYCLES or (bands == threads and weights * dtype.itemsize <= near_bytes):
        parts = 1
    bands = min(bands, ceil_div(threads, parts))
    # Bands have equal numbers of rows, which is not of sequences if those differ in length.
    ends = np.searchsorted(np.cumsum(order.lengths), np.arange(1, bands + 1) * order.rows // bands) + 1
    table = np.array([order.rows, parts, *inward, *onward, 0, *ends], np.int64)
    return table, bands * parts, step_cycles * (1 if parts > 1 else len(sizes)), parts > 1


def run_steps(
    sizes: tuple[int, ...],
    reverse: bool,
    gate_pass: int,
    operands: tuple[Any, ...],
    carried: np.ndarray,
    inward: Panels,
    products: np.ndarray | None,
    onward: Panels,
    source: np.ndarray,
    ends_early: bool = False,
) -> None:
    """`gate_pass` is the address of a function of `operands`; see `gate_passes`. `ends_early` skips the last phase."""
    table, items, cycles, meets = _plan(sizes, inward[1:], onward[1:], carried.dtype, get_num_threads())
    run, phases = _phases[carried.dtype], 2 * len(sizes) - ends_early
    steps = schedule(sizes, reverse).steps
    arguments = (table, steps, gate_pass, operands, carried, inward.array, products, onward.array, source)
    if not meets:
        run(items, cycles, 0, phases, *arguments)
        return
    # A product needs every column of the phase before it, so the threads meet ahead of each one.
    starts = range(0 if inward.depth else 1, phases, 1 if inward.depth and onward.depth else 2)
    cuts = sorted({0, *starts, phases})
    for first, last in itertools.pairwise(cuts):
        run(items, cycles, first, last, *arguments)
