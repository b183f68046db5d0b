"""A step length that meets the strong Wolfe conditions: Nocedal and Wright's algorithms 3.5 and 3.6."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

_DECREASE, _CURVATURE = 1e-4, 0.9  # the conditions' constants
_MARGIN = 0.1  # a trial should keep this share of the bracket's width from its ends
_SMALLEST_MOVE = 1e-9


class Trial(NamedTuple):
    """What was found at one distance along the search direction."""

    length: float
    loss: float
    slope: float
    grad: Any


def _cubic_minimum(first: Trial, second: Trial, least: float, most: float) -> float:
    """Where, within bounds, the cubic through two trials' losses and slopes is lowest."""
    near, far = (first, second) if first.length <= second.length else (second, first)
    try:
        bend = near.slope + far.slope - 3 * (near.loss - far.loss) / (near.length - far.length)
        root = math.sqrt(bend * bend - near.slope * far.slope)
        share = (far.slope + root - bend) / (far.slope - near.slope + 2 * root)
    except (ValueError, ZeroDivisionError):  # the cubic has no minimum
        share = math.nan
    if math.isnan(share):
        return (least + most) / 2
    return min(max(far.length - (far.length - near.length) * share, least), most)


class StrongWolfe:
    """One search from `start`. `attempt(length)` is called once, and then at most `budget` more times."""

    def __init__(self, attempt: Callable[[float], Trial], start: Trial, budget: int, largest_element: float) -> None:
        self._attempt, self._start, self._budget, self._largest_element = attempt, start, budget, largest_element
        self.evaluations = 0

    def _try(self, length: float) -> Trial:
        self.evaluations += 1
        return self._attempt(length)

    def _is_too_high(self, trial: Trial) -> bool:
        return trial.loss > self._start.loss + _DECREASE * trial.length * self._start.slope

    def _is_flat(self, trial: Trial) -> bool:
        return abs(trial.slope) <= -_CURVATURE * self._start.slope

    def search(self, length: float) -> Trial:
        """Go further until a trial will do, or two enclose one that does."""
        previous, trial = self._start, self._try(length)
        while self.evaluations <= self._budget:
            if self._is_too_high(trial) or (self.evaluations > 2 and trial.loss >= previous.loss):
                return self._zoom(previous, trial)
            if self._is_flat(trial):
                return trial
            if trial.slope >= 0:
                return self._zoom(previous, trial)
            least = trial.length + 0.01 * (trial.length - previous.length)
            previous, trial = trial, self._try(_cubic_minimum(previous, trial, least, 10 * trial.length))
        return trial if trial.loss < self._start.loss else self._start

    def _zoom(self, low: Trial, high: Trial) -> Trial:
        low, high = (low, high) if low.loss <= high.loss else (high, low)
        was_near_an_end = False
        while self.evaluations <= self._budget:
            left, right = sorted((low.length, high.length))
            if (right - left) * self._largest_element < _SMALLEST_MOVE:
                break
            length, margin = _cubic_minimum(low, high, left, right), _MARGIN * (right - left)
            is_near_an_end = min(right - length, length - left) < margin
            if is_near_an_end and (was_near_an_end or length in (left, right)):
                length, is_near_an_end = right - margin if right - length < length - left else left + margin, False
            trial, was_near_an_end = self._try(length), is_near_an_end
            if self._is_too_high(trial) or not trial.loss < low.loss:
                low, high = (trial, low) if trial.loss < low.loss else (low, trial)
            elif self._is_flat(trial):
                return trial
            else:
                low, high = trial, low if trial.slope * (high.length - low.length) >= 0 else high
        return low
