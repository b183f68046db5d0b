"""What an op does under `autocast`: run in the half dtype, in float32, or (undecorated) in its inputs' own."""

import functools
from collections.abc import Callable
from typing import Any

from distnn.autograd.modes import mode
from distnn.core import dtypes
from distnn.core.binding import Function
from distnn.core.nesting import map_tensors
from distnn.core.tensor import Tensor

_ELIGIBLE = (dtypes.float16, dtypes.bfloat16, dtypes.float32)


def call_cast(function: Callable[..., Any], args: Any, kwargs: Any, dtype: dtypes.dtype | None = None) -> Any:
    """Call with autocast off, and with tensors cast to `dtype`, by default their device's half dtype."""
    halves = mode.autocast

    def cast(tensor: Tensor) -> Tensor:
        half = halves.get(tensor._device.type)
        return tensor.to(dtype or half) if half and tensor.dtype in _ELIGIBLE else tensor

    mode.autocast = None
    try:
        return function(*map_tensors(cast, args), **map_tensors(cast, kwargs))
    finally:
        mode.autocast = halves


def _policy(dtype: dtypes.dtype | None) -> Callable[[Function], Function]:
    def decorate(function: Any) -> Any:
        @functools.wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            return call_cast(function, args, kwargs, dtype) if mode.autocast else function(*args, **kwargs)

        return run

    return decorate


autocasts_to_half = _policy(None)
autocasts_to_float32 = _policy(dtypes.float32)
