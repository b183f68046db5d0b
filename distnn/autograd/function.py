"""User-defined differentiable functions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from distnn.autograd.aliasing import check_writable, rebase
from distnn.autograd.graph import Node, Port, Saved, connect, parents_of, record_several
from distnn.autograd.modes import is_grad_enabled, no_grad
from distnn.core.nesting import map_tensors, tensors_in
from distnn.core.tensor import Tensor, wrap


class FunctionCtx:
    """The `ctx` of `Function.forward` and `backward`. It takes any attribute."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self._to_save: tuple[Tensor | None, ...] | None = ()
        self._dirty: tuple[Tensor, ...] = ()
        self._non_differentiable: tuple[Tensor, ...] = ()
        self._materializes = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        for number, tensor in enumerate(tensors):
            if tensor is not None and not isinstance(tensor, Tensor):
                raise TypeError(
                    f"save_for_backward can only save tensors, but argument {number} is {type(tensor).__name__}"
                )
        self._to_save = tensors

    @property
    def saved_tensors(self) -> tuple[Tensor | None, ...]:
        if self._to_save is None:
            raise RuntimeError("saved_tensors can only be read during forward and backward")
        return self._to_save

    def mark_dirty(self, *tensors: Tensor) -> None:
        self._dirty = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self._non_differentiable = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self._materializes = value


def _place_among(tensor: Any, others: Sequence[Any]) -> int | None:
    return next((number for number, other in enumerate(others) if other is tensor), None)


class _FunctionNode(Node):
    """`backward` is the Function. `saved` holds (Saved, the leaf itself or None, result number or None), or None."""

    __slots__ = ("ctx", "outputs")
    ctx: FunctionCtx
    outputs: list[tuple[Any, ...] | None]  # (shape, dtype, device) of each tensor

    def name(self) -> str:
        return f"{self.backward.__name__}Backward"

    def release(self) -> None:
        if self.saved:
            self.saved = None

    def _restore(self, saved: Saved, leaf: Tensor | None, number: int | None) -> Tensor:
        tensor = saved.unpack(self)
        if number is not None:
            tensor._node = Port(number, (self,), (), tensor._array)
        return leaf if leaf is not None and leaf._array is tensor._array else tensor

    def run(self, grad: Any, needs: Sequence[Any]) -> Sequence[Any]:
        if self.saved is None:
            raise self.freed()
        arriving = [grad.get(number) for number in range(len(self.outputs))]
        for number, output in enumerate(self.outputs):
            if arriving[number] is None and output and self.ctx._materializes:
                shape, dtype, device = output
                arriving[number] = wrap(device.kernels.zeros(shape, dtype), device)
        self.ctx._to_save = tuple(item and self._restore(*item) for item in self.saved)
        try:
            returned = self.backward.backward(self.ctx, *arriving)
        finally:
            self.ctx._to_save = None
        return self._checked(returned if isinstance(returned, tuple) else (returned,))

    def _checked(self, grads: tuple[Any, ...]) -> tuple[Any, ...]:
        count = len(self.parents)
        if len(grads) < count or any(extra is not None for extra in grads[count:]):
            raise RuntimeError(
                f"function {self.name()} returned an incorrect number of gradients (expected {count}, got {len(grads)})"
            )
        for number, (grad, parent) in enumerate(zip(grads, self.parents)):
            if grad is None or parent is None:
                continue
            if not isinstance(grad, Tensor):
                raise TypeError(f"function {self.name()} returned a {type(grad).__name__} as gradient {number}")
            grad._storage.held = True
            wanted: Any = parent.shape
            sizes = zip(reversed(wanted), reversed(grad.shape))
            if len(wanted) > grad.ndim or any(size not in (1, given) for size, given in sizes):
                raise RuntimeError(
                    f"Function {self.name()} returned an invalid gradient at index {number} - "
                    f"got {list(grad.shape)} but expected shape compatible with {list(wanted)}"
                )
        return grads


class Function:
    """Subclass with static `forward(ctx, *inputs)` and `backward(ctx, *grads)`, and call `apply`.

    `forward` may instead leave out `ctx`, if `setup_context(ctx, inputs, output)` is defined.
    """

    forward: Any
    backward: Any
    setup_context: Any = None

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        parents = parents_of(args)
        ctx = FunctionCtx(tuple(parent is not None for parent in parents or [None] * len(args)))
        with no_grad():
            if cls.setup_context is None:
                returned = cls.forward(ctx, *args, **kwargs)
            else:
                returned = cls.forward(*args, **kwargs)
                cls.setup_context(ctx, args, returned)
        if parents is None:
            return returned
        results = _join_graph(cls, ctx, parents, args, returned if isinstance(returned, tuple) else (returned,))
        return tuple(results) if isinstance(returned, tuple) else results[0]


def _join_graph(
    function: type, ctx: FunctionCtx, parents: Any, args: Sequence[Any], returned: Sequence[Any]
) -> list[Any]:
    results, differentiable, changed = [], [], []
    for value in returned:
        result = value
        if _place_among(value, ctx._dirty) is not None:
            check_writable(value, tracked=True)
            value._storage.version += 1
            changed.append((value, value._node))
        elif isinstance(value, Tensor):
            result = value.detach()  # `value` may be an input, or be kept on ctx, and must not take this node
        results.append(result)
        differentiable.append(result if _place_among(value, ctx._non_differentiable) is None else None)

    node = _FunctionNode(function, parents, [], None)
    node.ctx = ctx
    node.outputs = [(x._array.shape, x._array.dtype, x._device) if isinstance(x, Tensor) else None for x in results]
    connect(differentiable, node)
    for tensor, old_node in changed:
        rebase(tensor, old_node)

    def pack(tensor: Tensor) -> tuple[Saved, Tensor | None, int | None]:
        number = _place_among(tensor, returned)
        is_input = _place_among(tensor, args) is not None and _place_among(tensor, ctx._dirty) is None
        if number is None or is_input or results[number]._node is None:
            return Saved(tensor), tensor if tensor.is_leaf and tensor.requires_grad else None, None
        return Saved(tensor, is_result=True), None, number

    node.saved = [None if tensor is None else pack(tensor) for tensor in ctx.saved_tensors]
    ctx._to_save, ctx._dirty, ctx._non_differentiable = None, (), ()
    return results


def once_differentiable(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a `Function.backward` that has no derivative of its own: asking for one is then an error."""

    def refuse(grads: Any, needs: Any) -> Any:
        raise RuntimeError("trying to differentiate twice a function that was marked with @once_differentiable")

    @functools.wraps(backward)
    def run(ctx: FunctionCtx, *grads: Any) -> Any:
        with no_grad():
            results = backward(ctx, *grads)
        if not is_grad_enabled():
            return results
        results = map_tensors(Tensor.detach, results)
        record_several(tensors_in(results), refuse, [*tensors_in(grads), *ctx.saved_tensors])
        return results

    return run
