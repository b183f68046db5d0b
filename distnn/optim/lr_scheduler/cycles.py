"""Schedules whose rates rise again."""

import math
from collections.abc import Callable
from typing import Any

from distnn.optim.lr_scheduler.base import (
    LRScheduler,
    anneal,
    check_choice,
    check_count,
    for_each_group,
    restore_callable,
    set_rates,
    state_of_callable,
)
from distnn.optim.optimizer import Group, Optimizer

PerGroup = float | list[float]


class CosineAnnealingWarmRestarts(LRScheduler):
    """Anneals to `eta_min` and starts again: first after `T_0` epochs, and each time `T_mult` times as slowly."""

    def __init__(
        self, optimizer: Optimizer, T_0: int, T_mult: int = 1, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        check_count("T_0", T_0)
        check_count("T_mult", T_mult)
        if not isinstance(eta_min, int | float):
            raise ValueError(f"eta_min must be a number, but got {eta_min!r}")
        self.T_0, self.T_mult, self.eta_min = T_0, T_mult, eta_min
        self.T_i = T_0  # the present cycle's length
        self.T_cur: float = last_epoch  # how far into it we are
        super().__init__(optimizer, last_epoch)

    def _rate(self, number: int, group: Group) -> Any:
        return anneal("cos", self.base_lrs[number], self.eta_min, self.T_cur / self.T_i)

    def step(self, epoch: float | None = None) -> None:
        """`epoch` may have a fraction, to move on after each batch."""
        if epoch is None and self.last_epoch >= 0:
            epoch, self.T_cur = self.last_epoch + 1, self.T_cur + 1
            if self.T_cur >= self.T_i:
                self.T_cur, self.T_i = self.T_cur % self.T_i, self.T_i * self.T_mult
        else:
            epoch = epoch or 0
            self._jump(epoch)
        self._update_lr(math.floor(epoch))

    def _jump(self, epoch: float) -> None:
        if epoch < 0:
            raise ValueError(f"Expected non-negative epoch, but got {epoch}")
        self.T_cur, self.T_i = epoch % self.T_0 if self.T_mult == 1 else epoch, self.T_0
        while self.T_cur >= self.T_i:
            self.T_cur, self.T_i = self.T_cur - self.T_i, self.T_i * self.T_mult


class _WithMomentum(LRScheduler):
    """Moves the momentum, or the first of `betas`, against the rate."""

    def _start_momentum(
        self, optimizer: Optimizer, base_momentum: PerGroup, max_momentum: PerGroup, last_epoch: int
    ) -> tuple[list[float], list[float]]:
        if "momentum" not in optimizer.defaults and "betas" not in optimizer.defaults:
            raise ValueError(f"cycle_momentum needs momentum or betas, which {type(optimizer).__name__} does not have")
        self.use_beta1 = "betas" in optimizer.defaults
        lows = for_each_group(optimizer, "base_momentum", base_momentum)
        highs = for_each_group(optimizer, "max_momentum", max_momentum)
        if last_epoch == -1:
            for group, low, high in zip(optimizer.param_groups, lows, highs):
                group.update(max_momentum=high, base_momentum=low)
        return lows, highs

    def _set_momentum(self, group: Group, momentum: float) -> None:
        if self.use_beta1:
            group["betas"] = (momentum, *group["betas"][1:])
        else:
            group["momentum"] = momentum


class CyclicLR(_WithMomentum):
    """Goes straight up from `base_lr` to `max_lr` and back, again and again. `mode` or `scale_fn` scales the height."""

    def __init__(
        self,
        optimizer: Optimizer,
        base_lr: PerGroup,
        max_lr: PerGroup,
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: str = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        cycle_momentum: bool = True,
        base_momentum: PerGroup = 0.8,
        max_momentum: PerGroup = 0.9,
        last_epoch: int = -1,
    ) -> None:
        if scale_fn is None:
            check_choice("mode", mode, "triangular", "triangular2", "exp_range")
            scale_mode = "iterations" if mode == "exp_range" else "cycle"
        base_lrs = for_each_group(optimizer, "base_lr", base_lr)
        self.max_lrs = for_each_group(optimizer, "max_lr", max_lr)
        self.total_size = float(step_size_up + (step_size_up if step_size_down is None else step_size_down))
        self.step_ratio = step_size_up / self.total_size
        self.mode, self.gamma, self._scale_fn_custom, self.scale_mode = mode, gamma, scale_fn, scale_mode
        self.cycle_momentum = cycle_momentum
        if cycle_momentum:
            bounds = self._start_momentum(optimizer, base_momentum, max_momentum, last_epoch)
            self.base_momentums, self.max_momentums = bounds
        if last_epoch == -1:
            set_rates(optimizer, base_lrs)
        super().__init__(optimizer, last_epoch)
        self.base_lrs = base_lrs

    def scale_fn(self, x: float) -> float:
        """The height of the wave in cycle `x`, counted from 1; or at step `x`, if `scale_mode` is "iterations"."""
        if self._scale_fn_custom is not None:
            return self._scale_fn_custom(x)
        return self.gamma**x if self.mode == "exp_range" else 0.5 ** (x - 1) if self.mode == "triangular2" else 1.0

    def _rate(self, number: int, group: Group) -> Any:
        finished, phase = divmod(self.last_epoch / self.total_size, 1)
        height = phase / self.step_ratio if phase <= self.step_ratio else (1 - phase) / (1 - self.step_ratio)
        height *= self.scale_fn(int(finished) + 1 if self.scale_mode == "cycle" else self.last_epoch)
        if self.cycle_momentum:
            self._set_momentum(group, anneal("linear", self.max_momentums[number], self.base_momentums[number], height))
        return anneal("linear", self.base_lrs[number], self.max_lrs[number], height)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"_scale_fn_custom": state_of_callable(self._scale_fn_custom)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        restore_callable(self._scale_fn_custom, state_dict["_scale_fn_custom"])
        super().load_state_dict(state_dict | {"_scale_fn_custom": self._scale_fn_custom})


def _phases(total_steps: int, pct_start: float, three_phase: bool) -> list[dict[str, Any]]:
    """Each phase's last step, and the names of the groups' settings that it runs between."""
    peak = float(pct_start * total_steps) - 1
    turns = [(peak, "max_lr", "base_momentum")]
    if three_phase:
        turns.append((2 * peak, "initial_lr", "max_momentum"))
    turns.append((total_steps - 1, "min_lr", "max_momentum"))
    phases, rate, momentum = [], "initial_lr", "max_momentum"
    for step, end_rate, end_momentum in turns:
        phases.append(
            {
                "end_step": step,
                "start_lr": rate,
                "end_lr": end_rate,
                "start_momentum": momentum,
                "end_momentum": end_momentum,
            }
        )
        rate, momentum = end_rate, end_momentum
    return phases


class OneCycleLR(_WithMomentum):
    """Rises to `max_lr` in the share `pct_start` of the steps, then falls to far below where it began."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: PerGroup,
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: PerGroup = 0.85,
        max_momentum: PerGroup = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        if total_steps is None:
            if epochs is None or steps_per_epoch is None:
                raise ValueError("OneCycleLR needs either total_steps, or both epochs and steps_per_epoch")
            check_count("epochs", epochs)
            check_count("steps_per_epoch", steps_per_epoch)
            total_steps = epochs * steps_per_epoch
        check_count("total_steps", total_steps)
        check_choice("anneal_strategy", anneal_strategy, "cos", "linear")
        if not 0 <= pct_start <= 1:
            raise ValueError(f"pct_start must be in [0, 1], but got {pct_start}")
        self.total_steps, self._anneal_func_type, self.cycle_momentum = total_steps, anneal_strategy, cycle_momentum
        self._schedule_phases = _phases(total_steps, pct_start, three_phase)
        peaks = for_each_group(optimizer, "max_lr", max_lr)
        if last_epoch == -1:
            for group, peak in zip(optimizer.param_groups, peaks):
                group.update(initial_lr=peak / div_factor, max_lr=peak, min_lr=peak / div_factor / final_div_factor)
        if cycle_momentum:
            self._start_momentum(optimizer, base_momentum, max_momentum, last_epoch)
        super().__init__(optimizer, last_epoch)

    def _rate(self, number: int, group: Group) -> Any:
        step, start = self.last_epoch, 0.0
        if step > self.total_steps:
            raise ValueError(f"Tried to step {step} times. The specified number of total steps is {self.total_steps}")
        for phase in self._schedule_phases:
            if step <= phase["end_step"] or phase is self._schedule_phases[-1]:
                break
            start = phase["end_step"]
        length = phase["end_step"] - start
        progress = (step - start) / length if length else 1

        def now(setting: str) -> Any:
            first, last = group[phase[f"start_{setting}"]], group[phase[f"end_{setting}"]]
            return anneal(self._anneal_func_type, first, last, progress)

        if self.cycle_momentum:
            self._set_momentum(group, now("momentum"))
        return now("lr")
