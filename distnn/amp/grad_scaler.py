"""Loss scaling, which keeps small float16 gradients from rounding to zero."""

import math
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from distnn.core import devices, dtypes
from distnn.core.placement import is_spread, over_ranks
from distnn.core.tensor import Tensor
from distnn.ops.creation import full
from distnn.ops.tensor_lists import gradients_of, scale_each, sum_of_squares

if TYPE_CHECKING:
    from distnn.optim import Optimizer

_SAVED = {  # the keys of `state_dict`, and their attributes
    "scale": "_scale",
    "growth_factor": "_growth_factor",
    "backoff_factor": "_backoff_factor",
    "growth_interval": "_growth_interval",
    "_growth_tracker": "_growth_tracker",
}


def _as_float32(number: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(number))


def _gradients_size(params: list[Tensor]) -> float:
    return sum_of_squares(gradients_of(params))


class GradScaler:
    """`scale(loss).backward()`, `step(optimizer)`, then `update()`.

    A step whose gradients overflowed is skipped, and the scale is multiplied by `backoff_factor`. After
    `growth_interval` good steps in a row it is multiplied by `growth_factor`. A disabled scaler changes nothing.
    """

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if enabled and devices.device(device).kernels is None:
            warnings.warn(f"GradScaler is disabled, because device '{device}' is not available", stacklevel=2)
            enabled = False
        if enabled and not (growth_factor > 1 and backoff_factor < 1):
            raise AssertionError(
                f"growth_factor must be above 1 and backoff_factor below 1, but got {growth_factor}, {backoff_factor}"
            )
        self._enabled, self._scale, self._has_scaled = enabled, _as_float32(init_scale), False
        self._growth_factor, self._backoff_factor = growth_factor, backoff_factor
        self._growth_interval, self._growth_tracker = growth_interval, 0
        # Since the last update, by the optimizer's id:
        self._overflowed: dict[int, bool] = {}  # has an entry once its gradients are unscaled
        self._stepped: set[int] = set()

    def scale(self, outputs: Any) -> Any:
        """A tensor, or an iterable of them, times the scale."""
        if not self._enabled:
            return outputs
        self._has_scaled = True
        if isinstance(outputs, Tensor):
            return outputs * full((), self._scale, dtype=dtypes.float32, device=outputs.device)
        if not isinstance(outputs, Iterable) or isinstance(outputs, str):
            raise ValueError(f"outputs must be a Tensor or an iterable of Tensors, not {type(outputs).__name__}")
        scaled = map(self.scale, outputs)
        return type(outputs)(scaled) if isinstance(outputs, list | tuple) else scaled

    def unscale_(self, optimizer: "Optimizer") -> None:
        """Divide the gradients by the scale now, for example to clip them. Otherwise `step` does."""
        if not self._enabled:
            return
        if id(optimizer) in self._overflowed:
            earlier = "step()" if id(optimizer) in self._stepped else "unscale_()"
            raise RuntimeError(f"{earlier} has already been called on this optimizer since the last update()")
        params = [param for group in optimizer.param_groups for param in group["params"]]
        grads, spread = gradients_of(dict.fromkeys(params)), is_spread(params)
        if not self._has_scaled and not spread:  # in a pipeline, only the last stage sees the loss
            raise AssertionError("the gradients cannot be unscaled, because scaler.scale(loss) was never called")
        if any(grad.dtype is dtypes.float16 for grad in grads):
            raise ValueError("Attempting to unscale FP16 gradients. Keep the parameters in float32 and use autocast.")
        scale_each(grads, 1 / self._scale if self._scale else math.inf)
        size = over_ranks(params, _gradients_size, "sum") if spread else sum_of_squares(grads)
        self._overflowed[id(optimizer)] = not math.isfinite(size)

    def step(self, optimizer: "Optimizer", *args: Any, **kwargs: Any) -> Any:
        """`optimizer.step(*args, **kwargs)` on the unscaled gradients, unless one of them is infinite or NaN."""
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if "closure" in kwargs:
            raise RuntimeError("an enabled GradScaler cannot step with a closure")
        if id(optimizer) in self._stepped:
            raise RuntimeError("step() has already been called on this optimizer since the last update()")
        if id(optimizer) not in self._overflowed:
            self.unscale_(optimizer)
        self._stepped.add(id(optimizer))
        return None if self._overflowed[id(optimizer)] else optimizer.step(*args, **kwargs)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Adjust or set the scale, once all optimizers have stepped."""
        if not self._enabled:
            return
        if new_scale is not None:
            self._scale = _as_float32(float(new_scale))
        elif not self._overflowed:
            raise AssertionError("update() needs a step() or an unscale_() since the last update()")
        elif any(self._overflowed.values()):
            self._scale, self._growth_tracker = _as_float32(self._scale * self._backoff_factor), 0
        else:
            self._growth_tracker += 1
            if self._growth_tracker >= self._growth_interval:
                grown = _as_float32(self._scale * self._growth_factor)
                self._scale, self._growth_tracker = grown if math.isfinite(grown) else self._scale, 0
        self._overflowed, self._stepped = {}, set()

    def is_enabled(self) -> bool:
        return self._enabled

    def get_scale(self) -> float:
        return self._scale if self._enabled else 1.0

    def get_growth_factor(self) -> float:
        return self._growth_factor

    def set_growth_factor(self, new_factor: float) -> None:
        self._growth_factor = new_factor

    def get_backoff_factor(self) -> float:
        return self._backoff_factor

    def set_backoff_factor(self, new_factor: float) -> None:
        self._backoff_factor = new_factor

    def get_growth_interval(self) -> int:
        return self._growth_interval

    def set_growth_interval(self, new_interval: int) -> None:
        self._growth_interval = new_interval

    def state_dict(self) -> dict[str, Any]:
        return {key: getattr(self, name) for key, name in _SAVED.items() if self._enabled}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self._enabled:
            return
        if not state_dict:
            raise RuntimeError("the state dict is empty, so it probably comes from a disabled GradScaler")
        vars(self).update({name: state_dict[key] for key, name in _SAVED.items()})
