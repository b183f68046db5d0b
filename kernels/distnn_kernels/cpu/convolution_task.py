"""What a convolution has to do, in the form in which its methods plan for it; and the packing of its weights."""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import numpy as np

from distnn_kernels.cpu.jit import LANES, Longs, Pointer, kernel
from distnn_kernels.cpu.jit.simd import prefetch, splat, store
from distnn_kernels.cpu.memory import empty
from distnn_kernels.cpu.transpose import copy_block
from distnn_kernels.layout import ceil_div
from distnn_kernels.windows import Window

# run(target, source, weight, bias) fills `target`. Images are dense and channels-last, and the rest contiguous.
Convolver = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray | None], None]
# run(x, gradient) gives the weight's gradient, contiguous but of any shape.
Correlator = Callable[[np.ndarray, np.ndarray], np.ndarray]

_BAND = 16


class Task(NamedTuple):
    """A source of `channels` a group gives a target of `filters` a group. No size is zero."""

    windows: tuple[Window, ...]
    transposed: bool
    batch: int
    groups: int
    channels: int
    filters: int
    dtype: np.dtype

    @property
    def source_space(self) -> list[int]:
        return [window.outputs if self.transposed else window.inputs for window in self.windows]

    @property
    def target_space(self) -> list[int]:
        return [window.inputs if self.transposed else window.outputs for window in self.windows]

    @property
    def source_image(self) -> int:
        return prod(self.source_space) * self.groups * self.channels

    @property
    def target_image(self) -> int:
        return prod(self.target_space) * self.groups * self.filters

    @property
    def taps(self) -> int:
        return prod(window.taps for window in self.windows)

    @property
    def meetings(self) -> int:
        """How many times, over the batch, a tap meets a pixel that is not padding."""
        return self.batch * prod(sum(map(len, map(w.outputs_of, range(w.taps)))) for w in self.windows)

    def matrices(self, weight: np.ndarray) -> np.ndarray:
        """A view of shape (groups, taps, channels, filters), in which sources rise with the taps."""
        if self.transposed:
            return weight.reshape(self.groups, self.channels, self.filters, -1)[..., ::-1].transpose(0, 3, 1, 2)
        return weight.reshape(self.groups, self.filters, self.channels, -1).transpose(0, 3, 2, 1)


@kernel
def _pack(start: int, stop: int, target: Pointer, source: Pointer, plan: Longs) -> None:
    """An item is a band of the sheets of one panel of one group."""
    panels, sheets, rows, columns, width = plan[0], plan[1], plan[2], plan[3], plan[4]
    source_group, source_sheet, source_row, source_column = plan[5], plan[6], plan[7], plan[8]
    first_row, target_sheet, target_row = plan[9], plan[10], plan[11]
    for item in range(start, stop):
        packed, band = divmod(item, (sheets + _BAND - 1) // _BAND)
        group, panel = divmod(packed, panels)
        count = min(width, columns - panel * width)
        for sheet in range(band * _BAND, min(sheets, (band + 1) * _BAND)):
            out = target + (packed * sheets * rows * width + first_row + sheet * target_sheet)
            for column in range(count // LANES * LANES, width, LANES):
                for row in range(rows):
                    store(out + (row * target_row + column), splat(out, 0), width - column)
            corner = source + (group * source_group + sheet * source_sheet + panel * width * source_column)
            if rows < LANES:  # too short a run for the processor to see the next one coming
                for column in range(count):
                    prefetch(corner + (2 * source_sheet + column * source_column))
                for row in range(rows):
                    for column in range(0, count, LANES):
                        prefetch(out + (2 * target_sheet + row * target_row + column))
            copy_block(out, target_row, corner, source_row, source_column, rows, count)


def _packer(
    task: Task, width: int, sheets: int, rows: int, source_steps: list[int], target_steps: list[int]
) -> Callable[[np.ndarray], np.ndarray]:
    panels, dtype = ceil_div(task.filters, width), task.dtype
    plan = np.array([panels, sheets, rows, task.filters, width, *source_steps, *target_steps], np.int64)
    run, items = _pack[dtype], task.groups * panels * ceil_div(sheets, _BAND)
    size = task.groups * panels * sheets * rows * width

    def pack(source: np.ndarray) -> np.ndarray:
        packed = empty((size,), dtype)
        run(items, size // 2, packed, source, plan)
        return packed

    return pack


def weight_packer(task: Task, width: int, taps_first: bool = True) -> Callable[[np.ndarray], np.ndarray]:
    """Packs `task.matrices(weight)` as (groups, panels, taps, channels, width), padded with zeros.

    Unless `taps_first`, the taps and the channels change places.
    """
    taps, channels, filters = task.taps, task.channels, task.filters
    group, (tap, sheet) = channels * filters * taps, (channels * width, width) if taps_first else (width, taps * width)
    channel, column = (filters * taps, taps) if task.transposed else (taps, channels * taps)
    if taps == 1 or not (taps_first or task.transposed):  # a plain matrix, best moved in whole squares
        step = channels if channels % _BAND else _BAND
        source_steps = [group, step * channel, channel // taps, column]
        return _packer(task, width, channels // step, step * taps, source_steps, [0, step * taps * width, width])
    target_steps = [(taps - 1) * tap, sheet, -tap] if task.transposed else [0, sheet, tap]
    return _packer(task, width, channels, taps, [group, channel, 1, column], target_steps)
