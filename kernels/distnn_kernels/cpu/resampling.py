"""Apply a sparse linear map along each spatial axis of (batch, channels, *space), in one pass.

For each line of output, the source lines are mixed into one, which stays in the cache, and then its columns are mixed.
"""

import functools
from math import prod
from typing import Any

import numpy as np

from distnn_kernels.axis_maps import AxisMap, AxisMaps
from distnn_kernels.cpu.channels import channels_last, empty_channels_last, is_planar
from distnn_kernels.cpu.jit import LANES, Ints, Longs, Pointer, Value, emitted, inline, kernel
from distnn_kernels.cpu.jit.simd import load, scratch, splat, store
from distnn_kernels.cpu.jit.values import I32, INT64
from distnn_kernels.cpu.mapping import contiguous, copy
from distnn_kernels.cpu.memory import empty, zeros
from distnn_kernels.cpu.precision import NATIVE_FLOATS, widened
from distnn_kernels.formula import where
from distnn_kernels.layout import ceil_div

__all__ = ["resample"]

_LINE_BYTES = 512 << 10


@emitted
def _pick(vector: Value, lanes: Value) -> Value:
    """Lane i gets `vector[lanes[i]]`. LLVM makes one permutation of this."""
    builder, result = vector.builder, vector.code
    for lane in range(vector.lanes):
        picked = builder.extract_element(vector.code, lanes.lane(lane).code)
        result = builder.insert_element(result, picked, I32(lane))
    return vector.like(result)


@inline
def _mix(target: Pointer, source: Pointer, count: int, offsets: Longs, weights: Pointer, first: int, last: int) -> None:
    """target[:count] = the sum over entries `first` to `last` of weight * source[offset:][:count]"""
    place = 0
    while place + 4 * LANES <= count:
        a = b = c = d = splat(target, 0)
        entry = first
        while entry < last:
            row, weight = source + (offsets[entry] + place), weights[entry]
            a, b = a + load(row) * weight, b + load(row + LANES) * weight
            c, d = c + load(row + 2 * LANES) * weight, d + load(row + 3 * LANES) * weight
            entry += 1
        store(target + place, a)
        store(target + (place + LANES), b)
        store(target + (place + 2 * LANES), c)
        store(target + (place + 3 * LANES), d)
        place += 4 * LANES
    while place < count:
        a, entry = splat(target, 0), first
        while entry < last:
            a += load(source + (offsets[entry] + place), count - place) * weights[entry]
            entry += 1
        store(target + place, a, count - place)
        place += LANES


@kernel
def _resample(
    start: int, stop: int, target: Pointer, x: Pointer, image_size: int, source_width: int, width: int, inner: int,
    line_count: int, line_starts: Longs, line_offsets: Longs, line_weights: Pointer,
    starts: Longs, offsets: Longs, weights: Pointer, picks: Ints,
) -> None:  # fmt: skip
    """An item is one line of output. Widths count elements; without `starts` the columns stay as they are."""
    mixed = scratch(x, _LINE_BYTES)
    image, line = divmod(start, line_count)
    for item in range(start, stop):
        source, out = x + image * image_size, target + item * width
        first, last = line_starts[line], line_starts[line + 1]
        if starts and last == first + 1 and line_weights[first] == 1:
            source += line_offsets[first]
        else:
            _mix(mixed if starts else out, source, source_width, line_offsets, line_weights, first, last)
            source = mixed
        if picks:
            for vector in range((width + LANES - 1) // LANES):
                total, piece = splat(x, 0), starts[vector]
                while piece < starts[vector + 1]:
                    window, weight = (
                        load(source + offsets[piece], source_width - offsets[piece]),
                        load(weights + piece * LANES),
                    )
                    total = where(weight != 0, total + _pick(window, load(picks + piece * LANES)) * weight, total)
                    piece += 1
                store(out + vector * LANES, total, width - vector * LANES)
        elif starts:
            for column in range(width // inner):
                _mix(out + column * inner, source, inner, offsets, weights, starts[column], starts[column + 1])
        line += 1
        if line == line_count:
            image, line = image + 1, 0


def _runs(axis: AxisMap, step: int, dtype: np.dtype) -> tuple[np.ndarray, ...]:
    return axis.starts(), axis.sources * step, axis.weights.astype(dtype)


def _pieces(columns: AxisMap, inner: int, dtype: np.dtype) -> tuple[np.ndarray, ...]:
    """For pixels too narrow to fill vectors: each vector of output as a sum of permuted windows of the line."""
    flat = columns.around(AxisMap.identity(inner))
    vectors, lanes = np.divmod(flat.targets, LANES)
    taps = np.arange(len(lanes)) - flat.starts()[flat.targets]
    tap_count, windows_a_line = taps.max(initial=0) + 1, ceil_div(flat.inputs, LANES)
    groups = vectors * tap_count + taps
    lowest = np.full(ceil_div(flat.outputs, LANES) * tap_count, flat.inputs)
    np.minimum.at(lowest, groups, flat.sources)
    windows, places = np.divmod(flat.sources - lowest[groups], LANES)
    keys, pieces = np.unique(groups * windows_a_line + windows, return_inverse=True)
    picks, weights = np.zeros((len(keys), LANES), np.int32), np.zeros((len(keys), LANES), dtype)
    picks[pieces, lanes], weights[pieces, lanes] = places, flat.weights
    groups, windows = np.divmod(keys, windows_a_line)
    starts = np.searchsorted(groups, np.arange(0, len(lowest) + 1, tap_count))
    return starts, lowest[groups] + windows * LANES, weights, picks


def _pass(lines: AxisMap, columns: AxisMap | int, inner: int, dtype: np.dtype) -> tuple[int, int, tuple[Any, ...]]:
    """(lines, cycles, the kernel's arguments) for one image. An integer counts columns that stay as they are."""
    tables: tuple[Any, ...]
    if isinstance(columns, int):
        source_width = width = columns * inner
        tables = (None,) * 4
    else:
        source_width, width = columns.inputs * inner, columns.outputs * inner
        tables = _pieces(columns, inner, dtype) if 2 * inner < LANES else (*_runs(columns, inner, dtype), None)
    cycles = (len(lines.sources) * source_width + lines.outputs * (2 * width + 100)) // 6
    sizes = lines.inputs * source_width, source_width, width, inner, lines.outputs
    return lines.outputs, cycles, (*sizes, *_runs(lines, source_width, dtype), *tables)


@functools.lru_cache(128)
def _plan(maps: AxisMaps, inner: int, dtype: np.dtype) -> list[tuple[int, int, tuple[Any, ...]]]:
    lines, columns = functools.reduce(AxisMap.around, maps[:-1], AxisMap.identity(1)), maps[-1]
    if len(maps) == 1 or columns.inputs * inner * dtype.itemsize <= _LINE_BYTES:
        return [_pass(lines, columns, inner, dtype)]
    return [_pass(lines, columns.inputs, inner, dtype), _pass(AxisMap.identity(lines.outputs), columns, inner, dtype)]


@widened
def resample(x: np.ndarray, maps: AxisMaps) -> np.ndarray:
    """The result is laid out like `x`. Integers need whole weights."""
    dtype, (batch, channels, *space) = x.dtype, x.shape
    if dtype not in NATIVE_FLOATS and dtype != INT64:
        return copy(resample(copy(x, INT64), maps), dtype)
    shape = (batch, channels, *[axis.outputs for axis in maps])
    if not (x.size and prod(shape)):
        return zeros(shape, dtype)
    if is_planar(x) and (channels < LANES or max(space[-1], shape[-1]) >= LANES):
        x, images, inner, result = contiguous(x), batch * channels, 1, empty(shape, dtype)
    else:
        x, images, inner, result = channels_last(x), batch, channels, empty_channels_last(shape, dtype)
    passes = _plan(maps, inner, dtype)
    for step in passes:
        lines, cycles, arguments = step
        target = result if step is passes[-1] else empty((images, lines, space[-1], inner), dtype)
        _resample[dtype](images * lines, images * cycles, target, x, *arguments)
        x = target
    return result


def resample_rows(target: np.ndarray, source: np.ndarray, columns: AxisMap) -> None:
    """Map each row of dense memory, whatever shapes the two arrays have."""
    [(_, cycles, arguments)], rows = _plan((columns,), 1, source.dtype), source.size // columns.inputs
    _resample[source.dtype](rows, rows * cycles, target, source, *arguments)
