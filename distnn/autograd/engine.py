"""The backward pass."""

import operator
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any

from distnn.autograd.graph import Node
from distnn.autograd.modes import mode
from distnn.core.dtypes import BY_NUMPY
from distnn.core.tensor import Tensor, wrap
from distnn_kernels.layout import is_dense


class _Running(threading.local):
    callbacks: list[Callable[[], None]] | None = None


_running = _Running()
_by_sequence = operator.attrgetter("sequence")


def at_end_of_backward(callback: Callable[[], None]) -> None:
    """From a hook: call `callback`, once, when the outermost backward pass has finished."""
    if _running.callbacks is None:
        raise RuntimeError("at_end_of_backward can only be called during a backward pass")
    if callback not in _running.callbacks:
        _running.callbacks.append(callback)


def run_backward(
    roots: Sequence[tuple[Node, Tensor]],
    retain_graph: bool,
    create_graph: bool,
    wanted: Collection[Node] | None = None,
    accumulate: bool = True,
) -> dict[Node, Tensor]:
    """Send gradients back from `roots`, to every leaf or only as far as `wanted` needs.

    They are added to `.grad`; or, without `accumulate`, those of `wanted` are returned.
    """
    outer_mode, outer_callbacks = mode.enabled, _running.callbacks
    callbacks = _running.callbacks = [] if outer_callbacks is None else outer_callbacks
    mode.enabled = create_graph
    try:
        captured = _propagate(roots, retain_graph, wanted, accumulate)
        if outer_callbacks is None:
            for callback in callbacks:
                callback()
        return captured
    finally:
        mode.enabled, _running.callbacks = outer_mode, outer_callbacks


def _schedule(roots: Collection[Node], oldest: int) -> tuple[list[Node], dict[Node, list[Node]]]:
    """(inner nodes back to `oldest`, newest first; for each, the leaves that it is the last to feed)"""
    inner = [node for node in roots if not node.is_leaf]
    seen = set(inner)
    last_feeder: dict[Node, Node] = {}
    for node in inner:
        for parent in node.parents:
            if parent is None:
                continue
            if parent.is_leaf:
                if last_feeder.setdefault(parent, node).sequence > node.sequence:
                    last_feeder[parent] = node
            elif parent not in seen and parent.sequence >= oldest:
                seen.add(parent)
                inner.append(parent)
    inner.sort(key=_by_sequence, reverse=True)  # a node is always newer than its parents
    completes: dict[Node, list[Node]] = {}
    for leaf, node in last_feeder.items():
        completes.setdefault(node, []).append(leaf)
    return inner, completes


def _propagate(
    roots: Sequence[tuple[Node, Tensor]], retain_graph: bool, wanted: Collection[Node] | None, accumulate: bool
) -> dict[Node, Tensor]:
    pending: dict[Node, Any] = {}
    for node, grad in roots:
        grad._storage.held = True
        grad = _conform(grad, node)
        pending[node] = _add(pending[node], grad) if node in pending else grad
    inner, completes = _schedule(pending, min(map(_by_sequence, wanted)) if wanted else 0)
    captured: dict[Node, Tensor] = {}
    useful = None
    if wanted is not None:
        useful = set(wanted)
        useful.update(node for node in reversed(inner) if not useful.isdisjoint(node.parents))

    def arrive(node: Node, grad: Any) -> Any:
        if node.hooks:
            grad = _run_hooks(node, grad)
        if not accumulate:
            if node in wanted:  # type: ignore[operator]
                captured[node], grad._storage.held = grad, True
        elif node.retainer is not None and (tensor := node.retainer()) is not None:
            _accumulate(tensor, grad, node)
        return grad

    for node in inner:
        grad = pending.pop(node, None)
        if grad is not None:
            if node.hooks or node.retainer or not accumulate:
                grad = arrive(node, grad)
            needs = (
                node.parents if useful is None else [parent if parent in useful else None for parent in node.parents]
            )
            if useful is None or any(needs):
                _distribute(node.run(grad, needs), needs, pending)
                if not retain_graph:
                    node.release()
        for leaf in completes.get(node, ()):
            if (grad := pending.pop(leaf, None)) is not None and (useful is None or leaf in useful):
                arrive(leaf, grad)
    for leaf, grad in pending.items():  # leaves that are themselves roots
        if useful is None or leaf in useful:
            arrive(leaf, grad)
    return captured


def _distribute(grads: Sequence[Any], parents: Sequence[Node | None], pending: dict[Node, Any]) -> None:
    arriving, storages = [], set()
    for parent, grad in zip(parents, grads):
        if parent is None or grad is None:
            continue
        if parent.shape is not None:
            if grad._array.shape != parent.shape or grad._array.dtype != parent.dtype:
                grad = _conform(grad, parent)
            if grad._storage in storages:
                grad._storage.held = True
            storages.add(grad._storage)
        arriving.append((parent, grad))
    for parent, grad in arriving:
        pending[parent] = _add(pending[parent], grad) if parent in pending else grad


def _conform(grad: Tensor, node: Node) -> Tensor:
    """Undo broadcasting and type promotion."""
    if grad._array.shape != node.shape:
        grad = grad._sum_to(node.shape)
    return grad if grad._array.dtype == node.dtype else grad.to(BY_NUMPY[node.dtype])


def _add(total: Any, more: Any) -> Any:
    if type(total) is dict:
        for number, grad in more.items():
            total[number] = total[number] + grad if number in total else grad
        return total
    if not mode.enabled:
        for target, other in ((total, more), (more, total)):
            if not target._storage.held and (target._private or target._array.flags.c_contiguous):
                return target.add_(other)
    return total + more


def _run_hooks(node: Node, grad: Tensor) -> Tensor:
    for hook in list(node.hooks.values()):  # type: ignore[union-attr]
        grad._storage.held = True
        changed = hook(grad)
        if changed is not None:
            if not isinstance(changed, Tensor):
                raise TypeError(f"a gradient hook must return a Tensor or None, not {type(changed).__name__}")
            if changed.shape != grad.shape or changed.dtype != grad.dtype:
                raise RuntimeError(
                    f"a hook changed a gradient from {grad.dtype} {list(grad.shape)} "
                    f"to {changed.dtype} {list(changed.shape)}"
                )
            grad = changed
    grad._storage.held = True
    return grad


def _accumulate(tensor: Tensor, grad: Tensor, node: Any) -> None:
    if node.is_leaf and tensor._node is not node:  # requires_grad was switched off after the forward pass
        return
    if tensor._grad is None:
        tensor._grad = _own_gradient(tensor, grad, may_take=node.is_leaf)
    elif mode.enabled or not node.is_leaf:
        tensor._grad = tensor._grad + grad
    else:
        tensor._grad.add_(grad)
    if node.is_leaf and node.after_hooks:
        for hook in list(node.after_hooks.values()):
            hook(tensor)


def _own_gradient(tensor: Tensor, grad: Tensor, may_take: bool) -> Tensor:
    """`grad` in memory of its own, laid out as users see `tensor`."""
    if mode.enabled:
        return grad.clone()
    model, array = tensor._array, grad._array
    if not may_take or grad._storage.held or array.strides != model.strides or not array.flags.c_contiguous:
        keeps_layout = not tensor.is_contiguous() and is_dense(model.shape, model.strides, model.itemsize)
        array = grad._device.kernels.copy(array, None, model.strides if keeps_layout else None)
    return wrap(array, grad._device)
