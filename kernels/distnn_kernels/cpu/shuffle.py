"""Random permutations."""

import numpy as np

from distnn_kernels.cpu.jit import Longs, kernel


@kernel
def _swap(start: int, stop: int, order: Longs, draws: Longs, count: int) -> None:
    for place in range(count - 1):
        other = place + draws[place] % (count - place)
        order[place], order[other] = order[other], order[place]


def permutation(count: int, draws: np.ndarray) -> np.ndarray:
    """The Fisher-Yates shuffle of range(count), given count - 1 non-negative random integers."""
    order = np.arange(count, dtype=np.int64)
    _swap["int64"](1, 0, order, np.ascontiguousarray(draws, np.int64), min(count, len(draws) + 1))
    return order
