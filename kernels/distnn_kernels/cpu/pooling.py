"""Max pooling over up to three axes, a vector of channels at a time."""

import functools
from math import prod

import numpy as np

from distnn_kernels.cpu.channels import channels_last, empty_channels_last
from distnn_kernels.cpu.jit import LANES, Ints, Longs, Pointer, kernel
from distnn_kernels.cpu.jit.simd import clear, load, lowest, splat, store
from distnn_kernels.cpu.jit.values import FLOAT32, INT32
from distnn_kernels.cpu.mapping import copy
from distnn_kernels.cpu.precision import HALVES, widened
from distnn_kernels.formula import where
from distnn_kernels.windows import Spans

__all__ = ["max_pool", "max_pool_gradient"]


@kernel
def _max_pool(
    start: int, stop: int, target: Pointer, winners: Ints, x: Pointer, channels: int, pixels: int,
    planes: Longs, plane_count: int, lines: Longs, line_count: int, columns: Longs, column_count: int,
) -> None:  # fmt: skip
    """An item is one line of output."""
    for item in range(start, stop):
        rest, index = divmod(item, line_count)
        image, plane, line = (
            x + rest // plane_count * pixels * channels,
            planes + 3 * (rest % plane_count),
            lines + 3 * index,
        )
        for index in range(column_count):
            column, out = columns + 3 * index, (item * column_count + index) * channels
            for channel in range(0, channels, LANES):
                best, winner = lowest(x), splat(winners, plane[0] + line[0] + column[0])
                front = plane[0]
                while front < plane[1]:
                    top = line[0]
                    while top < line[1]:
                        pixel, end = front + top + column[0], front + top + column[1]
                        while pixel < end:
                            vector = load(image + (pixel * channels + channel), channels - channel)
                            wins = (vector > best) | (vector != vector)
                            best, winner = where(wins, vector, best), where(wins, pixel, winner)
                            pixel += column[2]
                        top += line[2]
                    front += plane[2]
                store(target + (out + channel), best, channels - channel)
                store(winners + (out + channel), winner, channels - channel)


@kernel
def _route_to_winners(
    start: int, stop: int, target: Pointer, winners: Ints, gradient: Pointer, channels: int, pixels: int,
    planes: Longs, plane_count: int, lines: Longs, line_count: int, columns: Longs, column_count: int,
) -> None:  # fmt: skip
    """An item is one image, since windows may overlap."""
    for item in range(start, stop):
        image, out = target + item * pixels * channels, item * plane_count * line_count * column_count * channels
        clear(image, pixels * channels)
        for row in range(plane_count * line_count):
            plane, line = planes + 3 * (row // line_count), lines + 3 * (row % line_count)
            for index in range(column_count):
                column = columns + 3 * index
                for channel in range(0, channels, LANES):
                    count = channels - channel
                    share, winner = load(gradient + (out + channel), count), load(winners + (out + channel), count)
                    front = plane[0]
                    while front < plane[1]:
                        top = line[0]
                        while top < line[1]:
                            pixel, end = front + top + column[0], front + top + column[1]
                            while pixel < end:
                                place = image + (pixel * channels + channel)
                                store(place, load(place, count) + where(winner == pixel, share, 0), count)
                                pixel += column[2]
                            top += line[2]
                        front += plane[2]
                out += channels


@functools.lru_cache(256)
def _geometry(shape: tuple[int, ...], spans: Spans) -> list:
    return [shape[1], prod(shape[2:]), *[part for table in spans.tables for part in (table, len(table))]]


def max_pool(x: np.ndarray, spans: Spans) -> tuple[np.ndarray, np.ndarray]:
    """Each window's maximum, and as int32 the pixel of its image where that lies."""
    if x.dtype in HALVES:
        values, winners = max_pool(copy(x, FLOAT32), spans)
        return copy(values, x.dtype), winners
    shape = (*x.shape[:2], *spans.counts)
    values, winners = empty_channels_last(shape, x.dtype), empty_channels_last(shape, INT32)
    if values.size:
        lines = len(x) * prod(shape[2:-1])
        _max_pool[x.dtype](lines, x.size // 2, values, winners, channels_last(x), *_geometry(x.shape, spans))
    return values, winners


@widened
def max_pool_gradient(gradient: np.ndarray, winners: np.ndarray, shape: tuple[int, ...], spans: Spans) -> np.ndarray:
    target = empty_channels_last(shape, gradient.dtype)
    _route_to_winners[gradient.dtype](
        len(target), target.size // 2, target, channels_last(winners), channels_last(gradient), *_geometry(shape, spans)
    )
    return target
