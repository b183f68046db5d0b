"""Adam for lookup tables."""

import math
from typing import Any

from distnn.core.tensor import Tensor
from distnn.ops.row_gradient import used_rows
from distnn.optim.one_pass import OnePassOptimizer, Rule, State, check_betas, settings_of, with_decay
from distnn.optim.optimizer import Group, Params
from distnn.optim.row_update import update_rows


def _sparse_adam(grad: Any, rate: Any, eps: Any, share1: Any, share2: Any, param: Any, mean: Any, square: Any) -> Any:
    mean, square = mean + share1 * (grad - mean), square + share2 * (grad * grad - square)
    return param - rate * mean / (square.sqrt() + eps), mean, square


class SparseAdam(OnePassOptimizer):
    """Adam on only the rows that `sparse=True` lookups used; other rows and their moments stay as they are.

    In a gradient that bears no marks, such as an average over ranks, the rows that are not zero count as used.
    """

    _host_scalars = ()  # PyTorch's format keeps this optimizer's step as an int

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, settings_of(locals()))
        check_betas(betas)
        if not (lr > 0 and eps > 0):
            raise ValueError(f"Invalid settings: lr and eps must be positive, but got {lr=} and {eps=}")

    def _buffer_names(self, group: Group) -> tuple[str, ...]:
        return "exp_avg", "exp_avg_sq"

    def _tick(self, group: Group, state: State) -> int:
        state["step"] = state.get("step", 0) + 1
        return state["step"]

    def _rule(self, group: Group, step: int) -> Rule:
        beta1, beta2 = map(float, group["betas"])
        rate = float(group["lr"]) * math.sqrt(1 - beta2**step) / (1 - beta1**step)
        return with_decay(group, _sparse_adam, rate, group["eps"], 1 - beta1, 1 - beta2)

    def _update(self, group: Group, rule: Rule, params: list[Tensor], buffers: list[list[Tensor]]) -> None:
        formula, settings = rule
        for targets in zip(params, *buffers):
            grad = targets[0].grad
            if grad.ndim != 2:
                raise RuntimeError(
                    f"SparseAdam is for lookup tables, but got shape {list(grad.shape)}; use Adam instead"
                )
            update_rows(formula, targets, grad, used_rows(grad), settings)
