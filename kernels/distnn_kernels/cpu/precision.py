"""Half types have no arithmetic of their own: they widen to float32 once and round once."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from distnn_kernels.cpu.jit.memory_access import BFLOAT16, FLOAT16
from distnn_kernels.cpu.jit.values import FLOAT32, FLOAT64
from distnn_kernels.cpu.mapping import copy

NATIVE_FLOATS = frozenset([FLOAT32, FLOAT64])
HALVES = frozenset([FLOAT16, BFLOAT16])


def widened(function: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    """Serve half types, as judged by the first argument, with a function for float32."""

    @functools.wraps(function)
    def run(first: np.ndarray, *others: Any) -> np.ndarray:
        dtype = first.dtype
        if dtype not in HALVES:
            return function(first, *others)
        wide = [copy(x, FLOAT32) if type(x) is np.ndarray and x.dtype == dtype else x for x in (first, *others)]
        result = function(*wide)
        return copy(result, dtype) if result.dtype == FLOAT32 else result

    return run
