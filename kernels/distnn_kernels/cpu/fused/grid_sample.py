"""Grid sampling in one pass forward, and one back for both gradients."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from distnn_kernels.cpu.channels import channels_last, empty_channels_last
from distnn_kernels.cpu.jit import LANES, Longs, Pointer, Value, emitted, kernel
from distnn_kernels.cpu.jit.simd import clear, sum_lanes
from distnn_kernels.cpu.jit.values import INT64, Variable, loop, when
from distnn_kernels.cpu.mapping import contiguous
from distnn_kernels.cpu.memory import empty
from distnn_kernels.formula import minimum, where
from distnn_kernels.fusion import Fused
from distnn_kernels.interpolation import Sampling, tap_slopes, tap_weights

_FEW_CHANNELS = 4  # go one at a time through planar images; more go a vector at a time through channels-last ones


class _Tap(NamedTuple):
    offset: Value
    weight: Value
    slopes: list[Any]  # of the weight, for each coordinate


def _taps(sampling: Sampling, axes: int, coordinates: Pointer, sizes: Pointer, step: Value) -> list[_Tap]:
    per_axis = []
    for axis in range(axes):
        size = sizes[axes - 1 - axis]
        extent = size.to(coordinates.dtype)
        position, rate = sampling.position(coordinates[axis], extent)
        fraction, sources = sampling.sources(position, extent)
        factors = zip(tap_weights(fraction, sampling.taps), tap_slopes(fraction, sampling.taps))
        own = []
        for (place, counts), (weight, slope) in zip(sources, factors):
            share = 1.0 if counts is None else where(counts, 1.0, 0.0)
            own.append((minimum(place.to(INT64), size - 1) * step, weight * share, rate * slope * share))
        per_axis.append(own)
        step = step * size
    taps = []
    for combination in itertools.product(*per_axis):
        offsets, weights, rates = zip(*combination)
        slopes = [
            functools.reduce(operator.mul, weights[:axis] + weights[axis + 1 :], rates[axis]) for axis in range(axes)
        ]
        taps.append(_Tap(functools.reduce(operator.add, offsets), functools.reduce(operator.mul, weights), slopes))
    return taps


@functools.cache
def _kernels(sampling: Sampling, axes: int, lanes: int) -> tuple[kernel, kernel]:
    """`lanes` is zero for scalars."""

    def find_taps(coordinates: Pointer, sizes: Pointer) -> list[_Tap]:
        return _taps(sampling, axes, coordinates, sizes + 3, sizes[0] if lanes else sizes[0].constant(1))

    @contextlib.contextmanager
    def each_channel(sizes: Pointer) -> Iterator[tuple[Value, Value, Value | None]]:
        """(its offset in the image, its offset in the result, the lanes in use)"""
        channels, pixels, places = sizes[0], sizes[1], sizes[2]
        with loop(channels, 0, lanes or 1) as channel:
            yield (channel, channel, channels - channel) if lanes else (channel * pixels, channel * places, None)

    @emitted
    def read(out: Pointer, image: Pointer, coordinates: Pointer, sizes: Pointer) -> None:
        taps = find_taps(coordinates, sizes)
        with each_channel(sizes) as (source, target, count):
            terms = [(image + source + tap.offset).load(lanes, count) * tap.weight for tap in taps]
            (out + target).store(functools.reduce(operator.add, terms), count)

    @emitted
    def spread(
        image_gradient: Pointer, grid_gradient: Pointer, gradient: Pointer, image: Pointer, coordinates: Pointer,
        sizes: Pointer,
    ) -> None:  # fmt: skip
        taps = find_taps(coordinates, sizes)
        with when(image_gradient.address() != 0), each_channel(sizes) as (source, target, count):
            arriving = (gradient + target).load(lanes, count)
            for tap in taps:
                place = image_gradient + source + tap.offset
                place.store(arriving * tap.weight + place.load(lanes, count), count)
        with when(grid_gradient.address() != 0):
            totals = [Variable(sizes[0].constant(0, image.dtype, lanes)) for _ in range(axes)]
            with each_channel(sizes) as (source, target, count):
                arriving = (gradient + target).load(lanes, count)
                pixels = [(image + source + tap.offset).load(lanes, count) for tap in taps]
                for axis, total in enumerate(totals):
                    slope = functools.reduce(operator.add, [x * tap.slopes[axis] for x, tap in zip(pixels, taps)])
                    total.set(arriving * slope + total.get())
            for axis, total in enumerate(totals):
                grid_gradient[axis] = sum_lanes(total.get()) if lanes else total.get()

    def forward(start: int, stop: int, target: Pointer, x: Pointer, grid: Pointer, sizes: Longs) -> None:
        """An item is one place of the grid. `sizes` holds the channels, the pixels, the places and the space."""
        channels, pixels, places = sizes[0], sizes[1], sizes[2]
        for index in range(start // places, (stop + places - 1) // places):
            image, out, first = x + index * channels * pixels, target + index * channels * places, index * places
            for place in range(max(start - first, 0), min(stop - first, places)):
                read(out + place * (channels if lanes else 1), image, grid + (first + place) * axes, sizes)

    def backward(
        start: int, stop: int, x_gradient: Pointer, grid_gradient: Pointer, gradient: Pointer, x: Pointer,
        grid: Pointer, sizes: Longs,
    ) -> None:  # fmt: skip
        """An item is one image, since places may share pixels."""
        channels, pixels, places = sizes[0], sizes[1], sizes[2]
        for index in range(start, stop):
            image, own, arriving = x + index * channels * pixels, x_gradient, gradient + index * channels * places
            if own:
                own += index * channels * pixels
                clear(own, channels * pixels)
            for place in range(places):
                entry = (index * places + place) * axes
                slopes = grid_gradient + entry if grid_gradient else grid_gradient
                spread(own, slopes, arriving + place * (channels if lanes else 1), image, grid + entry, sizes)

    detail = f"{sampling} {axes} {lanes}"
    return kernel(forward, detail), kernel(backward, detail)


class GridSample:
    reads: tuple[int | str, ...] = (0, 1)

    def forward(self, needs: Sequence[Any], /, *arguments: Any) -> tuple[Any, Any] | None:
        x, grid, sampling = arguments
        if not (x.size and grid.size):
            return None
        (batch, channels, *space), places = x.shape, prod(grid.shape[1:-1])
        planar = channels <= _FEW_CHANNELS
        forward, backward = _kernels(sampling, len(space), 0 if planar else LANES)
        laid_out, new = (contiguous, empty) if planar else (channels_last, empty_channels_last)
        target = new((batch, channels, *grid.shape[1:-1]), x.dtype)
        operands = laid_out(x), contiguous(grid), np.array([channels, prod(space), places, *space], np.int64)
        cycles = 20 * grid.size + target.size
        forward[x.dtype](batch * places, cycles, target, *operands)
        return target, (backward, cycles, operands, laid_out, new)

    def backward(self, gradient: Any, needs: Sequence[Any], kept: Any, /) -> Sequence[Any]:
        backward, cycles, (x, grid, sizes), laid_out, new = kept
        x_gradient = new(x.shape, x.dtype) if needs[0] else None
        grid_gradient = empty(grid.shape, x.dtype) if needs[1] else None
        backward[x.dtype](len(x), 2 * cycles, x_gradient, grid_gradient, laid_out(gradient), x, grid, sizes)
        return x_gradient, grid_gradient


KERNELS: dict[str, Fused] = {"grid_sample": GridSample()}
