"""Cross-entropy and negative log-likelihood against class indices: one pass forward and one back."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from distnn_kernels.cpu.jit import LANES, Doubles, Longs, Pointer, inline, kernel
from distnn_kernels.cpu.jit.simd import clear, exp, lanes_below, load, max_lanes, splat, store, sum_lanes, to_double
from distnn_kernels.cpu.jit.values import FLOAT32
from distnn_kernels.cpu.mapping import contiguous, copy
from distnn_kernels.cpu.memory import empty
from distnn_kernels.cpu.planar_entropy import STRETCH, plane_gradients, plane_losses
from distnn_kernels.cpu.precision import HALVES
from distnn_kernels.formula import where
from distnn_kernels.fusion import Fused
from distnn_kernels.layout import ceil_div

_STRETCH = 64 * LANES  # terms summed in the logits' own precision before they join a float64 total
_FEW_CLASSES = 48  # with fewer, folding a row's lanes costs more than transposing the logits
_MANY_SAMPLES = 8 * LANES


@inline
def _weighted_sum(x: Pointer, shift: float, weights: Pointer, classes: int) -> float:
    """Of x - shift."""
    total = to_double(splat(x, 0))
    for column in range(0, classes, LANES):
        left = classes - column
        terms = where(lanes_below(left), load(x + column, left) - shift, 0)
        total += to_double(terms * load(weights + column, left) if weights else terms)
    return sum_lanes(total)


@kernel
def _row_losses(
    start: int, stop: int, losses: Pointer, powers: Pointer, shares: Doubles, logits: Pointer, labels: Longs,
    weights: Pointer, classes: int, ignored: int, focus: float, spread: float, spread_weight: float,
) -> None:  # fmt: skip
    """The true distribution is `focus` on the label plus `spread` on each class; weighted, those add `spread_weight`.

    Also keeps, if given room, exp(logit - row's maximum) in `powers`; `shares` get the row's weight / their sum.
    """
    whole = classes & -LANES
    for row in range(start, stop):
        label, x = labels[row], logits + row * classes
        losses[row] = shares[row] = 0
        if label == ignored or not 0 <= label < classes:
            continue
        tops = tail = where(lanes_below(classes - whole), load(x + whole, classes - whole), -math.inf)
        for column in range(0, whole, LANES):
            tops = where(load(x + column) > tops, load(x + column), tops)  # a NaN gets through the sum instead
        top, total = max_lanes(tops), 0.0
        sums = exp(tail - top)
        if powers:
            store(powers + (row * classes + whole), sums, classes - whole)
        for first in range(0, whole + 1, _STRETCH):
            for column in range(first, min(first + _STRETCH, whole), LANES):
                power = exp(load(x + column) - top)
                sums += power
                if powers:
                    store(powers + (row * classes + column), power)
            total, sums = total + sum_lanes(sums), splat(x, 0)
        weight, log_total = focus * (weights[label] if weights else 1.0), math.log(total)
        loss = weight * (log_total - (x[label] - top))
        if spread:
            loss += spread_weight * log_total - spread * _weighted_sum(x, top, weights, classes)
        losses[row], shares[row] = loss, (weight + spread_weight) / total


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
    shares: Doubles, labels: Longs, weights: Pointer, classes: int, ignored: int, focus: float, spread: float,
) -> None:  # fmt: skip
    for row in range(start, stop):
        label, out, scale = labels[row], target + row * classes, upstream[row * upstream_step] / divisor
        if label == ignored or not 0 <= label < classes:
            clear(out, classes)
            continue
        factor, offset = splat(out, scale * shares[row]), splat(out, scale * spread)
        for column in range(0, classes, LANES):
            left = classes - column
            truth = offset * load(weights + column, left) if spread and weights else offset
            store(out + column, load(powers + (row * classes + column), left) * factor - truth, left)
        weight = (focus + spread) * (weights[label] if weights else 1.0)
        out[label] = scale * (powers[row * classes + label] * shares[row] - weight)


@kernel
def _pick(
    start: int, stop: int, losses: Pointer, log_probs: Pointer, labels: Longs, weights: Pointer, classes: int,
    inner: int, ignored: int,
) -> None:  # fmt: skip
    """`log_probs` are (outer, classes, inner), and a row is one (outer, inner)."""
    outer, place = divmod(start, inner)
    for row in range(start, stop):
        label, losses[row] = labels[row], 0
        if label != ignored and 0 <= label < classes:
            losses[row] = -log_probs[(outer * classes + label) * inner + place] * (weights[label] if weights else 1.0)
        outer, place = (outer + 1, 0) if place + 1 == inner else (outer, place + 1)


@kernel
def _place(
    start: int, stop: int, target: Pointer, upstream: Pointer, upstream_step: int, divisor: float, labels: Longs,
    weights: Pointer, classes: int, inner: int, ignored: int,
) -> None:  # fmt: skip
    """The gradient of `_pick`. An item is one outer index."""
    clear(target + start * classes * inner, (stop - start) * classes * inner)
    for outer in range(start, stop):
        for place in range(inner):
            row = outer * inner + place
            label = labels[row]
            if label != ignored and 0 <= label < classes:
                weight = weights[label] if weights else 1.0
                target[(outer * classes + label) * inner + place] = -upstream[row * upstream_step] * weight / divisor


def _reduced(
    losses: np.ndarray, labels: np.ndarray, weights: Any, classes: int, ignored: int, reduction: str, report: np.ndarray
) -> tuple[np.ndarray, float]:
    """(the result, what it was divided by). `report` is room for two doubles."""
    loss = np.empty((), losses.dtype)
    _total[loss.dtype](1, 0, loss, report, losses, labels, weights, labels.size, classes, ignored, reduction == "mean")
    divisor, wrong_row = report.tolist()
    if wrong_row >= 0:
        raise IndexError(f"Target {labels.flat[int(wrong_row)]} is out of bounds for {classes} classes.")
    return losses if reduction == "none" else loss, divisor


def _in_float32(fused: Fused, needs: Sequence[Any], scores: Any, labels: Any, weights: Any, *options: Any) -> Any:
    """A half type's forward. Autograd rounds the gradient."""
    wide_weights = None if weights is None else copy(weights, FLOAT32)
    outcome: Any = fused.forward(needs, copy(scores, FLOAT32), labels, wide_weights, *options)
    return copy(outcome[0], scores.dtype), outcome[1]


def _upstream(gradient: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return gradient if gradient.dtype == dtype and gradient.flags.c_contiguous else copy(gradient, dtype)


class CrossEntropy:
    reads: tuple[int | str, ...] = (1, 2)

    def forward(self, needs: Sequence[Any], /, *arguments: Any) -> tuple[Any, Any] | None:
        logits, labels, weights, ignored, reduction, smoothing = arguments
        dtype = logits.dtype
        if dtype in HALVES:
            return _in_float32(self, needs, *arguments)
        rows, classes, ndim = labels.size, logits.shape[1], logits.ndim
        inner = rows // len(labels) if ndim > 2 and rows else rows
        planar = inner >= _MANY_SAMPLES and (classes < _FEW_CLASSES or (ndim > 2 and logits.flags.c_contiguous))
        class_axis = (1 if ndim > 2 else 0) if planar else ndim - 1
        logits = contiguous(logits if class_axis == 1 else np.moveaxis(logits, 1, class_axis))
        labels, weights = contiguous(labels), None if weights is None else contiguous(weights)
        losses, shares = empty(labels.shape, dtype), np.empty(rows + 2)
        powers = empty(logits.shape, dtype) if needs[0] else None
        spread = smoothing / (classes or 1)
        spread_weight = spread * float(weights.sum()) if smoothing and weights is not None else smoothing
        truth = (labels, weights, classes, ignored, 1 - smoothing, spread)
        operands = (losses, powers, shares, logits, *truth, spread_weight)
        if planar:
            items = rows // inner * ceil_div(inner, STRETCH)
            plane_losses[dtype](items, rows * (classes + 10), inner, *operands)
        else:
            items, inner = rows, 0
            _row_losses[dtype](items, rows * (classes + 60), *operands)
        result, divisor = _reduced(losses, labels, weights, classes, ignored, reduction, shares[rows:])
        return result, (class_axis, items, inner, (divisor, powers, shares, *truth))

    def backward(self, gradient: Any, needs: Sequence[Any], kept: Any, /) -> Sequence[Any]:
        class_axis, items, inner, arguments = kept
        dtype = arguments[1].dtype
        target = empty(arguments[1].shape, dtype)
        operands = (target, _upstream(gradient, dtype), gradient.ndim > 0, *arguments)
        if inner:
            plane_gradients[dtype](items, target.size // 4 + 4 * inner, inner, *operands)
        else:
            _row_gradients[dtype](items, target.size // 4, *operands)
        return (target if class_axis == 1 else np.moveaxis(target, class_axis, 1),)


class NegativeLogLikelihood:
    reads: tuple[int | str, ...] = (1, 2)

    def forward(self, needs: Sequence[Any], /, *arguments: Any) -> tuple[Any, Any] | None:
        log_probs, labels, weights, ignored, reduction = arguments
        dtype, classes, rows = log_probs.dtype, log_probs.shape[1], labels.size
        if dtype in HALVES:
            return _in_float32(self, needs, *arguments)
        channels_last = log_probs.ndim > 2 and log_probs.strides[1] == dtype.itemsize
        log_probs = contiguous(np.moveaxis(log_probs, 1, -1) if channels_last else log_probs)
        labels, weights = contiguous(labels), None if weights is None else contiguous(weights)
        inner = 1 if channels_last or not rows else rows // len(labels)
        losses, truth = empty(labels.shape, dtype), (labels, weights, classes, inner, ignored)
        _pick[dtype](rows, 8 * rows, losses, log_probs, *truth)
        result, divisor = _reduced(losses, labels, weights, classes, ignored, reduction, np.empty(2))
        return result, (log_probs.shape, dtype, channels_last, rows // inner, (divisor, *truth))

    def backward(self, gradient: Any, needs: Sequence[Any], kept: Any, /) -> Sequence[Any]:
        shape, dtype, channels_last, items, arguments = kept
        target = empty(shape, dtype)
        _place[dtype](items, target.size // 8, target, _upstream(gradient, dtype), gradient.ndim > 0, *arguments)
        return (np.moveaxis(target, -1, 1) if channels_last else target,)


KERNELS: dict[str, Fused] = {"cross_entropy": CrossEntropy(), "nll_loss": NegativeLogLikelihood()}
