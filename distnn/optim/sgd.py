"""Stochastic gradient descent, plain and averaged."""

import functools
from typing import Any

from distnn.core.tensor import Tensor
from distnn.optim.one_pass import (
    OnePassOptimizer,
    Rule,
    State,
    check_at_least_zero,
    count_step,
    host_scalar,
    settings_of,
    with_decay,
)
from distnn.optim.optimizer import Group, Params
from distnn_kernels.formula import Formula, where


def _plain(grad: Any, lr: Any, param: Any) -> Any:
    return param - lr * grad


@functools.cache
def _with_momentum(nesterov: bool) -> Formula:
    def sgd(grad: Any, lr: Any, momentum: Any, share: Any, param: Any, velocity: Any) -> Any:
        velocity = momentum * velocity + share * grad
        return param - lr * (grad + momentum * velocity if nesterov else velocity), velocity

    return sgd


class SGD(OnePassOptimizer):
    """Steps against the gradient or, with `momentum`, against a decaying sum of gradients."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        check_at_least_zero(momentum=momentum)
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError(
                f"Nesterov momentum requires a momentum and zero dampening, but got {momentum=}, {dampening=}"
            )
        super().__init__(params, settings_of(locals()))

    def _step_group(self, group: Group, params: list[Tensor]) -> None:
        if group["momentum"] != 0:
            super()._step_group(group, params)
        else:  # no state at all
            self._update(group, with_decay(group, _plain, group["lr"]), params, [])

    def _buffer_names(self, group: Group) -> list[str]:
        return ["momentum_buffer"] if group["momentum"] != 0 else []

    def _ignores_zero_gradients(self, group: Group) -> bool:
        return group["momentum"] == 0 and group["weight_decay"] == 0

    def _tick(self, group: Group, state: State) -> bool:
        return "momentum_buffer" in state

    def _rule(self, group: Group, has_moved: bool) -> Rule:
        share = 1 - group["dampening"] if has_moved else 1  # the first gradient is not dampened
        return with_decay(group, _with_momentum(group["nesterov"]), group["lr"], group["momentum"], share)


def _averaged(grad: Any, shrink: Any, rate: Any, share: Any, param: Any, average: Any) -> Any:
    param = param * shrink - rate * grad
    return param, where(share == 1, param, average + (param - average) * share)


class ASGD(OnePassOptimizer):
    """SGD with a falling rate. From step `t0` on, `state["ax"]` averages the parameter's values."""

    _host_scalars = ("step", "eta", "mu")

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        super().__init__(params, settings_of(locals()))

    def _buffer_names(self, group: Group) -> list[str]:
        return ["ax"]

    def _tick(self, group: Group, state: State) -> tuple[float, float]:
        step, lr = count_step(state), float(group["lr"])
        if "eta" not in state:
            state.update(eta=host_scalar(lr), mu=host_scalar(1))
        rate, share = state["eta"]._array, state["mu"]._array
        clock = rate.item(), share.item()
        rate[()], share[()] = lr / (1 + group["lambd"] * lr * step) ** group["alpha"], 1 / max(1, step - group["t0"])
        return clock

    def _rule(self, group: Group, clock: tuple[float, float]) -> Rule:
        rate, share = clock
        return with_decay(group, _averaged, 1 - group["lambd"] * rate, rate, share)
