"""The backward pass."""

import operator
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any

from distnn.autograd import anomaly
from distnn.autograd.graph import Node
from distnn.autograd.modes import mode, setting
from distnn.core.dtypes import BY_NUMPY
from distnn.core.tensor import Tensor, wrap
from distnn_kernels.layout import is_dense


class _Running(threading.local):
    depth = 0  # of backward passes within one another
    callbacks: dict[Callable[[], None], bool]  # whether each runs after an error too
    factor = 1.0


_running = _Running()
_adding = threading.RLock()  # backward passes on several threads may reach one leaf
_by_sequence = operator.attrgetter("sequence")


def at_end_of_backward(callback: Callable[[], None], always: bool = False) -> None:
    """From a hook: call `callback`, once, when the outermost backward pass has finished or, if `always`, failed."""
    if not _running.depth:
        raise RuntimeError("at_end_of_backward can only be called during a backward pass")
    _running.callbacks[callback] = always


def current_pass() -> object | None:
    """Something that identifies the outermost backward pass, while one is running."""
    return _running.callbacks if _running.depth else None


def pass_factor() -> float:
    """What the running backward pass was scaled by, at the claim of a sink."""
    return _running.factor


def run_backward(
    roots: Sequence[tuple[Node, Tensor]],
    retain_graph: bool,
    create_graph: bool,
    wanted: Collection[Node] | None = None,
    accumulate: bool = True,
    deferred: list[Any] | None = None,
) -> dict[Node, Tensor]:
    """Send gradients back from `roots`, to every leaf or only as far as `wanted` needs.

    They are added to `.grad`; or, without `accumulate`, those of `wanted` are returned.
    `deferred` collects what `wanted` did not need, for `finish_deferred`.
    """
    if wanted and (stand_ins := [node.stand_in for node in wanted if node.stand_in]):
        if not accumulate:
            raise RuntimeError("autograd.grad cannot differentiate by a sharded parameter; use backward()")
        wanted = {*wanted, *stand_ins}
    outer = mode.enabled, mode.autocast, _running.depth
    if not outer[2]:
        _running.callbacks, _running.factor = {}, 1.0
    mode.enabled, mode.autocast, _running.depth = create_graph, None, outer[2] + 1
    captured: dict[Node, Tensor] = {}

    def capture(node: Node, grad: Tensor) -> None:
        if node in wanted:  # type: ignore[operator]
            captured[node], grad._storage.held = grad, True

    try:
        oldest = min(map(_by_sequence, wanted)) if wanted and deferred is None else 0
        _propagate(roots, retain_graph, wanted, oldest, None if accumulate else capture, True, deferred)
        while not outer[2] and _running.callbacks:
            callback = next(iter(_running.callbacks))
            del _running.callbacks[callback]
            callback()
        return captured
    finally:
        mode.enabled, mode.autocast, _running.depth = outer
        for callback, always in () if outer[2] else _running.callbacks.items():
            if always:
                callback()


def finish_deferred(deferred: Sequence[tuple[Node, Any, Sequence[Any] | None]]) -> None:
    """The rest of a backward pass. No gradient is computed twice."""
    roots = []
    with setting(enabled=False, autocast=None):
        for node, grad, needs in deferred:
            if needs is None:
                roots.append((node, grad))
            else:
                roots += [pair for pair in zip(needs, node.run(grad, needs)) if pair[0] and pair[1] is not None]
                node.release()
    run_backward(roots, retain_graph=False, create_graph=False)


def run_region(roots: Sequence[tuple[Node, Tensor]], oldest: int, wanted: Sequence[Any]) -> list[Tensor | None]:
    """From within a node: run only the nodes from sequence number `oldest` on, and return what reaches `wanted`.

    Those are leaves or older nodes. Their hooks do not run, since the outer pass has yet to come to them.
    """
    reached = _propagate(roots, mode.enabled, set(filter(None, wanted)), oldest, lambda *_: None, delivers=False)
    return [reached.get(node) for node in wanted]


def nodes_behind(roots: Collection[Node], oldest: int) -> tuple[list[Node], dict[Node, Node | None]]:
    """(inner nodes back to sequence number `oldest`, newest first; for each watched leaf, the last of them to feed it)

    A leaf is watched if hooks or a sink must see its gradient whole. Any other adds up the parts as they come.
    """
    inner, seen = [], set(roots)
    watched: dict[Node, Any] = {}
    for node in roots:
        if node.is_leaf:
            watched[node] = None
        elif node.sequence >= oldest:
            inner.append(node)
    for node in inner:
        for parent in node.parents:
            if parent is None:
                continue
            if not parent.is_leaf:
                if parent not in seen and parent.sequence >= oldest:
                    seen.add(parent)
                    inner.append(parent)
            elif parent.hooks or parent.sink or parent.after_hooks or parent in seen:
                last = watched.get(parent)
                watched[parent] = node if last is None or node.sequence < last.sequence else last
    inner.sort(key=_by_sequence, reverse=True)  # a node is always newer than its parents
    return inner, watched


def _propagate(
    roots: Sequence[tuple[Node, Tensor]],
    retain_graph: bool,
    wanted: Collection[Node] | None,
    oldest: int,
    capture: Callable[[Node, Tensor], None] | None,
    delivers: bool,
    deferred: list[Any] | None = None,
) -> dict[Node, Tensor]:
    """Returns the gradients that were not used up: unless it `delivers` them, those of leaves and of older nodes."""
    pending: dict[Node, Any] = {}
    grad: Any
    for node, grad in roots:
        if node.shape is not None:
            grad._storage.held = True
            grad = _conform(grad, node)
        pending[node] = _add(pending[node], grad) if node in pending else grad
    inner, watched = nodes_behind(pending, oldest)
    useful = None
    if wanted is not None:
        useful = set(wanted)
        useful.update(node for node in reversed(inner) if not useful.isdisjoint(node.parents))
        watched = {leaf: last for leaf, last in watched.items() if leaf in useful and delivers}
        if deferred is not None:
            deferred += [(node, pending.pop(node), None) for node in list(pending) if node not in useful]
    if watched and capture is None:
        _begin_sinks(watched, pending)

    for node in inner:
        grad = pending.pop(node, None)
        if grad is not None:
            if node.hooks or node.retainer or capture:
                grad = deliver(node, grad, capture)
            needs, is_kept = node.parents, retain_graph
            if useful is not None:
                needs = [parent if parent in useful else None for parent in needs]
                is_kept = (deferred is not None and _defer(node, grad, needs, deferred)) or is_kept
            if useful is None or any(needs):
                # Rebinding the name frees the node's own gradient before its parents' are added up.
                grad = anomaly.run_checked(node, grad, needs) if anomaly.enabled else node.run(grad, needs)
                _distribute(grad, needs, pending, None if capture else watched)
                if not is_kept:
                    node.release()
        for parent in node.parents if watched else ():
            if parent in pending and watched.get(parent) is node:
                deliver(parent, pending.pop(parent), capture)
    for node, grad in pending.items() if delivers else ():
        if useful is None or node in useful:
            deliver(node, grad, capture)
    return pending


def _begin_sinks(leaves: Collection[Node], pending: dict[Node, Any]) -> None:
    claims = [leaf.sink.begin() for leaf in leaves if leaf.sink is not None]
    if claims and _running.depth == 1:  # a pass within a pass starts from gradients that are scaled already
        factor = _running.factor = max(claims).factor
        if factor != 1:
            pending.update({node: grad * factor for node, grad in pending.items()})


def _defer(node: Node, grad: Any, needs: Sequence[Any], deferred: list[Any]) -> bool:
    """Note the node's gradients that are not needed now, if it has any."""
    later = [None if need else parent for need, parent in zip(needs, node.parents)]
    if any(later):
        deferred.append((node, grad, later))
        for part in grad.values() if type(grad) is dict else (grad,):
            part._storage.held = True
    return any(later)


def deliver(node: Node, grad: Tensor, capture: Callable[[Node, Tensor], None] | None = None) -> Tensor:
    """A node's gradient is complete: run its hooks, then keep it."""
    if node.hooks:
        grad = _run_hooks(node, grad)
    if capture:
        capture(node, grad)
    elif node.retainer is not None and (tensor := node.retainer()) is not None:
        _accumulate(tensor, grad, node)
    return grad


def _distribute(grads: Sequence[Any], parents: Sequence[Any], pending: dict[Node, Any], watched: Any) -> None:
    """Leaves that are not `watched` take their gradients at once, unless that is None."""
    arriving, storages = [], set()
    for parent, grad in zip(parents, grads):
        if parent is not None and grad is not None:
            if parent.shape is not None:
                array = grad._array
                if array.shape != parent.shape or array.dtype is not parent.dtype:
                    grad = _conform(grad, parent)
                storage = grad._storage
                if storage in storages:
                    storage.held = True
                storages.add(storage)
            arriving.append((parent, grad))
    for parent, grad in arriving:
        if not parent.is_leaf or watched is None or parent in watched:
            pending[parent] = _add(pending[parent], grad) if parent in pending else grad
        elif (tensor := parent.retainer()) is not None and tensor._node is parent:
            add_to_grad(tensor, grad)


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
    if not node.is_leaf:
        tensor._grad = _own_gradient(tensor, grad, may_take=False) if tensor._grad is None else tensor._grad + grad
        return
    if node.sink is None:
        add_to_grad(tensor, grad)
    else:
        node.sink.accumulate(tensor, grad)
    if node.after_hooks:
        for hook in list(node.after_hooks.values()):
            hook(tensor)


def add_to_grad(leaf: Tensor, grad: Tensor) -> None:
    with _adding:
        if leaf._grad is None:
            leaf._grad = _own_gradient(leaf, grad, may_take=True)
        elif mode.enabled:
            leaf._grad = leaf._grad + grad
        else:
            leaf._grad.add_(grad)


def _own_gradient(tensor: Tensor, grad: Tensor, may_take: bool) -> Tensor:
    """`grad` in memory of its own, laid out as users see `tensor`."""
    if mode.enabled:
        return grad.clone()
    model, array = tensor._array, grad._array
    if not may_take or grad._storage.held or array.strides != model.strides or not array.flags.c_contiguous:
        keeps_layout = not tensor.is_contiguous() and is_dense(model.shape, model.strides, model.itemsize)
        array = grad._device.kernels.copy(array, None, model.strides if keeps_layout else None)
    elif grad._base is None:
        return grad
    return wrap(array, grad._device)
