"""Batch, group and instance norms. Each direction sums the channels, works out a linear map for each, and applies it.

The small tables in between are float64, and they are what the processes that share a batch add up.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from distnn_kernels.cpu.arrangement import laid_out, wide_vector
from distnn_kernels.cpu.centred_sums import has_cancelled, mean_and_variance, parameter_gradients
from distnn_kernels.cpu.channel_passes import CENTRE, TERMS, has_planes, passes
from distnn_kernels.cpu.jit import LANES, Bytes, Doubles, Pointer, Value, emitted, kernel
from distnn_kernels.cpu.jit.memory_access import register_dtype
from distnn_kernels.cpu.jit.values import FLOAT64, loop
from distnn_kernels.cpu.memory import empty
from distnn_kernels.cpu.planar_group_norm import PlanarGroupNorm
from distnn_kernels.cpu.runs import accumulate, rounded, vectors
from distnn_kernels.fusion import Fused

_CHANNEL_CYCLES = 20


def _add_run(totals: Pointer, parts: Pointer, size: Value) -> None:
    for at, count in vectors(size):
        accumulate(totals + at, (parts + at).load(LANES, count), count)


@emitted
def _fold(partials: Pointer, channels: Any, width: Value, blocks: Value) -> None:
    """Add a set's (blocks, 2, width) partial sums into the first `channels` columns of its first block."""
    with loop(blocks, 1) as block:
        _add_run(partials, partials + block * 2 * width, 2 * width)
    with loop(width, channels, channels) as first:
        for row in (partials, partials + width):
            _add_run(row, row + first, channels)


@emitted
def _write_terms(terms: Pointer, channels: Any, width: Value, channel: Value, *numbers: Value) -> None:
    """A centre, a slope, an offset and a gain, in each of a channel's columns."""
    with loop(width, channel, channels) as column:
        for row, number in enumerate(numbers):
            terms[row * width + column] = number


@kernel
def _find_moments(
    start: int, stop: int, moments: Doubles, cancelled: Bytes, partials: Doubles, terms: Doubles, sets: int,
    groups: int, channels: int, width: int, blocks: int, count: int, eps: float,
) -> None:  # fmt: skip
    """`moments` is (3, sets * groups): each group's mean, variance and count."""
    members, height = channels // groups, sets * groups
    share = 1 / (count * members)
    for number in range(start, stop):
        totals = partials + number * blocks * 2 * width
        _fold(totals, channels, width, blocks)
        for group in range(groups):
            total = squares = 0.0
            for channel in range(group * members, group * members + members):
                total += totals[channel]
                squares += totals[width + channel]
            mean, variance = mean_and_variance(total, squares, share)
            if has_cancelled(mean, variance + eps):
                cancelled[0] = 1
            if terms:
                mean += terms[(number * TERMS + CENTRE) * width + group * members]
            out = moments + (number * groups + group)
            out[0], out[height], out[2 * height] = mean, variance, count * members


@kernel
def _forward_terms(
    start: int, stop: int, terms: Doubles, moments: Doubles, weights: Pointer, biases: Pointer, sets: int, groups: int,
    channels: int, width: int, eps: float,
) -> None:  # fmt: skip
    members = channels // groups
    for number in range(start, stop):
        for group in range(groups):
            moment = moments + (number * groups + group)
            centre, scale = rounded(weights, moment[0]), 1 / math.sqrt(moment[sets * groups] + eps)
            for channel in range(group * members, group * members + members):
                slope = scale * weights[channel] if weights else scale
                offset = (centre - moment[0]) * slope + (biases[channel] if biases else 0.0)
                _write_terms(terms + number * TERMS * width, channels, width, channel, centre, slope, offset, 0.0)


@kernel
def _gradient_sums(
    start: int, stop: int, sums: Pointer, partials: Doubles, moments: Doubles, sets: int, groups: int, channels: int,
    width: int, blocks: int, eps: float,
) -> None:  # fmt: skip
    """`sums` is (sets, 2, channels): each set's part of the gradients of the weight and of the bias."""
    members = channels // groups
    for number in range(start, stop):
        totals, out = partials + number * blocks * 2 * width, sums + number * 2 * channels
        _fold(totals, channels, width, blocks)
        for group in range(groups):
            moment = moments + (number * groups + group)
            shift, scale = rounded(sums, moment[0]) - moment[0], 1 / math.sqrt(moment[sets * groups] + eps)
            for channel in range(group * members, group * members + members):
                out[channel] = (totals[width + channel] + totals[channel] * shift) * scale
                out[channels + channel] = totals[channel]


@kernel
def _backward_terms(
    start: int, stop: int, terms: Doubles, sums: Pointer, moments: Doubles, weights: Pointer, sets: int, groups: int,
    channels: int, width: int, eps: float,
) -> None:  # fmt: skip
    """Without `sums`, the statistics are constants."""
    members, height = channels // groups, sets * groups
    for number in range(start, stop):
        own = sums + number * 2 * channels
        for group in range(groups):
            moment, first = moments + (number * groups + group), group * members
            centre, scale = rounded(weights, moment[0]), 1 / math.sqrt(moment[height] + eps)
            slope = offset = 0.0
            if sums:
                share = -scale / moment[2 * height]
                for channel in range(first, first + members):
                    factor = share * weights[channel] if weights else share
                    slope += factor * scale * own[channel]
                    offset += factor * own[channels + channel]
                offset += (centre - moment[0]) * slope
            for channel in range(first, first + members):
                gain = scale * weights[channel] if weights else scale
                _write_terms(terms + number * TERMS * width, channels, width, channel, centre, slope, offset, gain)


class _Normalization:
    """One call, from its forward pass to its backward pass."""

    def __init__(self, x: np.ndarray, weight: Any, bias: Any, groups: int | None, eps: float, peers: Any) -> None:
        """Each sample has `groups` groups of channels; with None, each channel has statistics over the batch."""
        plan = self._plan = passes(x.shape, x.strides, x.dtype, groups is not None)
        wide = self._wide = register_dtype(x.dtype)
        self._x, self._eps, self._peers = laid_out(x, plan.strides, x.dtype), eps, peers
        self._weight, self._bias = wide_vector(weight, wide), wide_vector(bias, wide)
        self._sizes = plan.sets, groups or plan.channels, plan.channels, plan.width
        self._job = plan.sets, plan.sets * plan.width * _CHANNEL_CYCLES
        self._terms = empty((plan.sets, TERMS, plan.width), FLOAT64)
        self.moments = np.zeros((3, plan.sets * self._sizes[1]))
        self._measured = False

    def measure(self) -> None:
        """Take the statistics from the input."""
        self._measured = True
        if self._plan.length and self._find_moments(None):
            self._find_terms()
            self._find_moments(self._terms)
        if self._peers is not None:
            self.moments = _pooled(self.moments, self._peers)

    def result(self) -> np.ndarray:
        self._find_terms()
        return self._mapped(self._x, None, self._terms)

    def gradients(self, upstream: np.ndarray, needs: Sequence[Any]) -> tuple[Any, ...]:
        plan, wide = self._plan, self._wide
        upstream = laid_out(upstream, plan.strides, self._x.dtype)
        sums: Any = None
        target = None
        if self._measured or needs[1] or needs[2]:
            sums = self._sum_gradients(upstream)
        if needs[0]:
            overall = sums if self._measured else None
            if self._peers is not None:
                overall = self._peers.sum_array(sums.astype(FLOAT64)).astype(wide)
            terms = empty(self._terms.shape, FLOAT64)
            _backward_terms[wide](*self._job, terms, overall, self.moments, self._weight, *self._sizes, self._eps)
            target = self._mapped(self._x if self._measured else None, upstream, terms)
        return (target, *parameter_gradients(sums)) if needs[1] or needs[2] else (target,)

    def _partials(self, upstream: np.ndarray | None, terms: np.ndarray | None) -> np.ndarray:
        plan = self._plan
        partials = empty((plan.sets, plan.blocks, 2, plan.width), FLOAT64)
        plan.sums(partials, self._x, upstream, terms)
        return partials

    def _find_moments(self, terms: np.ndarray | None) -> bool:
        """Measure from the centres in `terms`, or from zero, and say whether that lost precision."""
        plan, partials, cancelled = self._plan, self._partials(None, terms), np.zeros(1, np.uint8)
        tables = self.moments, cancelled, partials, terms
        _find_moments[FLOAT64](*self._job, *tables, *self._sizes, plan.blocks, plan.length, self._eps)
        return bool(cancelled[0])

    def _find_terms(self) -> None:
        tables = self._terms, self.moments, self._weight, self._bias
        _forward_terms[self._wide](*self._job, *tables, *self._sizes, self._eps)

    def _sum_gradients(self, upstream: np.ndarray) -> np.ndarray:
        plan = self._plan
        sums = np.zeros((plan.sets, 2, plan.channels), self._wide)
        if plan.length:
            tables = sums, self._partials(upstream, self._terms), self.moments
            _gradient_sums[self._wide](*self._job, *tables, *self._sizes, plan.blocks, self._eps)
        return sums

    def _mapped(self, x: np.ndarray | None, upstream: np.ndarray | None, terms: np.ndarray) -> np.ndarray:
        target = empty(self._x.shape, self._x.dtype, self._plan.strides)
        self._plan.map(target, x, upstream, terms)
        return target


def _pooled(moments: np.ndarray, peers: Any) -> np.ndarray:
    """The moments of all processes' samples together. A process may have none."""
    mean, variance, count = moments
    with np.errstate(all="ignore"):
        total, overall_count = peers.sum_array(np.stack([mean * count, count]))
        overall_mean = total / overall_count
        squares = peers.sum_array((variance + (mean - overall_mean) ** 2) * count)
        return np.stack([overall_mean, squares / overall_count, overall_count])


class _ChannelNorm:
    reads: tuple[int | str, ...] = (0, 1)

    def backward(self, gradient: Any, needs: Sequence[Any], kept: Any, /) -> Sequence[Any]:
        return kept.gradients(gradient[0] if type(gradient) is list else gradient, needs)


class GroupNorm(_ChannelNorm):
    def forward(self, needs: Sequence[Any], /, *arguments: Any) -> tuple[Any, Any] | None:
        x, weight, bias, groups, eps = arguments
        if not x.size:
            return None
        if has_planes(x.shape, x.strides, x.itemsize):
            planar = PlanarGroupNorm(x, weight, bias, groups, eps)
            return planar.result(), planar
        call = _Normalization(x, weight, bias, groups, eps, None)
        call.measure()
        return call.result(), call


class BatchNorm(_ChannelNorm):
    def forward(self, needs: Sequence[Any], /, *arguments: Any) -> tuple[Any, Any] | None:
        x, weight, bias, eps, peers = arguments
        if not x.shape[1]:  # an empty batch is served, so that all peers make the same calls
            return None
        call = _Normalization(x, weight, bias, None, eps, peers)
        call.measure()
        return (call.result(), call.moments), call


class FrozenBatchNorm(_ChannelNorm):
    def forward(self, needs: Sequence[Any], /, *arguments: Any) -> tuple[Any, Any] | None:
        x, weight, bias, mean, variance, eps = arguments
        if not x.size:
            return None
        call = _Normalization(x, weight, bias, None, eps, None)
        call.moments[0], call.moments[1] = mean, variance
        return call.result(), call


KERNELS: dict[str, Fused] = {
    "batch_norm": BatchNorm(),
    "frozen_batch_norm": FrozenBatchNorm(),
    "group_norm": GroupNorm(),
}
