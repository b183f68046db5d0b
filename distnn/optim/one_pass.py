"""Optimizers whose whole update is one elementwise formula, and so one pass over memory.

A formula takes `(grad, *settings, param, *buffers)` and returns the new `(param, *buffers)`.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from distnn.autograd import enable_grad
from distnn.core import dtypes
from distnn.core.tensor import Tensor
from distnn.ops.creation import tensor, zeros_like
from distnn.ops.row_gradient import RowGradient
from distnn.ops.tensor_lists import gradients_of, update_each
from distnn.optim.optimizer import Group, Optimizer, Params, evaluate
from distnn.optim.row_update import update_sparsely
from distnn_kernels.formula import Formula

State = dict[str, Any]
Rule = tuple[Formula, Sequence[float]]  # a formula and its settings


class OnePassOptimizer(Optimizer):
    """A subclass names its buffers and gives its rule. Parameters whose clocks agree are updated in one call.

    The settings `foreach`, `fused` and `capturable` choose among PyTorch's implementations. They change no result, but
    groups carry them.
    """

    def __init__(self, params: Params, defaults: dict[str, Any]) -> None:
        check_at_least_zero(**{name: defaults[name] for name in ("lr", "eps", "weight_decay") if name in defaults})
        super().__init__(params, defaults)

    def _buffer_names(self, group: Group) -> Sequence[str]:
        """The entries of a parameter's state that have its shape."""
        return ()

    def _new_buffer(self, group: Group, name: str, param: Tensor) -> Tensor:
        return zeros_like(param)

    def _tick(self, group: Group, state: State) -> Hashable:
        """Advance a parameter's clock, and return all that the rule needs to know of it."""
        return count_step(state)

    def _rule(self, group: Group, clock: Any) -> Rule:
        raise NotImplementedError

    def _ignores_zero_gradients(self, group: Group) -> bool:
        """If so, the rows of a table that a `sparse=True` lookup did not use can be skipped."""
        return False

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = evaluate(closure)
        for group in self.param_groups:
            self._step_group(group, [param for param in group["params"] if param._grad is not None])
        return loss

    def _step_group(self, group: Group, params: list[Tensor]) -> None:
        batches, tick, states = defaultdict(list), self._tick, self.state
        for param in params:
            batches[tick(group, states[param])].append(param)
        for clock, batch in batches.items():
            buffers = [self._buffers(group, name, batch) for name in self._buffer_names(group)]
            self._update(group, self._rule(group, clock), batch, buffers)

    def _buffers(self, group: Group, name: str, params: list[Tensor]) -> list[Tensor]:
        states = self.state
        try:
            return [states[param][name] for param in params]
        except KeyError:
            for param in params:
                if name not in states[param]:
                    states[param][name] = self._new_buffer(group, name, param)
            return self._buffers(group, name, params)

    def _update(self, group: Group, rule: Rule, params: list[Tensor], buffers: list[list[Tensor]]) -> None:
        (formula, settings), grads = rule, gradients_of(params)
        if group.get("differentiable"):
            for targets in zip(params, *buffers):
                _update_in_graph(formula, targets, settings)
        elif RowGradient in map(type, grads) and self._ignores_zero_gradients(group):
            for param, *own in zip(params, *buffers):
                update_sparsely(formula, param, own, settings)
        else:
            update_each(formula, [params, *buffers], [grads], settings)

    def _check_loaded(self, state: State, param: Tensor, group: Group, number: int) -> None:
        check_buffers(self, state, dict.fromkeys(self._buffer_names(self.defaults | group), param.shape), number)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Older PyTorch versions saved fewer settings, steps as numbers, and None for a buffer not yet made."""
        super().__setstate__(state)
        for group in self.param_groups:
            group.update(self.defaults | group)
        for own in filter(None, map(self.state.get, self._all_params())):
            for name, value in list(own.items()):
                if value is None:
                    del own[name]
                elif name in self._host_scalars and not isinstance(value, Tensor):
                    own[name] = host_scalar(value)


@enable_grad()
def _update_in_graph(formula: Formula, targets: Sequence[Tensor], settings: Sequence[Any]) -> None:
    # The graph saves the old values, so it gets copies.
    results = formula(targets[0]._grad, *settings, *[target.clone() for target in targets])
    for target, result in zip(targets, results if isinstance(results, tuple) else [results]):
        target.copy_(result)


@functools.cache
def _prepared(formula: Formula, maximize: bool, decay: str | None, settings: int) -> Formula:
    """`formula`, which has this many settings, with the weight decay as one more in front."""

    def after_decay(grad: Any, weight_decay: Any, *others: Any) -> Any:
        own_settings, (param, *buffers) = others[:settings], others[settings:]
        grad = -grad if maximize else grad
        if decay == "decoupled":
            param = param * weight_decay
        elif decay:
            grad = grad + weight_decay * param
        return formula(grad, *own_settings, param, *buffers)

    return after_decay


def with_decay(group: Group, formula: Formula, *settings: float) -> Rule:
    """The rule for `formula`, after the group's `maximize` and `weight_decay` have had their effect."""
    rate = group.get("weight_decay", 0)
    decay = None if rate == 0 else "decoupled" if group.get("decoupled_weight_decay") else "in gradient"
    factor = 1 - group["lr"] * rate if decay == "decoupled" else rate
    return _prepared(formula, bool(group["maximize"]), decay, len(settings)), (factor, *settings)


def host_scalar(value: float) -> Tensor:
    """PyTorch's format keeps counters as tensors on the host."""
    dtype = dtypes.promote_types(dtypes.get_default_dtype(), dtypes.float32)
    return tensor(float(value), dtype=dtype, device="cpu")


def count_step(state: State) -> float:
    """Advance `state["step"]`."""
    if "step" not in state:
        state["step"] = host_scalar(0)
    array = state["step"]._array
    step = array[()] = array.item() + 1
    return step


def check_at_least_zero(**settings: float) -> None:
    for name, value in settings.items():
        if isinstance(value, Tensor) and value.numel() != 1:
            raise ValueError(f"a tensor as {name} must have one element, but got shape {list(value.shape)}")
        if not value >= 0:
            raise ValueError(f"Invalid {name} value: {value}; it must be at least 0")


def check_buffers(optimizer: Optimizer, state: State, shapes: dict[str, Any], number: int) -> None:
    """A parameter's loaded state is empty, or has buffers of these names and shapes."""
    for name, shape in shapes.items() if state else ():
        if name not in state:
            raise ValueError(f"{type(optimizer).__name__} needs {name!r}, but parameter {number} has only {[*state]}")
        if state[name] is not None and state[name].shape != shape:
            raise ValueError(
                f"the loaded {name!r} of parameter {number} has shape {list(state[name].shape)}, "
                f"but the parameter needs shape {list(shape)}"
            )


def check_betas(betas: Sequence[float]) -> None:
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"Invalid beta parameters: {betas}; there must be two, each in [0, 1)")


def settings_of(arguments: dict[str, Any]) -> dict[str, Any]:
    """An optimizer's `defaults`, from its constructor's `locals()`: every argument but the parameters."""
    return {name: value for name, value in arguments.items() if name not in ("self", "params", "__class__")}
