"""Limited-memory BFGS."""

from collections.abc import Callable
from typing import Any

from distnn.autograd import no_grad
from distnn.autograd.fusion import fused
from distnn.core.placement import is_spread
from distnn.core.tensor import Tensor
from distnn.ops import namespace as ops
from distnn.ops.tensor_lists import update_each
from distnn.optim.line_search import StrongWolfe, Trial
from distnn.optim.one_pass import State, check_at_least_zero, settings_of
from distnn.optim.optimizer import Group, Optimizer, Params, evaluate

_LEAST_CURVATURE = 1e-10  # a move that saw less would spoil the estimate of the Hessian


def _dot(a: Tensor, b: Tensor) -> float:
    return a.dot(b).item()


def _largest(vector: Tensor) -> float:
    return vector.abs().max().item()


def _moved(direction: Any, length: Any, param: Any) -> Any:
    return param + length * direction


class LBFGS(Optimizer):
    """A quasi-Newton method over all parameters as one vector. Each `step` runs up to `max_iter` iterations.

    The first parameter's state holds the history, under PyTorch's names: the moves (`old_stps`), the changes of the
    gradient (`old_dirs`), the inverses of their dot products (`ro`), and the last direction `d` and length `t`.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        check_at_least_zero(lr=lr)
        max_eval = max_iter * 5 // 4 if max_eval is None else max_eval
        super().__init__(params, settings_of(locals()))

    def add_param_group(self, param_group: Group) -> None:
        if self.param_groups:
            raise ValueError("LBFGS doesn't support per-parameter options (parameter groups)")
        super().add_param_group(param_group)

    def _check_loaded(self, state: State, param: Tensor, group: Group, number: int) -> None:
        size = sum(param.numel() for param in self._all_params())
        if state.get("d") is not None and state["d"].shape != (size,):
            raise ValueError(f"the loaded history is of {state['d'].numel()} elements, but the parameters have {size}")

    def _flat_gradient(self) -> Tensor:
        return ops.cat([(ops.zeros_like(x) if x.grad is None else x.grad).reshape(-1) for x in self._all_params()])

    def _move(self, direction: Tensor, length: float) -> None:
        params = self._all_params()
        parts = direction.split([param.numel() for param in params])
        update_each(_moved, [params], [[part.view(param.shape) for param, part in zip(params, parts)]], [length])

    @no_grad()
    def step(self, closure: Callable[[], Any]) -> Any:
        """`closure()` clears the gradients, computes the loss and its gradients, and returns the loss."""
        (group,) = self.param_groups
        if group["line_search_fn"] not in (None, "strong_wolfe"):
            raise RuntimeError(f"line_search_fn must be 'strong_wolfe' or None, but got {group['line_search_fn']!r}")
        if is_spread(group["params"]):
            raise RuntimeError("LBFGS needs the whole model on each rank, but this one is spread over ranks")
        state = self.state[group["params"][0]]
        state.update({"func_evals": 0, "n_iter": 0} | state)
        first_loss = evaluate(closure)
        loss, grad, tolerance = float(first_loss), self._flat_gradient(), group["tolerance_change"]
        last_evaluation = state["func_evals"] + group["max_eval"]
        state["func_evals"] += 1
        for iteration in range(1, group["max_iter"] + 1):
            if _largest(grad) <= group["tolerance_grad"]:
                break
            direction, length = self._plan_move(group, state, grad)
            state.update(d=direction, t=length, prev_flat_grad=grad, prev_loss=loss)
            start = Trial(0, loss, _dot(grad, direction), grad)
            if start.slope > -tolerance:
                break
            if group["line_search_fn"]:
                length, loss, _, grad = self._search(closure, state, start, last_evaluation - state["func_evals"])
                state["t"] = length
            self._move(direction, length)
            if not group["line_search_fn"] and iteration < group["max_iter"]:
                loss, grad = self._measure(closure, state)
            has_stalled = abs(length) * _largest(direction) <= tolerance or abs(loss - start.loss) < tolerance
            if has_stalled or state["func_evals"] >= last_evaluation:
                break
        return first_loss

    def _measure(self, closure: Callable[[], Any], state: State) -> tuple[float, Tensor]:
        state["func_evals"] += 1
        return float(evaluate(closure)), self._flat_gradient()

    def _plan_move(self, group: Group, state: State, grad: Tensor) -> tuple[Tensor, float]:
        """A direction, and the length to try first."""
        state["n_iter"] += 1
        if state["n_iter"] == 1:
            state.update(old_dirs=[], old_stps=[], ro=[], H_diag=1)
            return -grad, min(1, 1 / grad.abs().sum().item()) * float(group["lr"])
        move, change = state["d"] * float(state["t"]), grad - state["prev_flat_grad"]
        curvature = _dot(change, move)
        if curvature > _LEAST_CURVATURE:
            for name, newest in (("old_stps", move), ("old_dirs", change), ("ro", 1 / curvature)):
                state[name] = [*state[name], newest][-group["history_size"] :]
            state["H_diag"] = curvature / _dot(change, change)
        inverses, history = list(map(float, state["ro"])), state["old_stps"] + state["old_dirs"]
        return _times_inverse_hessian(-grad, float(state["H_diag"]), inverses, *history), float(group["lr"])

    def _search(self, closure: Callable[[], Any], state: State, start: Trial, budget: int) -> Trial:
        """The best length along `state["d"]`. The parameters end where they began."""
        direction, origins = state["d"], [(param, param.clone()) for param in self._all_params()]

        def attempt(length: float) -> Trial:
            self._move(direction, length)
            loss, grad = self._measure(closure, state)
            for param, origin in origins:
                param.copy_(origin)
            return Trial(length, loss, _dot(grad, direction), grad)

        return StrongWolfe(attempt, start, budget, _largest(direction)).search(state["t"])


@fused("two_loop")
def _times_inverse_hessian(
    vector: Tensor, diagonal: float, inverses: list[float], *moves_and_changes: Tensor
) -> Tensor:
    """The two-loop recursion."""
    history = list(zip(moves_and_changes, moves_and_changes[len(inverses) :], inverses))
    vector, weights = vector.clone(), []
    for move, change, inverse in reversed(history):
        weights.append(_dot(move, vector) * inverse)
        vector.add_(change, alpha=-weights[-1])
    vector.mul_(diagonal)
    for move, change, inverse in history:
        vector.add_(move, alpha=weights.pop() - _dot(change, vector) * inverse)
    return vector
