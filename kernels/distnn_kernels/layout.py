"""How arrays lie in memory."""

from collections.abc import Sequence

import numpy as np


def dense_strides(shape: Sequence[int], order: Sequence[int], itemsize: int) -> tuple[int, ...]:
    """Strides of an array without gaps whose axes run from slowest to fastest in `order`."""
    strides, step = [0] * len(shape), itemsize
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def axis_order(shape: Sequence[int], all_strides: Sequence[Sequence[int]]) -> list[int]:
    """Axes from slowest to fastest. For each pair, the first array that tells them apart decides."""

    def is_slower(axis: int, other: int) -> bool | None:
        if shape[axis] > 1 and shape[other] > 1:
            for strides in all_strides:
                if strides[axis] and strides[other] and abs(strides[axis]) != abs(strides[other]):
                    return abs(strides[axis]) > abs(strides[other])
        return None

    order: list[int] = []
    for axis in range(len(shape)):
        place = len(order)
        for earlier in reversed(range(len(order))):
            verdict = is_slower(axis, order[earlier])
            if verdict is False:
                break
            place = earlier if verdict else place
        order.insert(place, axis)
    return order


def broadcast_strides(array: np.ndarray, shape: Sequence[int]) -> tuple[int, ...]:
    own = [0 if size == 1 else stride for size, stride in zip(array.shape, array.strides)]
    return (0,) * (len(shape) - array.ndim) + tuple(own)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def is_dense(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    """Whether the elements fill a block of memory, in any order, without gaps or repeats."""
    wanted = dense_strides(shape, axis_order(shape, [strides]), itemsize)
    return all(size == 1 or own == stride for size, own, stride in zip(shape, strides, wanted))
