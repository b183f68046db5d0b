"""Stochastic gradient descent."""

import functools
from typing import Any

from distnn.core.tensor import Tensor
from distnn.ops.creation import zeros_like
from distnn.optim.one_pass import OnePassOptimizer, check_at_least_zero, implementation_flags, update
from distnn.optim.optimizer import Group, Params
from distnn_kernels.formula import Formula


@functools.cache
def _formula(maximize: bool, decays: bool, nesterov: bool) -> Formula:
    def sgd(grad: Any, lr: Any, decay: Any, momentum: Any, share: Any, param: Any, *velocity: Any) -> Any:
        grad = -grad if maximize else grad
        grad = grad + decay * param if decays else grad
        if not velocity:
            return param - lr * grad
        new_velocity = momentum * velocity[0] + share * grad
        return param - lr * (grad + momentum * new_velocity if nesterov else new_velocity), new_velocity

    return sgd


class SGD(OnePassOptimizer):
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
        check_at_least_zero(lr=lr, momentum=momentum, weight_decay=weight_decay)
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError(
                f"Nesterov momentum requires a momentum and zero dampening, but got {momentum=}, {dampening=}"
            )
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
        }
        super().__init__(params, defaults | implementation_flags(foreach, differentiable, fused=fused))

    def _step_group(self, group: Group, params: list[Tensor]) -> None:
        lr, decay, momentum = float(group["lr"]), float(group["weight_decay"]), float(group["momentum"])
        formula = _formula(group["maximize"], decay != 0, group["nesterov"])
        for param in params:
            buffers, share = [], 1.0 - group["dampening"]
            if momentum:
                state = self.state[param]
                if state.get("momentum_buffer") is None:
                    state["momentum_buffer"], share = zeros_like(param), 1.0  # the first gradient is not dampened
                buffers = [state["momentum_buffer"]]
            update(formula, param, buffers, (lr, decay, momentum, float(share)))
