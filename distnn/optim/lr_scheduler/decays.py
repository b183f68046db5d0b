"""Schedules that scale the rates. Most build on the present rate, so that they combine with other changes to it."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from distnn.optim.lr_scheduler.base import LRScheduler, anneal, for_each_group, restore_callable, state_of_callable
from distnn.optim.optimizer import Group, Optimizer

Factor = Callable[[int], float]


class _FromFunctions(LRScheduler):
    def __init__(self, optimizer: Optimizer, lr_lambda: Factor | list[Factor], last_epoch: int = -1) -> None:
        self.lr_lambdas = for_each_group(optimizer, "lr_lambda", lr_lambda)
        if not all(map(callable, self.lr_lambdas)):
            raise TypeError(f"lr_lambda should be a function or a list of them, but got {lr_lambda!r}")
        super().__init__(optimizer, last_epoch)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"lr_lambdas": list(map(state_of_callable, self.lr_lambdas))}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for function, state in zip(self.lr_lambdas, state_dict["lr_lambdas"], strict=True):
            restore_callable(function, state)
        super().load_state_dict(state_dict | {"lr_lambdas": self.lr_lambdas})


class LambdaLR(_FromFunctions):
    """The initial rate times `lr_lambda(epoch)`."""

    def _rate(self, number: int, group: Group) -> Any:
        return self.base_lrs[number] * self.lr_lambdas[number](self.last_epoch)


class MultiplicativeLR(_FromFunctions):
    """The previous rate times `lr_lambda(epoch)`."""

    def _rate(self, number: int, group: Group) -> Any:
        return group["lr"] * (1 if self._is_initial else self.lr_lambdas[number](self.last_epoch))


class _Scaling(LRScheduler):
    """The rate at an epoch is the initial rate times `_factor(epoch)`."""

    def _factor(self, epoch: float) -> float:
        raise NotImplementedError

    def _change(self, epoch: int) -> float:
        """What the rate is multiplied by on reaching this epoch."""
        raise NotImplementedError

    def _rate(self, number: int, group: Group) -> Any:
        return group["lr"] * self._change(self.last_epoch)

    def _get_closed_form_lr(self) -> list[Any]:
        return [rate * self._factor(self.last_epoch) for rate in self.base_lrs]


class StepLR(_Scaling):
    """Multiplies the rate by `gamma` every `step_size` epochs."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: float) -> float:
        return self.gamma ** (epoch // self.step_size)

    def _change(self, epoch: int) -> float:
        return self.gamma if epoch and epoch % self.step_size == 0 else 1


class MultiStepLR(_Scaling):
    """Multiplies the rate by `gamma` at each milestone."""

    def __init__(
        self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.milestones, self.gamma = Counter(milestones), gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: float) -> float:
        return self.gamma ** sum(count for milestone, count in self.milestones.items() if milestone <= epoch)

    def _change(self, epoch: int) -> float:
        return self.gamma ** self.milestones.get(epoch, 0)


class ExponentialLR(_Scaling):
    """Multiplies the rate by `gamma` every epoch."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: float) -> float:
        return self.gamma**epoch

    def _change(self, epoch: int) -> float:
        return 1 if self._is_initial else self.gamma


class ConstantLR(_Scaling):
    """Scales the rate by `factor` for the first `total_iters` epochs."""

    def __init__(self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5, last_epoch: int = -1) -> None:
        if not 0 <= factor <= 1:
            raise ValueError(f"factor must be in [0, 1], but got {factor}")
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: float) -> float:
        return self.factor if epoch < self.total_iters else 1

    def _change(self, epoch: int) -> float:
        return self.factor if epoch == 0 else 1 / self.factor if epoch == self.total_iters else 1


class _Ramp(_Scaling):
    """The factor changes until `total_iters`, and then stays."""

    total_iters: int

    def _progress(self, epoch: float) -> float:
        return min(epoch, self.total_iters) / self.total_iters

    def _change(self, epoch: int) -> float:
        return 1 if self._is_initial or epoch > self.total_iters else self._factor(epoch) / self._factor(epoch - 1)


class LinearLR(_Ramp):
    """Scales the rate by a factor that goes from `start_factor` to `end_factor` in `total_iters` epochs."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not (0 < start_factor <= 1 and 0 <= end_factor <= 1):
            raise ValueError(
                f"start_factor must be in (0, 1] and end_factor in [0, 1]: got {start_factor}, {end_factor}"
            )
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: float) -> float:
        return anneal("linear", self.start_factor, self.end_factor, self._progress(epoch))

    def _change(self, epoch: int) -> float:
        return self.start_factor if epoch == 0 else super()._change(epoch)


class PolynomialLR(_Ramp):
    """Scales the rate by `(1 - epoch / total_iters) ** power`, down to zero."""

    def __init__(self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1) -> None:
        self.total_iters, self.power = total_iters, power
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: float) -> float:
        return (1 - self._progress(epoch)) ** self.power


class CosineAnnealingLR(LRScheduler):
    """Follows a cosine wave, which first reaches `eta_min` at epoch `T_max`."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def _height(self, epoch: float) -> float:
        return (1 + math.cos(math.pi * epoch / self.T_max)) / 2

    def _rate(self, number: int, group: Group) -> Any:
        rate, epoch = group["lr"], self.last_epoch
        if self._is_initial:
            return rate
        if (epoch - 1) % (2 * self.T_max) == self.T_max:  # leaving a trough, where there is no height to scale
            return rate + (self.base_lrs[number] - self.eta_min) * self._height(epoch)
        return self.eta_min + (rate - self.eta_min) * self._height(epoch) / self._height(epoch - 1)

    def _get_closed_form_lr(self) -> list[Any]:
        return [self.eta_min + (rate - self.eta_min) * self._height(self.last_epoch) for rate in self.base_lrs]
