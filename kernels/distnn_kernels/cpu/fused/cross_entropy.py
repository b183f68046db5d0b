"""Cross-entropy against class indices: one pass forward and one back."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from distnn_kernels.cpu.jit import LANES, Doubles, Longs, Pointer, kernel
from distnn_kernels.cpu.jit.simd import clear, exp, lanes_below, load, max_lanes, splat, store, sum_lanes
from distnn_kernels.cpu.mapping import contiguous
from distnn_kernels.cpu.memory import empty
from distnn_kernels.cpu.precision import NATIVE_FLOATS
from distnn_kernels.formula import maximum, where
from distnn_kernels.fusion import Fused

_STRETCH = 64 * LANES  # terms summed in the logits' own precision before they join a float64 total


@kernel
def _row_losses(
    start: int, stop: int, losses: Pointer, powers: Pointer, shares: Doubles, logits: Pointer, labels: Longs,
    weights: Pointer, classes: int, ignored: int,
) -> None:  # fmt: skip
    """Also keeps, if given room, exp(logit - row's maximum) in `powers`; `shares` get weight / their sum."""
    for row in range(start, stop):
        label, x = labels[row], logits + row * classes
        losses[row] = shares[row] = 0
        if label == ignored or not 0 <= label < classes:
            continue
        tops = splat(x, -math.inf)
        for column in range(0, classes, LANES):
            tops = maximum(tops, where(lanes_below(classes - column), load(x + column, classes - column), tops))
        top, total = max_lanes(tops), 0.0
        for first in range(0, classes, _STRETCH):
            sums = splat(x, 0)
            for column in range(first, min(first + _STRETCH, classes), LANES):
                left = classes - column
                power = exp(where(lanes_below(left), load(x + column, left) - top, -math.inf))
                sums += power
                if powers:
                    store(powers + (row * classes + column), power, left)
            total += sum_lanes(sums)
        weight = weights[label] if weights else 1.0
        losses[row], shares[row] = weight * (math.log(total) - (x[label] - top)), weight / total


@kernel
def _total(
    start: int, stop: int, loss: Pointer, report: Doubles, losses: Pointer, labels: Longs, weights: Pointer,
    rows: int, classes: int, ignored: int, averages: bool,
) -> None:  # fmt: skip
    """Reports the divisor, and the first row with an impossible label or else -1."""
    total, divisor, report[1] = 0.0, 0.0, -1
    for row in range(rows):
        label = labels[row]
        if label != ignored:
            if not 0 <= label < classes:
                report[1] = row
                return
            total += losses[row]
            divisor += weights[label] if weights else 1.0
    report[0] = divisor if averages else 1.0
    loss[0] = total / report[0]


@kernel
def _row_gradients(
    start: int, stop: int, target: Pointer, upstream: Pointer, upstream_step: int, divisor: float, powers: Pointer,
    shares: Doubles, labels: Longs, weights: Pointer, classes: int, ignored: int,
) -> None:  # fmt: skip
    for row in range(start, stop):
        label, out, scale = labels[row], target + row * classes, upstream[row * upstream_step] / divisor
        if label == ignored or not 0 <= label < classes:
            clear(out, classes)
            continue
        factor = splat(out, scale * shares[row])
        for column in range(0, classes, LANES):
            store(out + column, load(powers + (row * classes + column), classes - column) * factor, classes - column)
        out[label] = scale * (powers[row * classes + label] * shares[row] - (weights[label] if weights else 1.0))


class CrossEntropy:
    reads: tuple[int | str, ...] = (1, 2)

    def forward(self, needs: Sequence[Any], /, *arguments: Any) -> tuple[Any, Any] | None:
        logits, labels, weights, ignored, reduction, smoothing = arguments
        dtype = logits.dtype
        if smoothing or dtype not in NATIVE_FLOATS:
            return None
        logits = contiguous(logits if logits.ndim == 2 else np.moveaxis(logits, 1, -1))
        labels, weights = contiguous(labels), None if weights is None else contiguous(weights)
        rows, classes = labels.size, logits.shape[-1]
        losses, shares, loss = empty(labels.shape, dtype), np.empty(rows + 2), np.empty((), dtype)
        powers, report = empty(logits.shape, dtype) if needs[0] else None, shares[rows:]
        cycles = rows * (classes + 60)
        _row_losses[dtype](rows, cycles, losses, powers, shares, logits, labels, weights, classes, ignored)
        _total[dtype](1, 0, loss, report, losses, labels, weights, rows, classes, ignored, reduction == "mean")
        divisor, wrong_row = report.tolist()
        if wrong_row >= 0:
            raise IndexError(f"Target {labels.flat[int(wrong_row)]} is out of bounds for {classes} classes.")
        return losses if reduction == "none" else loss, (divisor, powers, shares, labels, weights, classes, ignored)

    def backward(self, gradient: Any, needs: Sequence[Any], kept: Any, /) -> Sequence[Any]:
        powers, rows = kept[1], kept[3].size
        target = empty(powers.shape, powers.dtype)
        _row_gradients[powers.dtype](rows, powers.size // 4, target, contiguous(gradient), gradient.ndim > 0, *kept)
        return (target if target.ndim == 2 else np.moveaxis(target, -1, 1),)


KERNELS: dict[str, Fused] = {"cross_entropy": CrossEntropy()}
