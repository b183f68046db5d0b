"""The base of all schedulers."""

import math
import types
import warnings
from collections.abc import Iterable
from typing import Any

from distnn.autograd import no_grad
from distnn.core.tensor import Tensor
from distnn.optim.optimizer import Group, Optimizer


def checked(optimizer: Any) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"{type(optimizer).__name__} is not an Optimizer")
    return optimizer


def _snapshot(value: Any) -> Any:
    """A rate may be a tensor, which then changes in place."""
    return value.clone() if isinstance(value, Tensor) else value


def values_of(optimizer: Optimizer, name: str) -> list[Any]:
    return [_snapshot(group[name]) for group in optimizer.param_groups]


def set_rates(optimizer: Optimizer, rates: Iterable[Any]) -> None:
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        if isinstance(group["lr"], Tensor):
            with no_grad():
                group["lr"].fill_(float(rate))
        else:
            group["lr"] = rate


def for_each_group(optimizer: Optimizer, name: str, value: Any) -> list[Any]:
    """An argument that is either one value for all groups or a list of theirs."""
    count = len(checked(optimizer).param_groups)
    values = value if isinstance(value, list | tuple) else [value] * count
    if len(values) != count:
        raise ValueError(f"{name} has {len(values)} values, but the optimizer has {count} parameter groups")
    return list(map(_snapshot, values))


def check_choice(name: str, value: Any, *choices: str) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, but got {value!r}")


def check_count(name: str, value: Any, least: int = 1) -> None:
    if not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, but got {value!r}")


def anneal(strategy: str, start: Any, end: Any, progress: float) -> Any:
    """From `start` to `end`, as progress goes from 0 to 1: along half a cosine wave ("cos"), or straight."""
    if strategy == "cos":
        return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2
    return start + (end - start) * progress


def state_of_callable(function: Any) -> dict[str, Any] | None:
    """A callable object's attributes are saved; a function is not."""
    return None if function is None or isinstance(function, types.FunctionType) else dict(vars(function))


def restore_callable(function: Any, state: dict[str, Any] | None) -> None:
    if state is not None:
        vars(function).update(state)


class LRScheduler:
    """Sets each group's "lr" at every `step`, and once when made. Subclasses define `get_lr`."""

    _get_lr_called_within_step = False
    _is_initial = False  # during the step that the constructor takes
    _last_lr: list[Any]

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self.optimizer = checked(optimizer)
        for number, group in enumerate(optimizer.param_groups):
            if last_epoch == -1:
                group.setdefault("initial_lr", _snapshot(group["lr"]))
            elif "initial_lr" not in group:
                raise KeyError(
                    f"param_groups[{number}] has no 'initial_lr': load the optimizer's state before resuming a "
                    f"scheduler from last_epoch={last_epoch}"
                )
        self.base_lrs = values_of(optimizer, "initial_lr")
        self.last_epoch = last_epoch
        self._initial_step()

    def _initial_step(self) -> None:
        self._step_count, self._is_initial = 0, True
        self.step()
        self._is_initial = False

    def get_last_lr(self) -> list[Any]:
        """The rates that this scheduler last set."""
        return self._last_lr

    def get_lr(self) -> list[Any]:
        """The rates for `last_epoch`. `step` calls this; it may build on the groups' present rates."""
        if not self._get_lr_called_within_step:
            warnings.warn("get_lr() is for step(); get_last_lr() gives the rates in use", stacklevel=2)
        return [self._rate(number, group) for number, group in enumerate(self.optimizer.param_groups)]

    def _rate(self, number: int, group: Group) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define get_lr()")

    def step(self, epoch: Any = None) -> None:
        """Move on by one epoch, or jump to `epoch`."""
        if self._step_count == 1 and not self.optimizer._opt_called:
            warnings.warn("lr_scheduler.step() came before optimizer.step(), so the first rate is unused", stacklevel=2)
        self._step_count += 1
        self._update_lr(epoch)

    def _update_lr(self, epoch: Any = None) -> None:
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self._get_lr_called_within_step = True
        try:
            rates = self.get_lr if epoch is None else getattr(self, "_get_closed_form_lr", self.get_lr)
            set_rates(self.optimizer, rates())
        finally:
            self._get_lr_called_within_step = False
        self._last_lr = values_of(self.optimizer, "lr")

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "optimizer"}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The rates in use belong to the optimizer's state, which is loaded separately."""
        vars(self).update(state_dict)
