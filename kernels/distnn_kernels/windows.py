"""The geometry of sliding windows, which every device shares."""

from typing import NamedTuple


class Window(NamedTuple):
    """Along one axis, tap `k` of output `o` reads input `o * stride - padding + k * dilation`, if that exists."""

    inputs: int
    outputs: int
    taps: int
    stride: int
    padding: int
    dilation: int


# For each spatial axis, for each output, the inputs in its window.
Spans = tuple[tuple[range, ...], ...]
