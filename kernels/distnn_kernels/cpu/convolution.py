"""Convolution in any number of dimensions, and its two gradients. Images come out channels-last.

Each method estimates its cost for a task. The cheapest plans for it once, and the plan is kept.
"""

import functools
from collections.abc import Callable
from math import gcd, prod
from typing import Any

import numpy as np

from distnn_kernels.cpu import convolution_direct as direct
from distnn_kernels.cpu import convolution_lanes as lanes
from distnn_kernels.cpu import winograd
from distnn_kernels.cpu.channels import channels_last, empty_channels_last
from distnn_kernels.cpu.convolution_task import Convolver, Correlator, Task
from distnn_kernels.cpu.jit import LANES
from distnn_kernels.cpu.jit.threads import get_num_threads
from distnn_kernels.cpu.jit.values import INT64
from distnn_kernels.cpu.mapping import contiguous, copy, copy_into
from distnn_kernels.cpu.memory import zeros
from distnn_kernels.cpu.precision import NATIVE_FLOATS, widened
from distnn_kernels.windows import Window

__all__ = ["convolve", "convolve_transposed", "correlate"]

Shape = tuple[int, ...]
Windows = tuple[Window, ...]
Methods = dict[str, tuple[Callable[[Task], float], Callable[[Task, int], Any]]]


def _swapped(task: Task) -> Task:
    windows = tuple(window.reversed() for window in task.windows)
    return task._replace(windows=windows, channels=task.filters, filters=task.channels)


def _swapped_cost(task: Task) -> float:
    if any(window.stride > 1 or window.padding >= window.reach for window in task.windows):
        return np.inf
    return 1.2 * direct.cost(_swapped(task)) + 10_000


def _swapped_correlator(task: Task, threads: int) -> Correlator:
    """For few filters. With stride one, the input and the output's gradient can change places."""
    run, shape = direct.correlator(_swapped(task), threads), (task.groups, task.channels, task.filters, task.taps)
    return lambda x, gradient: copy(run(gradient, x).reshape(shape)[..., ::-1].swapaxes(1, 2))


def _merged(task: Task) -> tuple[int, Task]:
    """(how many narrow groups make one that fills a vector, the task with such groups)"""
    count = gcd(task.groups, max(1, LANES // max(task.channels, task.filters)))
    return count, task._replace(
        groups=task.groups // count, channels=task.channels * count, filters=task.filters * count
    )


def _merged_cost(task: Task) -> float:
    count, wide = _merged(task)
    return winograd.cost(wide) + 20_000 if count > 1 else np.inf


def _diagonal(weight: np.ndarray, task: Task, count: int) -> np.ndarray:
    """The blocks of a merged weight that belong to the narrow groups, as a view."""
    rows = task.channels if task.transposed else task.filters
    return np.einsum("gifix->gifx", weight.reshape(task.groups // count, count, rows, count, -1))


def _merged_convolver(task: Task, threads: int) -> Convolver:
    """Winograd saves more than the zeros between merged groups cost."""
    count, wide = _merged(task)
    apply = winograd.convolver(wide, threads)

    def run(target: np.ndarray, source: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> None:
        merged = zeros((count * weight.size,), task.dtype)
        blocks = _diagonal(merged, task, count)
        copy_into(blocks, weight.reshape(blocks.shape))
        apply(target, source, merged, bias)

    return run


def _merged_correlator(task: Task, threads: int) -> Correlator:
    count, wide = _merged(task)
    run = winograd.correlator(wide, threads)
    return lambda x, gradient: copy(_diagonal(run(x, gradient), task, count))


CONVOLVERS: Methods = {
    "direct": (direct.cost, direct.convolver),
    "lanes": (lanes.cost, lanes.convolver),
    "merged": (_merged_cost, _merged_convolver),
    "tapwise": (lanes.tapwise_cost, lanes.tapwise_convolver),
    "winograd": (winograd.cost, winograd.convolver),
}
CORRELATORS: Methods = {
    "direct": (direct.cost, direct.correlator),
    "lanes": (lanes.cost, lanes.correlator),
    "merged": (_merged_cost, _merged_correlator),
    "swapped": (_swapped_cost, _swapped_correlator),
    "winograd": (winograd.cost, winograd.correlator),
}


def _cheapest(methods: Methods, task: Task, threads: int) -> Any:
    _, plan = min(methods.values(), key=lambda method: method[0](task))
    return plan(task, threads)


def _only_bias(target: np.ndarray, source: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> None:
    copy_into(np.moveaxis(target, 1, -1), 0 if bias is None else bias)


@functools.lru_cache(512)
def _convolver(
    source: Shape, weight: Shape, windows: Windows, groups: int, transposed: bool, dtype: np.dtype, threads: int
) -> tuple[Shape, Convolver]:
    filters = weight[1] if transposed else weight[0] // groups
    task = Task(windows, transposed, source[0], groups, source[1] // groups, filters, dtype)
    shape = (task.batch, groups * filters, *task.target_space)
    return shape, _cheapest(CONVOLVERS, task, threads) if prod(source) and prod(shape) else _only_bias


@functools.lru_cache(512)
def _correlator(
    x: Shape, filters: int, windows: Windows, groups: int, dtype: np.dtype, threads: int
) -> tuple[Shape, Correlator]:
    task = Task(windows, False, x[0], groups, x[1] // groups, filters // groups, dtype)
    shape = (filters, task.channels, *[window.taps for window in windows])
    if prod(x) and task.target_image:
        return shape, _cheapest(CORRELATORS, task, threads)
    return shape, lambda x, gradient: zeros(shape, dtype)


@widened
def convolve(
    x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None, windows: Windows, groups: int, transposed: bool = False
) -> np.ndarray:
    dtype = x.dtype
    if dtype not in NATIVE_FLOATS and dtype != INT64:
        wide = [None if operand is None else copy(operand, INT64) for operand in (x, weight, bias)]
        return copy(convolve(*wide, windows, groups, transposed), dtype)
    shape, run = _convolver(x.shape, weight.shape, windows, groups, transposed, dtype, get_num_threads())
    target = empty_channels_last(shape, dtype)
    run(target, channels_last(x), contiguous(weight), None if bias is None else contiguous(bias))
    return target


def convolve_transposed(
    x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None, windows: Windows, groups: int
) -> np.ndarray:
    """The gradient of `convolve` for its input, where `x` is that of its output."""
    return convolve(x, weight, bias, windows, groups, True)


@widened
def correlate(x: np.ndarray, gradient: np.ndarray, windows: Windows, groups: int) -> np.ndarray:
    """The gradient of `convolve` for its weight."""
    shape, run = _correlator(x.shape, gradient.shape[1], windows, groups, x.dtype, get_num_threads())
    return run(channels_last(x), channels_last(gradient)).reshape(shape)
