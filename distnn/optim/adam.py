"""Adam and AdamW."""

import functools
from typing import Any

from distnn.core import dtypes
from distnn.core.tensor import Tensor
from distnn.ops.creation import zeros, zeros_like
from distnn.optim.one_pass import OnePassOptimizer, check_at_least_zero, count_step, implementation_flags, update
from distnn.optim.optimizer import Group, Params
from distnn_kernels.formula import Formula, maximum


@functools.cache
def _formula(maximize: bool, decays: bool, decoupled: bool) -> Formula:
    def adam(
        grad: Any,
        rate: Any,
        correction: Any,
        eps: Any,
        decay: Any,
        share1: Any,
        beta2: Any,
        share2: Any,
        param: Any,
        mean: Any,
        square: Any,
        *peak: Any,
    ) -> Any:
        grad = -grad if maximize else grad
        if decays and decoupled:
            param = param * decay
        elif decays:
            grad = grad + decay * param
        mean, square = mean + share1 * (grad - mean), beta2 * square + share2 * grad * grad
        peak = tuple(maximum(old, square) for old in peak)
        spread = (peak[0] if peak else square).sqrt() * correction + eps
        return param - rate * mean / spread, mean, square, *peak

    return adam


class Adam(OnePassOptimizer):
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
        check_at_least_zero(lr=lr, eps=eps, weight_decay=weight_decay)
        if not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"Invalid beta parameters: {betas}; each must be in [0, 1)")
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(
            params, defaults | implementation_flags(foreach, differentiable, capturable=capturable, fused=fused)
        )

    def _step_group(self, group: Group, params: list[Tensor]) -> None:
        lr, eps, decay, beta1, beta2 = map(float, (group["lr"], group["eps"], group["weight_decay"], *group["betas"]))
        decoupled, names = (
            group["decoupled_weight_decay"],
            ["exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * group["amsgrad"],
        )
        formula = _formula(group["maximize"], decay != 0, decoupled)
        steady = (eps, 1 - lr * decay if decoupled else decay, 1 - beta1, beta2, 1 - beta2)
        for param in params:
            state = self.state[param]
            if not state:
                state.update(step=zeros((), dtype=dtypes.float32), **{name: zeros_like(param) for name in names})
            step = count_step(state)
            settings = (lr / (1 - beta1**step), (1 - beta2**step) ** -0.5, *steady)
            update(formula, param, [state[name] for name in names], settings)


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
        **options: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **options)
