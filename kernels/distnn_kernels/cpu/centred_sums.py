"""The sums that norms take, forward and backward.

A variance is first taken in one pass, as a mean square less a squared mean. Where the mean turns out to be so far from
zero that this cancels, a second pass measures from that mean.
"""

import math

from distnn_kernels.cpu.jit import LANES, Pointer, Value, emitted, inline
from distnn_kernels.cpu.jit.memory_access import first_lanes, register_dtype
from distnn_kernels.cpu.jit.simd import load, splat, sum_lanes
from distnn_kernels.cpu.jit.values import FLOAT64, Variable, either
from distnn_kernels.formula import where

STRETCH = 128 * LANES  # terms summed in their own precision before they join a float64 total
_MOST_CANCELLATION = 8.0


@emitted
def load_or(source: Pointer, count: Value, filler: Value) -> Value:
    """At most `count` elements, and the lanes of `filler` after them."""
    result = Variable(filler)
    with either(count >= LANES) as (whole, part):
        with whole:
            result.set(source.load(LANES))
        with part:
            result.set(where(first_lanes(count, LANES), source.load(LANES, count), filler))
    return result.get()


@emitted
def wide_pointer(table: Pointer, like: Pointer) -> Pointer:
    """`table` as an array of the dtype that arithmetic on `like` runs in."""
    return Pointer(table.builder, table.code, register_dtype(like.dtype))


@emitted
def narrowed(like: Pointer, x: Value) -> Value:
    """In the dtype that loading from `like` gives."""
    return x.to(register_dtype(like.dtype))


@emitted
def rounded(like: Pointer, number: Value) -> Value:
    """The nearest float64 that `narrowed` leaves exact."""
    return narrowed(like, number).to(FLOAT64)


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
def run_sums(
    x: Pointer, factors: Pointer, weights: Pointer, centre: float, size: int, runs: int, stride: int
) -> tuple[float, float]:
    """The sums of f and of f * (x - centre) over `runs` runs of `size` elements, `stride` apart.

    f is `factors`, times any `weights`, which are the same for each run. Without `factors`, f is x - centre.
    """
    total, product, centres = 0.0, 0.0, splat(x, centre)
    for first in range(0, size, STRETCH):
        sums = products = resting = splat(x, 0)
        for run in range(runs):
            for column in range(first, min(first + STRETCH, size), LANES):
                at, left = run * stride + column, size - column
                factor = deviation = load_or(x + at, left, centres) - centres
                if factors:
                    factor = load(factors + at, left)
                    if weights:
                        factor *= load(weights + column, left)
                sums += factor
                products, resting = resting + factor * deviation, products  # taking turns hides the latency
        total += sum_lanes(sums)
        product += sum_lanes(products + resting)
    return total, product
