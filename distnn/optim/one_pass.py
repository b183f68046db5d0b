"""Optimizers whose whole update is one elementwise formula, and so one pass over memory."""

from collections.abc import Callable, Sequence
from typing import Any

from distnn.autograd import enable_grad
from distnn.core.tensor import Tensor
from distnn.optim.optimizer import Group, Optimizer
from distnn_kernels.formula import Formula


class OnePassOptimizer(Optimizer):
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with enable_grad():
                loss = closure()
        for group in self.param_groups:
            self._step_group(group, [param for param in group["params"] if param._grad is not None])
        return loss

    def _step_group(self, group: Group, params: list[Tensor]) -> None:
        raise NotImplementedError


def update(formula: Formula, param: Tensor, buffers: Sequence[Tensor], settings: Sequence[float]) -> None:
    """`param, *buffers = formula(grad, *settings, param, *buffers)`, in place and outside the graph."""
    arrays, kernels = [param._array], param._device.kernels
    for buffer in buffers:
        arrays.append(buffer._array)
        buffer._storage.version += 1
    if not kernels.is_writable(arrays[0]):
        raise RuntimeError("cannot update a parameter that shares memory with a read-only array")
    param._storage.version += 1
    kernels.elementwise_into(formula, arrays[0].dtype, (param._grad._array, *settings, *arrays), arrays)  # type: ignore[union-attr]


def count_step(state: dict[str, Any]) -> float:
    """Advance `state["step"]`, which PyTorch's format keeps as a tensor on the host."""
    array = state["step"]._array
    step = array[()] = array.item() + 1
    return step


def check_at_least_zero(**settings: float) -> None:
    for name, value in settings.items():
        if not value >= 0:
            raise ValueError(f"Invalid {name} value: {value}")


def implementation_flags(foreach: bool | None, differentiable: bool, **others: bool | None) -> dict[str, Any]:
    """PyTorch's choices of implementation. They change no result, but groups carry them."""
    if differentiable:
        raise NotImplementedError("differentiable=True is not supported: optimizer steps are outside the graph")
    return {"foreach": foreach, "differentiable": differentiable, **others}
