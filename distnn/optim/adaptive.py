"""Optimizers that give each element a rate of its own, from the history of its gradient."""

import functools
from typing import Any

from distnn.core.tensor import Tensor
from distnn.ops.creation import full_like, zeros_like
from distnn.optim.one_pass import OnePassOptimizer, Rule, check_at_least_zero, host_scalar, settings_of, with_decay
from distnn.optim.optimizer import Group, Params
from distnn_kernels.formula import Formula, maximum, minimum, where


def _adagrad(grad: Any, rate: Any, eps: Any, param: Any, total: Any) -> Any:
    total = total + grad * grad
    return param - rate * grad / (total.sqrt() + eps), total


class Adagrad(OnePassOptimizer):
    """Divides the gradient by the root of the sum of all its squares so far."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        check_at_least_zero(lr_decay=lr_decay, initial_accumulator_value=initial_accumulator_value)
        super().__init__(params, settings_of(locals()))
        for group in self.param_groups:  # in PyTorch's format, this state exists before the first step
            for param in group["params"]:
                self.state[param].update(step=host_scalar(0), sum=self._new_buffer(group, "sum", param))

    def _buffer_names(self, group: Group) -> list[str]:
        return ["sum"]

    def _ignores_zero_gradients(self, group: Group) -> bool:
        return group["weight_decay"] == 0

    def _new_buffer(self, group: Group, name: str, param: Tensor) -> Tensor:
        return full_like(param, self.defaults["initial_accumulator_value"])

    def _rule(self, group: Group, step: float) -> Rule:
        return with_decay(group, _adagrad, group["lr"] / (1 + (step - 1) * group["lr_decay"]), group["eps"])


def _adadelta(grad: Any, lr: Any, eps: Any, rho: Any, share: Any, param: Any, square: Any, moves: Any) -> Any:
    square = rho * square + share * grad * grad
    move = ((moves + eps) / (square + eps)).sqrt() * grad
    return param - lr * move, square, rho * moves + share * move * move


class Adadelta(OnePassOptimizer):
    """Scales the gradient by the root mean square of recent moves over that of recent gradients."""

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        if not 0 <= rho <= 1:
            raise ValueError(f"Invalid rho value: {rho}; it must be in [0, 1]")
        super().__init__(params, settings_of(locals()))

    def _buffer_names(self, group: Group) -> list[str]:
        return ["square_avg", "acc_delta"]

    def _rule(self, group: Group, step: float) -> Rule:
        return with_decay(group, _adadelta, group["lr"], group["eps"], group["rho"], 1 - group["rho"])


@functools.cache
def _rmsprop(has_momentum: bool, centered: bool) -> Formula:
    def rmsprop(grad: Any, lr: Any, eps: Any, momentum: Any, alpha: Any, share: Any, param: Any, *old: Any) -> Any:
        new = list(old)
        variance = new[0] = alpha * old[0] + share * grad * grad
        if centered:
            mean = new[-1] = old[-1] + share * (grad - old[-1])
            variance = variance - mean * mean
        move = grad / (variance.sqrt() + eps)
        if has_momentum:
            move = new[1] = momentum * old[1] + move
        return param - lr * move, *new

    return rmsprop


class RMSprop(OnePassOptimizer):
    """Divides the gradient by its running root mean square or, if `centered`, by its running deviation."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        check_at_least_zero(alpha=alpha, momentum=momentum)
        super().__init__(params, settings_of(locals()))

    def _buffer_names(self, group: Group) -> list[str]:
        used = {"square_avg": True, "momentum_buffer": group["momentum"] > 0, "grad_avg": group["centered"]}
        return [name for name in used if used[name]]

    def _rule(self, group: Group, step: float) -> Rule:
        formula, alpha = _rmsprop(bool(group["momentum"] > 0), group["centered"]), group["alpha"]
        return with_decay(group, formula, group["lr"], group["eps"], group["momentum"], alpha, 1 - alpha)


def _rprop(grad: Any, shrink: Any, grow: Any, least: Any, most: Any, param: Any, previous: Any, size: Any) -> Any:
    agreement = grad * previous
    size = where(agreement > 0, size * grow, where(agreement < 0, size * shrink, size))
    size, grad = minimum(maximum(size, least), most), where(agreement < 0, 0, grad)
    return param - where(grad > 0, size, where(grad < 0, -size, 0)), grad, size


class Rprop(OnePassOptimizer):
    """Follows only the gradient's sign, in steps that grow while it holds and shrink when it flips."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        if not 0 < etas[0] < 1 < etas[1]:
            raise ValueError(f"Invalid eta values: {etas}; the first must be in (0, 1) and the second above 1")
        super().__init__(params, settings_of(locals()))

    def _buffer_names(self, group: Group) -> list[str]:
        return ["prev", "step_size"]

    def _new_buffer(self, group: Group, name: str, param: Tensor) -> Tensor:
        return full_like(param, float(group["lr"])) if name == "step_size" else zeros_like(param)

    def _rule(self, group: Group, step: float) -> Rule:
        return with_decay(group, _rprop, *group["etas"], *group["step_sizes"])
