"""Sparse linear maps along one axis. One for each spatial axis describes an average pool, an interpolation or a
padding, and their transposes describe its gradient. The tables are NumPy arrays whatever the device.
"""

import functools
from typing import Any

import numpy as np


class AxisMap:
    """Entry `e` adds `weights[e] * input[sources[e]]` to `output[targets[e]]`. Targets rise. Hashed by identity."""

    def __init__(self, inputs: int, outputs: int, targets: np.ndarray, sources: np.ndarray, weights: np.ndarray):
        if sources.size and not 0 <= sources.min() <= sources.max() < inputs:
            raise ValueError(f"a map reads places {sources.min()} to {sources.max()} of an axis of size {inputs}")
        self.inputs, self.outputs = inputs, outputs
        self.targets, self.sources, self.weights = targets, sources, weights

    @classmethod
    def from_table(cls, inputs: int, sources: np.ndarray, weights: Any = 1.0) -> "AxisMap":
        """From `sources` of shape (outputs,) or (outputs, taps). Taps of weight zero may point anywhere."""
        sources = sources[:, None] if sources.ndim == 1 else sources
        weights = np.broadcast_to(np.asarray(weights, np.float64), sources.shape)
        used = np.nonzero(weights)
        return cls(inputs, len(sources), used[0], sources[used].astype(np.int64), weights[used])

    @classmethod
    def from_ranges(cls, inputs: int, starts: np.ndarray, stops: np.ndarray, divisors: Any) -> "AxisMap":
        """Each output is the sum of a range of inputs over its divisor."""
        sources = starts[:, None] + np.arange((stops - starts).max(initial=0))
        return cls.from_table(inputs, sources, (sources < stops[:, None]) / np.reshape(divisors, (-1, 1)))

    @classmethod
    def identity(cls, size: int) -> "AxisMap":
        return cls.from_table(size, np.arange(size))

    @functools.cached_property
    def transposed(self) -> "AxisMap":
        order = np.argsort(self.sources, kind="stable")
        return AxisMap(self.outputs, self.inputs, self.sources[order], self.targets[order], self.weights[order])

    def starts(self) -> np.ndarray:
        """Where each output's entries start, and then where the last one's end."""
        return np.searchsorted(self.targets, np.arange(self.outputs + 1))

    def around(self, inner: "AxisMap") -> "AxisMap":
        """The map of this axis and a faster one, flattened together."""
        targets = np.add.outer(self.targets * inner.outputs, inner.targets).ravel()
        sources = np.add.outer(self.sources * inner.inputs, inner.sources).ravel()
        weights, order = np.outer(self.weights, inner.weights).ravel(), np.argsort(targets, kind="stable")
        sizes = self.inputs * inner.inputs, self.outputs * inner.outputs
        return AxisMap(*sizes, targets[order], sources[order], weights[order])


AxisMaps = tuple[AxisMap, ...]
