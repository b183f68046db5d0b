"""Grid sampling on channels-last images: one pass forward, and one back for both gradients."""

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

_FEW_CHANNELS = 4  # go one at a time, since overlapping vector stores would stall


class _Tap(NamedTuple):
    offset: Value
    weight: Value
    slopes: list[Any]  # of the weight, for each coordinate


def _taps(sampling: Sampling, axes: int, coordinates: Pointer, sizes: Pointer, channels: Value) -> list[_Tap]:
    per_axis, step = [], channels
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
        offsets, weights, slopes = zip(*combination)
        slopes = [
            functools.reduce(operator.mul, weights[:axis] + weights[axis + 1 :], slopes[axis]) for axis in range(axes)
        ]
        taps.append(_Tap(functools.reduce(operator.add, offsets), functools.reduce(operator.mul, weights), slopes))
    return taps


@functools.cache
def _kernels(sampling: Sampling, axes: int, lanes: int) -> tuple[kernel, kernel]:
    """`lanes` is zero for scalars."""

    @contextlib.contextmanager
    def each_channel(channels: Value) -> Iterator[tuple[Value, Value | None]]:
        with loop(channels, 0, lanes or 1) as channel:
            yield channel, channels - channel if lanes else None

    @emitted
    def read(out: Pointer, image: Pointer, coordinates: Pointer, sizes: Pointer, channels: Value) -> None:
        taps = _taps(sampling, axes, coordinates, sizes, channels)
        with each_channel(channels) as (channel, count):
            terms = [(image + channel + tap.offset).load(lanes, count) * tap.weight for tap in taps]
            (out + channel).store(functools.reduce(operator.add, terms), count)

    @emitted
    def spread(
        image_gradient: Pointer, grid_gradient: Pointer, gradient: Pointer, image: Pointer, coordinates: Pointer,
        sizes: Pointer, channels: Value,
    ) -> None:  # fmt: skip
        taps = _taps(sampling, axes, coordinates, sizes, channels)
        with when(image_gradient.address() != 0), each_channel(channels) as (channel, count):
            arriving = (gradient + channel).load(lanes, count)
            for tap in taps:
                place = image_gradient + channel + tap.offset
                place.store(arriving * tap.weight + place.load(lanes, count), count)
        with when(grid_gradient.address() != 0):
            totals = [Variable(channels.constant(0, image.dtype, lanes)) for _ in range(axes)]
            with each_channel(channels) as (channel, count):
                arriving = (gradient + channel).load(lanes, count)
                pixels = [(image + channel + tap.offset).load(lanes, count) for tap in taps]
                for axis, total in enumerate(totals):
                    slope = functools.reduce(operator.add, [x * tap.slopes[axis] for x, tap in zip(pixels, taps)])
                    total.set(arriving * slope + total.get())
            for axis, total in enumerate(totals):
                grid_gradient[axis] = sum_lanes(total.get()) if lanes else total.get()

    def forward(
        start: int, stop: int, target: Pointer, x: Pointer, grid: Pointer, sizes: Longs, channels: int,
        image_size: int, places: int,
    ) -> None:  # fmt: skip
        """An item is one place of the grid."""
        for index in range(start // places, (stop + places - 1) // places):
            for item in range(max(start, index * places), min(stop, (index + 1) * places)):
                read(target + item * channels, x + index * image_size, grid + item * axes, sizes, channels)

    def backward(
        start: int, stop: int, x_gradient: Pointer, grid_gradient: Pointer, gradient: Pointer, x: Pointer,
        grid: Pointer, sizes: Longs, channels: int, image_size: int, places: int,
    ) -> None:  # fmt: skip
        """An item is one image, since places may share pixels."""
        for index in range(start, stop):
            image, own = x + index * image_size, x_gradient
            if own:
                own += index * image_size
                clear(own, image_size)
            for item in range(index * places, (index + 1) * places):
                slopes = grid_gradient + item * axes if grid_gradient else grid_gradient
                spread(own, slopes, gradient + item * channels, image, grid + item * axes, sizes, channels)

    detail = f"{sampling} {axes} {lanes}"
    return kernel(forward, detail), kernel(backward, detail)


class GridSample:
    reads: tuple[int | str, ...] = (0, 1)

    def forward(self, needs: Sequence[Any], /, *arguments: Any) -> tuple[Any, Any] | None:
        x, grid, sampling = arguments
        if not (x.size and grid.size):
            return None
        (batch, channels, *space), places = x.shape, prod(grid.shape[1:-1])
        forward, backward = _kernels(sampling, len(space), LANES if channels > _FEW_CHANNELS else 0)
        target = empty_channels_last((batch, channels, *grid.shape[1:-1]), x.dtype)
        operands = channels_last(x), contiguous(grid), np.array(space, np.int64), channels, x.size // batch, places
        cycles = 20 * grid.size + target.size
        forward[x.dtype](batch * places, cycles, target, *operands)
        return target, (backward, cycles, operands)

    def backward(self, gradient: Any, needs: Sequence[Any], kept: Any, /) -> Sequence[Any]:
        backward, cycles, operands = kept
        x, grid = operands[:2]
        x_gradient = empty_channels_last(x.shape, x.dtype) if needs[0] else None
        grid_gradient = empty(grid.shape, x.dtype) if needs[1] else None
        backward[x.dtype](len(x), 2 * cycles, x_gradient, grid_gradient, channels_last(gradient), *operands)
        return x_gradient, grid_gradient


KERNELS: dict[str, Fused] = {"grid_sample": GridSample()}
