"""The sums that norms take, forward and backward, and the linear map that follows them.

A variance is first taken in one pass, as a mean square less a squared mean. Where the mean turns out to be so far from
zero that this cancels, a second pass measures from that mean.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from distnn_kernels.cpu.jit import LANES, Pointer, Value, emitted, inline
from distnn_kernels.cpu.jit.simd import splat, sum_lanes
from distnn_kernels.cpu.jit.values import FLOAT64, Variable, loop
from distnn_kernels.cpu.reduction import reduce
from distnn_kernels.cpu.runs import optional, padded, rounded, stretches, vectors

_MOST_CANCELLATION = 8.0

Factor = Callable[[Value, Value, Value | None], Value]  # of the deviations, their offset, and their count


def _sums(x: Pointer, factor_at: Factor, centre: Value, size: Value, runs: Value, stride: Value) -> tuple[Value, Value]:
    """The float64 sums of f and of f * (x - centre) over `runs` runs of `size` elements, `stride` apart."""
    centres = splat(x, centre)
    total, product = (Variable(size.constant(0, FLOAT64)) for _ in range(2))
    for stop, start in stretches(size):
        sums, products, resting = (Variable(centres.constant(0)) for _ in range(3))
        with loop(runs) as run:
            for column, count in vectors(stop, start):
                at = run * stride + column
                deviation = padded((x + at).load(LANES, count) - centres, count, 0)
                factor, waiting = factor_at(deviation, at, count), products.get()
                sums.set(sums.get() + factor)
                products.set(factor.multiply_add(deviation, resting.get()))  # taking turns hides the latency
                resting.set(waiting)
        total.set(total.get() + sum_lanes(sums.get()).to(FLOAT64))
        product.set(product.get() + sum_lanes(products.get() + resting.get()).to(FLOAT64))
    return total.get(), product.get()


@emitted
def square_sums(x: Pointer, centre: Value, size: Value, runs: Value, stride: Value) -> tuple[Value, Value]:
    """The sums of x - centre and of its square."""
    return _sums(x, lambda deviation, at, count: deviation, centre, size, runs, stride)


@emitted
def product_sums(
    x: Pointer, upstream: Pointer, centre: Value, size: Value, runs: Value, stride: Value
) -> tuple[Value, Value]:
    """The sums of `upstream` and of its product with x - centre."""
    return _sums(x, lambda deviation, at, count: (upstream + at).load(LANES, count), centre, size, runs, stride)


@emitted
def weighted_sums(x: Pointer, upstream: Pointer, weights: Pointer, centre: Value, size: Value) -> tuple[Value, Value]:
    """`product_sums` of one run of `upstream * weights`."""

    def factor_at(deviation: Value, at: Value, count: Value | None) -> Value:
        return (upstream + at).load(LANES, count) * (weights + at).load(LANES, count)

    return _sums(x, factor_at, centre, size, size.constant(1), size)


@inline
def mean_and_variance(total: float, squares: float, share: float) -> tuple[float, float]:
    """`share` is one over the count."""
    mean = total * share
    variance = squares * share - mean * mean
    return mean, 0.0 if variance < 0 else variance


@inline
def has_cancelled(mean: float, variance: float) -> bool:
    return not mean * mean <= _MOST_CANCELLATION * variance < math.inf


@inline
def mean_and_scale(x: Pointer, size: int, eps: float) -> tuple[float, float]:
    """A run's mean, and one over its standard deviation."""
    total, squares = square_sums(x, 0.0, size, 1, 0)
    mean, variance = mean_and_variance(total, squares, 1 / size)
    if has_cancelled(mean, variance + eps):
        centre = rounded(x, mean)
        total, squares = square_sums(x, centre, size, 1, 0)
        mean, variance = mean_and_variance(total, squares, 1 / size)
        mean += centre
    return mean, 1 / math.sqrt(variance + eps)


def map_vector(
    target: Pointer, x: Pointer | None, upstream: Pointer | None, at: Value, count: Value | None, terms: list[Value]
) -> None:
    """(x - centre) * slope + offset + upstream * gain"""
    centre, slope, value, gain = terms
    if x is not None:
        value = ((x + at).load(LANES, count) - centre).multiply_add(slope, value)
    if upstream is not None:
        value = (upstream + at).load(LANES, count).multiply_add(gain, value)
    (target + at).store(value, count)


def map_operands(x: Pointer, upstream: Pointer) -> Iterator[tuple[Pointer | None, Pointer | None]]:
    """A map needs at least one of the two."""
    for gradient in optional(upstream):
        for source in (x,) if gradient is None else optional(x):
            yield source, gradient


@emitted
def map_run(target: Pointer, x: Pointer, upstream: Pointer, first: Value, size: Value, *numbers: Value) -> None:
    """`map_vector` over the run that starts at `first`, with a centre, a slope, an offset and a gain."""
    terms = [splat(target, number) for number in numbers]
    for source, gradient in map_operands(x, upstream):
        for at, count in vectors(first + size, first):
            map_vector(target, source, gradient, at, count, terms)


def parameter_gradients(partials: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From (parts, 2, size), those of the weight and of the bias."""
    sums = reduce(partials, "sum", (0,)) if len(partials) > 1 else partials
    return sums[0, 0], sums[0, 1]
