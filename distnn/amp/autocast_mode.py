"""Regions in which products and convolutions run in a half dtype, and losses in float32."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable
from typing import Any

from distnn.autograd.modes import mode
from distnn.core import devices, dtypes
from distnn.ops.autocasting import call_cast


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    return device_type in (mode.autocast or ())


def get_autocast_dtype(device_type: str) -> dtypes.dtype:
    return (mode.autocast or {}).get(device_type) or (dtypes.bfloat16 if device_type == "cpu" else dtypes.float16)


class autocast(contextlib.ContextDecorator):
    """A context manager or a decorator. Casts are never cached, so `cache_enabled` changes nothing."""

    def __init__(
        self,
        device_type: str,
        dtype: dtypes.dtype | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        if not isinstance(device_type, str):
            raise ValueError(f"Expected `device_type` of type `str`, got: `{type(device_type)}`")
        device = devices.device(device_type)
        self.device, self.fast_dtype = device.type, dtype or get_autocast_dtype(device.type)
        if enabled and (device.kernels is None or self.fast_dtype not in (dtypes.float16, dtypes.bfloat16)):
            reason = f"{device_type} is not available" if device.kernels is None else f"{dtype} is not a half dtype"
            warnings.warn(f"Disabling autocast: {reason}.", stacklevel=2)
            enabled = False
        self._enabled = enabled
        self._previous: tuple[Any, ...] = ()

    def _recreate_cm(self) -> "autocast":
        return copy.copy(self)  # a decorated function may run on several threads at once

    def __enter__(self) -> "autocast":
        self._previous += (mode.autocast,)
        others = {device: dtype for device, dtype in (mode.autocast or {}).items() if device != self.device}
        mode.autocast = others | {self.device: self.fast_dtype} if self._enabled else others
        return self

    def __exit__(self, *exception: object) -> None:
        mode.autocast, self._previous = self._previous[-1], self._previous[:-1]


def custom_fwd(
    fwd: Callable[..., Any] | None = None, *, device_type: str, cast_inputs: dtypes.dtype | None = None
) -> Any:
    """For a `Function.forward`: under autocast, run it on `cast_inputs` with autocast off, if that is given."""
    if fwd is None:
        return functools.partial(custom_fwd, device_type=device_type, cast_inputs=cast_inputs)

    @functools.wraps(fwd)
    def forward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        enabled = is_autocast_enabled(device_type)
        ctx._autocast = autocast(device_type, get_autocast_dtype(device_type), enabled and cast_inputs is None)
        return (
            call_cast(fwd, (ctx, *args), kwargs, cast_inputs) if enabled and cast_inputs else fwd(ctx, *args, **kwargs)
        )

    return forward


def custom_bwd(bwd: Callable[..., Any] | None = None, *, device_type: str) -> Any:
    """For a `Function.backward`: run it under the autocast setting that its `custom_fwd` ran under."""
    if bwd is None:
        return functools.partial(custom_bwd, device_type=device_type)

    @functools.wraps(bwd)
    def backward(ctx: Any, *grads: Any) -> Any:
        with ctx._autocast:
            return bwd(ctx, *grads)

    return backward
