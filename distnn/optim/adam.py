"""Adam and its relatives, which keep running means of the gradient and of its size."""

from typing import Any

from distnn.optim.one_pass import (
    OnePassOptimizer,
    Rule,
    State,
    check_at_least_zero,
    check_betas,
    count_step,
    host_scalar,
    settings_of,
    with_decay,
)
from distnn.optim.optimizer import Group, Params
from distnn_kernels.formula import maximum


class _TwoMoments(OnePassOptimizer):
    def __init__(self, params: Params, defaults: dict[str, Any]) -> None:
        check_betas(defaults["betas"])
        super().__init__(params, defaults)

    def _buffer_names(self, group: Group) -> list[str]:
        return ["exp_avg", "exp_avg_sq"]


def _shares(group: Group) -> tuple[float, float, float]:
    """The settings of `_moments`. `1 - beta` is taken here, in double precision."""
    beta1, beta2 = group["betas"]
    return 1 - beta1, beta2, 1 - beta2


def _moments(grad: Any, mean: Any, square: Any, share1: Any, beta2: Any, share2: Any) -> tuple[Any, Any]:
    return mean + share1 * (grad - mean), beta2 * square + share2 * grad * grad


def _adam(grad: Any, rate: Any, correction: Any, eps: Any, *others: Any) -> Any:
    shares, (param, mean, square, *peak) = others[:3], others[3:]
    mean, square = _moments(grad, mean, square, *shares)
    peak = [maximum(old, square) for old in peak]
    spread = (peak[0] if peak else square).sqrt() * correction + eps
    return param - rate * mean / spread, mean, square, *peak


class Adam(_TwoMoments):
    """Steps by the gradient's running mean over its running root mean square; with `amsgrad`, the largest so far."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        betas = tuple(betas)  # type: ignore[assignment]
        super().__init__(params, settings_of(locals()))

    def _buffer_names(self, group: Group) -> list[str]:
        return ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"] if group["amsgrad"] else ["exp_avg", "exp_avg_sq"]

    def _rule(self, group: Group, step: float) -> Rule:
        beta1, beta2 = group["betas"]
        rate, correction = group["lr"] / (1 - beta1**step), (1 - beta2**step) ** -0.5
        return with_decay(group, _adam, rate, correction, group["eps"], *_shares(group))


class AdamW(Adam):
    """Adam with weight decay applied to the weights, not added to the gradient."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, **settings_of(locals()), decoupled_weight_decay=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # the state may be Adam's
            group["decoupled_weight_decay"] = True


def _adamax(grad: Any, rate: Any, eps: Any, share1: Any, beta2: Any, param: Any, mean: Any, peak: Any) -> Any:
    mean, peak = mean + share1 * (grad - mean), maximum(beta2 * peak, grad.abs() + eps)
    return param - rate * mean / peak, mean, peak


class Adamax(_TwoMoments):
    """Adam with a decaying maximum of the gradient's size in place of its root mean square."""

    def __init__(
        self,
        params: Params,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        super().__init__(params, settings_of(locals()))

    def _buffer_names(self, group: Group) -> list[str]:
        return ["exp_avg", "exp_inf"]

    def _rule(self, group: Group, step: float) -> Rule:
        beta1, beta2 = group["betas"]
        return with_decay(group, _adamax, group["lr"] / (1 - beta1**step), group["eps"], 1 - beta1, beta2)


def _nadam(grad: Any, grad_rate: Any, mean_rate: Any, correction: Any, eps: Any, *others: Any) -> Any:
    *shares, param, mean, square = others
    mean, square = _moments(grad, mean, square, *shares)
    return param - (grad_rate * grad + mean_rate * mean) / (square.sqrt() * correction + eps), mean, square


def _nadam_momentum(group: Group, step: float) -> float:
    return group["betas"][0] * (1 - 0.5 * 0.96 ** (step * group["momentum_decay"]))


class NAdam(_TwoMoments):
    """Adam with Nesterov's momentum, which warms up at the rate `momentum_decay`."""

    _host_scalars = ("step", "mu_product")

    def __init__(
        self,
        params: Params,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        check_at_least_zero(momentum_decay=momentum_decay)
        super().__init__(params, settings_of(locals()))

    def _tick(self, group: Group, state: State) -> tuple[float, float]:
        step = count_step(state)
        if "mu_product" not in state:
            state["mu_product"] = host_scalar(1)
        product = state["mu_product"]._array
        product[()] = product.item() * float(_nadam_momentum(group, step))
        return step, product.item()

    def _rule(self, group: Group, clock: tuple[float, float]) -> Rule:
        step, product = clock
        momentum, next_momentum = _nadam_momentum(group, step), _nadam_momentum(group, step + 1)
        grad_rate = group["lr"] * (1 - momentum) / (1 - product)
        mean_rate = group["lr"] * next_momentum / (1 - product * next_momentum)
        correction = (1 - group["betas"][1] ** step) ** -0.5
        return with_decay(group, _nadam, grad_rate, mean_rate, correction, group["eps"], *_shares(group))


def _unadapted(grad: Any, rate: Any, *others: Any) -> Any:
    *shares, param, mean, square = others
    mean, square = _moments(grad, mean, square, *shares)
    return param - rate * mean, mean, square


class RAdam(_TwoMoments):
    """Adam that does not adapt its rates until it has seen enough gradients to know their variance."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(params, settings_of(locals()))

    def _rule(self, group: Group, step: float) -> Rule:
        beta1, beta2 = group["betas"]
        rate, seen = group["lr"] / (1 - beta1**step), 1 - beta2**step
        # How many gradients the running square in effect averages: in the end, and by now.
        longest = 2 / (1 - beta2) - 1
        length = longest - 2 * step * beta2**step / seen
        if length <= 5:
            return with_decay(group, _unadapted, rate, *_shares(group))
        rectifier = ((length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length)) ** 0.5
        return with_decay(group, _adam, rate * rectifier * seen**0.5, 1, group["eps"], *_shares(group))
