"""Optimizers in which each element's move depends on the rest of its parameter."""

import math
from collections.abc import Callable
from typing import Any

from distnn.autograd import no_grad
from distnn.core import dtypes
from distnn.core.placement import placement_of
from distnn.core.tensor import Tensor
from distnn.ops import namespace as ops
from distnn.ops.tensor_lists import sum_of_squares, update_each
from distnn.optim.one_pass import State, check_at_least_zero, check_buffers, count_step, settings_of
from distnn.optim.optimizer import Group, Optimizer, Params, evaluate


def _decayed_and_moved(direction: Any, shrink: Any, rate: Any, param: Any) -> Any:
    return param * shrink - rate * direction


class _MatrixWise(Optimizer):
    """Weight decay is decoupled, as in AdamW."""

    def _buffer_shapes(self, param: Tensor) -> dict[str, tuple[int, ...]]:
        raise NotImplementedError

    def _direction_and_rate(self, group: Group, param: Tensor, state: State) -> tuple[Tensor, float]:
        raise NotImplementedError

    def _check_loaded(self, state: State, param: Tensor, group: Group, number: int) -> None:
        check_buffers(self, state, self._buffer_shapes(param), number)

    @no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = evaluate(closure)
        for group in self.param_groups:
            if any(split.dim is not None for param in group["params"] for split in placement_of(param)):
                raise RuntimeError(f"{type(self).__name__} needs whole parameters, but these are split over ranks")
            for param in group["params"]:
                if param.grad is not None and param.numel():
                    state = self.state[param]
                    if not state:
                        state.update({name: param.new_zeros(size) for name, size in self._buffer_shapes(param).items()})
                    direction, rate = self._direction_and_rate(group, param, state)
                    shrink = 1 - group["lr"] * group["weight_decay"]
                    update_each(_decayed_and_moved, [[param]], [[direction]], (shrink, rate))
        return loss


def _root_mean_square(x: Tensor) -> float:
    return math.sqrt(sum_of_squares([x]) / x.numel())


class Adafactor(_MatrixWise):
    """Keeps a running square of the gradient for each row and each column only. Moves scale with the parameter."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
    ) -> None:
        check_at_least_zero(lr=lr, epsilon1=eps[0] or 0, epsilon2=eps[1], weight_decay=weight_decay)
        if not (beta2_decay <= 0 and d >= 1):
            raise ValueError(f"beta2_decay must be at most 0 and d at least 1, but got {beta2_decay} and {d}")
        super().__init__(params, settings_of(locals()))

    def _buffer_shapes(self, param: Tensor) -> dict[str, tuple[int, ...]]:
        if param.ndim < 2:
            return {"variance": param.shape}
        *batch, rows, columns = param.shape
        return {"row_var": (*batch, rows, 1), "col_var": (*batch, 1, columns)}

    def _direction_and_rate(self, group: Group, param: Tensor, state: State) -> tuple[Tensor, float]:
        step, (floor, least_size) = count_step(state), group["eps"]
        floor = dtypes.finfo(param.dtype).eps if floor is None else floor
        share, squares = step ** group["beta2_decay"], param.grad.square()
        if param.ndim < 2:
            variance = state["variance"].lerp_(squares, share)
        else:
            rows = state["row_var"].lerp_(squares.mean(-1, keepdim=True), share)
            columns = state["col_var"].lerp_(squares.mean(-2, keepdim=True), share)
            variance = rows / rows.mean(-2, keepdim=True).clamp(min=floor) * columns
        direction = param.grad * variance.clamp(min=floor * floor).rsqrt()
        rate = max(least_size, _root_mean_square(param)) * min(float(group["lr"]), step**-0.5)
        rate /= max(1, _root_mean_square(direction) / group["d"])
        return direction, -rate if group["maximize"] else rate


def _rounded(x: Tensor) -> Tensor:
    return x.bfloat16().float()


def _orthogonalised(matrix: Tensor, group: Group) -> Tensor:
    """Newton-Schulz iterations, which bring the singular values near one. As in PyTorch, results round to bfloat16."""
    if len(matrix) > matrix.size(1):
        return _orthogonalised(matrix.t(), group).t()
    linear, cubic, quintic = group["ns_coefficients"]
    matrix = matrix.bfloat16()
    matrix = (matrix / matrix.norm().clamp(min=group["eps"])).float()
    for _ in range(group["ns_steps"]):
        gram = _rounded(matrix @ matrix.t())
        polynomial = _rounded(ops.addmm(gram, gram, gram, beta=cubic, alpha=quintic))
        matrix = _rounded(ops.addmm(matrix, polynomial, matrix, beta=linear))
    return matrix


class Muon(_MatrixWise):
    """Moves each matrix along the orthogonal matrix nearest to its momentum."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        check_at_least_zero(lr=lr, momentum=momentum, weight_decay=weight_decay)
        if adjust_lr_fn not in (None, "original", "match_rms_adamw"):
            raise ValueError(f"adjust_lr_fn must be 'original' or 'match_rms_adamw', but got {adjust_lr_fn!r}")
        super().__init__(params, settings_of(locals()))

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        if others := [list(param.shape) for param in param_group["params"] if param.ndim != 2]:
            self.param_groups.pop()
            raise ValueError(f"Muon is for matrices only, but got parameters of shapes {others}")

    def _buffer_shapes(self, param: Tensor) -> dict[str, tuple[int, ...]]:
        return {"momentum_buffer": param.shape}

    def _direction_and_rate(self, group: Group, param: Tensor, state: State) -> tuple[Tensor, float]:
        velocity = state["momentum_buffer"].lerp_(param.grad, 1 - group["momentum"])
        ahead = param.grad.lerp(velocity, group["momentum"]) if group["nesterov"] else velocity
        rows, columns = param.shape
        like_adamw = group["adjust_lr_fn"] == "match_rms_adamw"
        factor = 0.2 * math.sqrt(max(rows, columns)) if like_adamw else math.sqrt(max(1, rows / columns))
        return _orthogonalised(ahead, group), group["lr"] * factor
