"""The geometry of sliding windows, which every device shares."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from distnn_kernels.layout import ceil_div


class Window(NamedTuple):
    """Along one axis, tap `k` of output `o` reads input `o * stride - padding + k * dilation`, if that exists."""

    inputs: int
    outputs: int
    taps: int
    stride: int
    padding: int
    dilation: int

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def outputs_of(self, tap: int) -> range:
        """The outputs at which a tap reads a real input."""
        shift = tap * self.dilation - self.padding
        return range(
            max(0, ceil_div(-shift, self.stride)), min(self.outputs, ceil_div(self.inputs - shift, self.stride))
        )

    def reversed(self) -> "Window":
        """With stride one: the window that, with its taps in reverse, maps the outputs back to the inputs."""
        return self._replace(inputs=self.outputs, outputs=self.inputs, padding=self.reach - 1 - self.padding)


class Spans:
    """The windows of a max pool, given for each spatial axis as (starts, stops) and a step. Hashed by identity.

    `tables` hold, for each of three axes, each window's (start, stop, step) as offsets among the image's pixels.
    """

    def __init__(self, space: Sequence[int], bounds: Sequence[tuple[np.ndarray, np.ndarray]], steps: Sequence[int]):
        if prod(space) >= 2**31:
            raise RuntimeError(f"cannot pool an image of {prod(space)} pixels; the limit is 2**31 - 1")
        self.counts = tuple(len(starts) for starts, _ in bounds)
        self.tables = [np.array([[0, 1, 1]], np.int64)] * (3 - len(space))
        for axis, ((starts, stops), step) in enumerate(zip(bounds, steps)):
            if starts.min(initial=0) < 0 or stops.max(initial=0) > space[axis]:
                raise ValueError(f"pooling windows reach outside an image of size {space}")
            table = np.stack([starts, stops, np.full_like(starts, step)], 1)
            table[starts >= stops] = 0, 0, 1
            self.tables.append(table * prod(space[axis + 1 :]))
