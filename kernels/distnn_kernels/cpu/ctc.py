"""Connectionist temporal classification: the forward-backward recursion, on logarithms, a vector of states at a time.

A sample's states are its labels with a blank before, between and after them. A path stays in a state, moves to the
next, or skips a blank between two different labels. Rows of states have two spare elements, which hold -inf.
"""

import math
from typing import Any

import numpy as np

from distnn_kernels.cpu.jit import LANES, Ints, Longs, Pointer, Value, emitted, kernel
from distnn_kernels.cpu.jit.simd import clear, exp, load, splat, store
from distnn_kernels.cpu.mapping import contiguous
from distnn_kernels.cpu.memory import empty
from distnn_kernels.formula import maximum, minimum, where

__all__ = ["ctc_gradient", "ctc_losses"]

_STATE_CYCLES = 6


@emitted
def _log_sum(a: Value, b: Value, c: Value) -> Value:
    """log(exp(a) + exp(b) + exp(c))"""
    higher, lower = maximum(a, b), minimum(a, b)
    top, middle = maximum(higher, c), minimum(higher, c)
    shift = where(top == -math.inf, 0, top)
    return top + (1 + (lower - shift).exp() + (middle - shift).exp()).log()


@emitted
def _emissions(log_probs: Pointer, classes: Pointer, count: Value) -> Value:
    return log_probs.gather(classes.load_up_to(LANES, count), count)


@kernel
def _forward(
    start: int, stop: int, losses: Pointer, alphas: Pointer, log_probs: Pointer, time_step: int, sample_step: int,
    classes: Ints, skips: Pointer, input_lengths: Longs, target_lengths: Longs, time: int, width: int,
) -> None:  # fmt: skip
    """`alphas[sample, t, 2 + s]` is the log-probability of the paths that are in state s after t steps."""
    for sample in range(start, stop):
        states, row = 2 * target_lengths[sample] + 1, alphas + sample * (time + 1) * width
        for s in range(0, width, LANES):
            store(row + s, splat(row, -math.inf), width - s)
        row[2] = 0
        for t in range(input_lengths[sample]):
            before, row, scores = row, row + width, log_probs + (t * time_step + sample * sample_step)
            row[0] = row[1] = -math.inf
            for s in range(0, states, LANES):
                left, place = states - s, sample * width + s
                skipping = load(before + s, left) + load(skips + place, left)
                arriving = _log_sum(load(before + (s + 2), left), load(before + (s + 1), left), skipping)
                store(row + (s + 2), arriving + _emissions(scores, classes + place, left), left)
        losses[sample] = -_log_sum(row[states + 1], row[states], row[0])


@kernel
def _backward(
    start: int, stop: int, target: Pointer, upstream: Pointer, rooms: Pointer, zero_infinity: bool, batch: int,
    count: int, losses: Pointer, alphas: Pointer, log_probs: Pointer, time_step: int, sample_step: int,
    classes: Ints, skips: Pointer, input_lengths: Longs, target_lengths: Longs, time: int, width: int,
) -> None:  # fmt: skip
    """`betas[s]` is the log-probability of the rest of the paths that enter state s at the next step."""
    for sample in range(start, stop):
        states, loss, scale = 2 * target_lengths[sample] + 1, losses[sample], upstream[sample]
        steps = 0 if zero_infinity and loss == math.inf else input_lengths[sample]
        for t in range(steps, time):
            clear(target + (t * batch + sample) * count, count)
        betas, visits = rooms + 2 * sample * width, rooms + (2 * sample + 1) * width
        for s in range(0, width, LANES):
            store(betas + s, splat(betas, -math.inf), width - s)
        betas[states - 1] = 0
        for t in range(steps - 1, -1, -1):
            scores, out = log_probs + (t * time_step + sample * sample_step), target + (t * batch + sample) * count
            row = alphas + ((sample * (time + 1) + t + 1) * width + 2)
            for s in range(0, states, LANES):
                left, place = states - s, sample * width + s
                skipping = load(betas + (s + 2), left) + load(skips + (place + 2), left)
                leaving = _log_sum(load(betas + s, left), load(betas + (s + 1), left), skipping)
                store(betas + s, leaving + _emissions(scores, classes + place, left), left)
                store(visits + s, exp(load(row + s, left) + leaving + loss) * scale, left)
            for column in range(0, count, LANES):
                store(out + column, exp(load(scores + column, count - column)) * scale, count - column)
            blanks = visits[0]
            for s in range(1, states, 2):
                out[classes[sample * width + s]] -= visits[s]
                blanks += visits[s + 1]
            out[classes[sample * width]] -= blanks


def ctc_losses(
    log_probs: np.ndarray, labels: np.ndarray, input_lengths: np.ndarray, target_lengths: np.ndarray, blank: int
) -> tuple[np.ndarray, Any]:
    """(each sample's loss, what `ctc_gradient` needs), for float32 or float64 (time, batch, classes).

    `labels` (batch, longest) and the int64 lengths are on the host, and in range.
    """
    (time, batch, _), dtype, width = log_probs.shape, log_probs.dtype, 2 * labels.shape[1] + 3
    if log_probs.strides[2] != dtype.itemsize:
        log_probs = contiguous(log_probs)
    classes, skips = np.full((batch, width), blank, np.int32), np.full((batch, width), -np.inf, dtype)
    classes[:, 1:-2:2] = labels
    skips[:, 3:-2:2][labels[:, 1:] != labels[:, :-1]] = 0
    losses, alphas = np.empty(batch, dtype), empty((batch, time + 1, width), dtype)
    steps = [stride // dtype.itemsize for stride in log_probs.strides[:2]]
    kept = (alphas, log_probs, *steps, classes, skips, input_lengths.copy(), target_lengths.copy(), time, width)
    _forward[dtype](batch, alphas.size * _STATE_CYCLES, losses, *kept)
    return losses.copy(), (losses, *kept)


def ctc_gradient(upstream: np.ndarray, kept: Any, zero_infinity: bool) -> np.ndarray:
    """exp(log_probs) minus each class's share of the paths: the gradient of the logits under a log-softmax."""
    alphas, log_probs = kept[1:3]
    dtype, (_, batch, count) = log_probs.dtype, log_probs.shape
    target, rooms = empty(log_probs.shape, dtype), empty((batch, 2, alphas.shape[2]), dtype)
    cycles = alphas.size * _STATE_CYCLES + target.size // 2
    _backward[dtype](batch, cycles, target, contiguous(upstream), rooms, zero_infinity, batch, count, *kept)
    return target
