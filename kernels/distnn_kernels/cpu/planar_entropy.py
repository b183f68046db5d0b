"""Cross-entropy with a vector of samples at a time, for logits (outer, classes, inner) with few classes or many pixels.

The arguments mean what they do in `fused/cross_entropy.py`. An item is one stretch of one outer index's samples.
"""

import math

from distnn_kernels.cpu.jit import LANES, Doubles, Longs, Pointer, kernel
from distnn_kernels.cpu.jit.simd import exp, load, log, scratch, splat, store
from distnn_kernels.formula import where

STRETCH = 256
_ROOM_BYTES = 3 * STRETCH * 8


@kernel
def plane_losses(
    start: int, stop: int, inner: int, losses: Pointer, powers: Pointer, shares: Doubles, logits: Pointer,
    labels: Longs, weights: Pointer, classes: int, ignored: int, focus: float, spread: float, spread_weight: float,
) -> None:  # fmt: skip
    tops = scratch(logits, _ROOM_BYTES)
    totals, weighted = tops + STRETCH, tops + 2 * STRETCH
    for item in range(start, stop):
        outer, stretch = divmod(item, (inner + STRETCH - 1) // STRETCH)
        count = min(STRETCH, inner - stretch * STRETCH)
        first, corner = outer * inner + stretch * STRETCH, outer * classes * inner + stretch * STRETCH
        for i in range(0, count, LANES):
            store(tops + i, splat(tops, -math.inf))
            store(totals + i, splat(tops, 0))
            store(weighted + i, splat(tops, 0))
        for plane in range(classes):
            for i in range(0, count, LANES):
                x, top = load(logits + (corner + plane * inner + i), count - i), load(tops + i)
                store(tops + i, where(x > top, x, top))
        for plane in range(classes):
            weight = splat(tops, weights[plane] if weights else 1.0)
            for i in range(0, count, LANES):
                shifted = load(logits + (corner + plane * inner + i), count - i) - load(tops + i)
                power = exp(shifted)
                store(totals + i, load(totals + i) + power)
                if spread:
                    store(weighted + i, load(weighted + i) + weight * shifted)
                if powers:
                    store(powers + (corner + plane * inner + i), power, count - i)
        for i in range(0, count, LANES):
            store(shares + (first + i), 1 / load(totals + i), count - i)
            store(totals + i, log(load(totals + i)))
        for i in range(count):
            label, loss, share = labels[first + i], 0.0, 0.0
            if label != ignored and 0 <= label < classes:
                true_weight = focus * (weights[label] if weights else 1.0)
                loss = true_weight * (totals[i] - (logits[corner + label * inner + i] - tops[i]))
                if spread:
                    loss += spread_weight * totals[i] - spread * weighted[i]
                share = (true_weight + spread_weight) * shares[first + i]
            losses[first + i], shares[first + i] = loss, share


@kernel
def plane_gradients(
    start: int, stop: int, inner: int, target: Pointer, upstream: Pointer, upstream_step: int, divisor: float,
    powers: Pointer, shares: Doubles, labels: Longs, weights: Pointer, classes: int, ignored: int, focus: float,
    spread: float,
) -> None:  # fmt: skip
    scales = scratch(target, _ROOM_BYTES)
    factors, inverse = scales + STRETCH, 1 / divisor
    for item in range(start, stop):
        outer, stretch = divmod(item, (inner + STRETCH - 1) // STRETCH)
        count = min(STRETCH, inner - stretch * STRETCH)
        first, corner = outer * inner + stretch * STRETCH, outer * classes * inner + stretch * STRETCH
        for i in range(count):
            scale = upstream[(first + i) * upstream_step] * inverse if labels[first + i] != ignored else 0.0
            scales[i], factors[i] = scale, scale * shares[first + i]
        for plane in range(classes):
            offset = splat(target, spread * (weights[plane] if weights else 1.0))
            for i in range(0, count, LANES):
                place, left = corner + plane * inner + i, count - i
                chances = load(powers + place, left) * load(factors + i, left)
                store(target + place, chances - offset * load(scales + i, left), left)
        for i in range(count):
            label = labels[first + i]
            if label != ignored and 0 <= label < classes:
                target[corner + label * inner + i] -= scales[i] * focus * (weights[label] if weights else 1.0)
