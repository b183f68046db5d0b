"""The transforms of Winograd's minimal filtering, between a tile of an image and its *points*.

Along an axis, `outputs` results of a filter of `taps` come from `outputs + taps - 1` products rather than from
`outputs * taps`:  y = A' ((G filter) * (B' x)).  Transposed, the same matrices give the filter's gradient.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from distnn_kernels.cpu.jit import LANES, Longs, Pointer, Value, emitted
from distnn_kernels.cpu.jit.compiler import address
from distnn_kernels.cpu.jit.simd import scratch
from distnn_kernels.cpu.jit.values import FLOAT32, Variable, either, loop, when

# By the number of points, of which one more lies at infinity. These round several times less than 0, ±1, ±2.
_NODES = {1: (), 4: (0, 1, -1), 6: (0, 0.625, -0.625, 1.5, -1.5)}


class Matrices(NamedTuple):
    """Each has a row for each point."""

    source: np.ndarray
    weight: np.ndarray
    target: np.ndarray


@functools.cache
def matrices(outputs: int, taps: int) -> Matrices:
    """The Toom-Cook construction: evaluate two polynomials at the nodes, and interpolate their product."""
    points = outputs + taps - 1
    nodes = np.array(_NODES[points], float)
    source, scales = np.zeros((points, points)), np.ones((points, 1))
    source[-1] = np.atleast_1d(np.poly(nodes))[::-1]
    for index, node in enumerate(nodes):
        others = np.delete(nodes, index)
        source[index, :-1], scales[index] = np.poly(others)[::-1], np.prod(node - others)
    weight, target = (np.vstack([np.vander(nodes, n, increasing=True), np.eye(n)[-1]]) for n in (taps, outputs))
    return Matrices(source, weight / scales, target)


def _product(matrix: np.ndarray, vectors: Sequence[Value]) -> list[Value]:
    """The rows of opposite nodes differ only in the sign of their odd terms, and share the two partial sums."""

    def dot(row: np.ndarray, places: Sequence[int]) -> Value:
        first, *rest = sorted((place for place in places if row[place]), key=lambda place: row[place] != 1)
        total = vectors[first] * float(row[first])
        for place in rest:
            total = vectors[place] * float(row[place]) + total
        return total

    results: list[Value] = []
    places, signs = range(len(vectors)), (-1) ** np.arange(len(vectors))
    while len(results) < len(matrix):
        row, *following = matrix[len(results) :]
        if following and np.array_equal(row * signs, following[0]):
            even, odd = dot(row, places[::2]), dot(row, places[1::2])
            results += [even + odd, even - odd]
        else:
            results.append(dot(row, places))
    return results


class _Tile(NamedTuple):
    """One vector of channels of a tile, while code is being generated."""

    image: Pointer
    row_step: Value
    column_step: Value
    points: Pointer
    point_step: Value
    bounds: list[Value]  # the first row and the last + 1 that lie in the image, then the same for columns
    halfway: Pointer  # room for the tile transformed along one axis
    ahead: Value  # how far on in the image the tile lies that is fetched into the cache meanwhile
    bias: Value
    adds: Value  # to what the image holds
    lanes: Value | None  # of the image's lanes, unless all; points always have whole vectors

    def pixel(self, row: Value, column: int) -> Pointer:
        place = self.image + row * self.row_step + self.column_step * column
        (place + self.ahead).prefetch()
        return place

    def has(self, axis: int, place: Value | int) -> Value:
        return (self.bounds[2 * axis] <= place) & (self.bounds[2 * axis + 1] > place)


def _enter(tile: _Tile, down: np.ndarray, across: np.ndarray) -> None:
    zero, width = tile.row_step.constant(0, FLOAT32, LANES), len(across)
    with loop(tile.row_step.constant(down.shape[1])) as row:
        pixels = [Variable(zero) for _ in across.T]
        with when(tile.has(0, row)):
            for column, pixel in enumerate(pixels):
                with when(tile.has(1, column)):
                    pixel.set(tile.pixel(row, column).load(LANES, tile.lanes))
        for column, vector in enumerate(_product(across, [pixel.get() for pixel in pixels])):
            (tile.halfway + (row * width + column) * LANES).store(vector)
    with loop(tile.row_step.constant(width)) as line:
        vectors = [(tile.halfway + (line + index * width) * LANES).load(LANES) for index in range(down.shape[1])]
        for index, vector in enumerate(_product(down, vectors)):
            (tile.points + (line + index * width) * tile.point_step).store(vector)


def _leave(tile: _Tile, down: np.ndarray, across: np.ndarray) -> None:
    width = len(across)
    with loop(tile.row_step.constant(width)) as line:
        vectors = [(tile.points + (line + index * width) * tile.point_step).load(LANES) for index in range(len(down))]
        for index, vector in enumerate(_product(down.T, vectors)):
            (tile.halfway + (line + index * width) * LANES).store(vector)
    with loop(tile.bounds[1], tile.bounds[0]) as row:
        vectors = [(tile.halfway + (row * width + column) * LANES).load(LANES) for column in range(width)]
        for column, vector in enumerate(_product(across.T, vectors)):
            with when(tile.has(1, column)):
                place, total = (
                    tile.pixel(row, column),
                    Variable(vector + tile.bias),
                )
                with when(tile.adds != 0):
                    total.set(total.get() + place.load(LANES, tile.lanes))
                place.store(total.get(), tile.lanes)


@functools.cache
def transform_address(role: str, shapes: tuple[tuple[int, int], ...], leaves: bool) -> int:
    """Compiled code that takes a float32 tile to its points or, if it `leaves`, back with the transposed matrices.

    `role` names one of `Matrices`, and `shapes` holds (outputs, taps) down and across.
    """
    down, across = (getattr(matrices(*shape), role) for shape in shapes)
    move = _leave if leaves else _enter

    @emitted
    def emit(
        image: Pointer, row_step: Value, column_step: Value, points: Pointer, point_step: Value, bounds: Pointer,
        channels: Value, bias: Pointer, adds: Value, ahead: Value,
    ) -> None:  # fmt: skip
        limits, halfway = [bounds[index] for index in range(4)], scratch(image, max(_NODES) ** 2 * LANES * 4)
        with loop(channels, 0, LANES) as channel:
            left, offset = channels - channel, Variable(channels.constant(0, FLOAT32, LANES))
            with when(bias.address() != 0):
                offset.set((bias + channel).load(LANES, left))
            tile = _Tile(
                image + channel, row_step, column_step, points + channel, point_step, limits, halfway, ahead,
                offset.get(), adds, left,
            )  # fmt: skip
            with either(left >= LANES) as (whole, ragged):
                with whole:
                    move(tile._replace(lanes=None), down, across)
                with ragged:
                    move(tile, down, across)

    def transform(
        image: Pointer, row_step: int, column_step: int, points: Pointer, point_step: int, bounds: Longs,
        channels: int, bias: Pointer, adds: bool, ahead: int,
    ) -> None:  # fmt: skip
        emit(image, row_step, column_step, points, point_step, bounds, channels, bias, adds, ahead)

    return address(transform, FLOAT32, f"{role} {shapes} {leaves}")
