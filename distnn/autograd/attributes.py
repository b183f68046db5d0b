"""A tensor's own side of autograd: `requires_grad`, `grad`, `data`, `detach` and hooks."""

import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from distnn.autograd.graph import Leaf, Node, Port, node_of
from distnn.autograd.hooks import RemovableHandle
from distnn.core.binding import bind, method
from distnn.core.tensor import Storage, Tensor, wrap


def _requires_grad(self: Tensor) -> bool:
    return node_of(self) is not None


@method()
def requires_grad_(self: Tensor, requires_grad: bool = True) -> Tensor:
    node = node_of(self)
    if requires_grad and node is None:
        _check_differentiable(self)
        # A leaf that was frozen gets its old node back, and with it its hooks.
        self._node, self._base = self.__dict__.pop("_frozen_leaf", None) or Leaf(self), None
        self._node.shape, self._node.dtype = self._array.shape, self._array.dtype
    elif not requires_grad and node is not None:
        if not node.is_leaf:
            raise RuntimeError("you can only change requires_grad flags of leaf variables; use detach() instead")
        self._frozen_leaf, self._node = node, None
    return self


def _check_differentiable(tensor: Tensor) -> None:
    if not tensor.is_floating_point():
        raise RuntimeError(f"only Tensors of floating point dtype can require gradients, not {tensor.dtype}")


def _is_leaf(self: Tensor) -> bool:
    return _grad_fn(self) is None


def _grad_fn(self: Tensor) -> Node | None:
    node = node_of(self)
    return None if node is None or node.is_leaf else node.parents[0] if type(node) is Port else node


def _set_grad(self: Tensor, grad: Tensor | None = None) -> None:
    if grad is not None:
        if not isinstance(grad, Tensor):
            raise TypeError(f"assigned grad expected to be a Tensor or None but got {type(grad).__name__}")
        if (grad.shape, grad.dtype, grad.device) != (self.shape, self.dtype, self.device):
            raise RuntimeError(
                f"cannot assign a gradient of {grad.dtype} {list(grad.shape)} on {grad.device} "
                f"to a tensor of {self.dtype} {list(self.shape)} on {self.device}"
            )
    self._grad = grad


@method()
def detach(self: Tensor) -> Tensor:
    """An alias that is outside the graph."""
    return wrap(self._exposed(), self._device, self._storage)


@method()
def detach_(self: Tensor) -> Tensor:
    if self._base is not None:
        raise RuntimeError("Can't detach views in-place. Use detach() instead.")
    self._node = None
    return self


def _data(self: Tensor) -> Tensor:
    """An alias whose in-place changes autograd does not see."""
    return wrap(self._exposed(), self._device)


def _set_data(self: Tensor, data: Tensor) -> None:
    if not isinstance(data, Tensor):
        raise TypeError(f"Variable data has to be a tensor, but got {type(data).__name__}")
    node: Any = node_of(self)
    if node is not None:
        _check_differentiable(data)
    array = data._exposed()
    changes_kind = node is not None and (node.shape, node.dtype) != (array.shape, array.dtype)
    if changes_kind and not node.is_leaf:
        raise RuntimeError("only a leaf's data can be replaced by data of another shape or dtype")
    self._array, self._device, self._private, self._storage = array, data._device, False, Storage()
    self._base = None
    if changes_kind:
        # Graphs that were built on the old data keep the old node, which no longer reaches this tensor.
        self._node = Leaf(self)
        self._node.hooks, self._node.after_hooks, self._node.sink = node.hooks, node.after_hooks, node.sink


def _tracked_node(tensor: Tensor, action: str) -> Any:
    node = node_of(tensor)
    if node is None:
        raise RuntimeError(f"cannot {action} a tensor that doesn't require gradient")
    return node


@method()
def register_hook(self: Tensor, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
    """Call `hook` with each gradient of this tensor; it may return a replacement."""
    node = _tracked_node(self, "register a hook on")
    if node.hooks is None:
        node.hooks = {}
    return RemovableHandle(node.hooks, hook)


@method()
def register_post_accumulate_grad_hook(self: Tensor, hook: Callable[[Tensor], None]) -> RemovableHandle:
    """Call `hook` with this leaf as soon as a backward pass has finished its `.grad`."""
    node = _tracked_node(self, "register a hook on")
    if not node.is_leaf:
        raise RuntimeError("post accumulate grad hooks cannot be registered on non-leaf tensors")
    return RemovableHandle(node.after_hooks, hook)


@method()
def retain_grad(self: Tensor) -> None:
    node = _tracked_node(self, "retain the gradient of")
    node.retainer = node.retainer or weakref.ref(self)


def _retains_grad(self: Tensor) -> bool:
    node = node_of(self)
    return node is not None and not node.is_leaf and node.retainer is not None


bind("retains_grad", property(_retains_grad))
bind("requires_grad", property(_requires_grad, requires_grad_))  # type: ignore[arg-type]
bind("is_leaf", property(_is_leaf))
bind("grad_fn", property(_grad_fn))
bind("grad", property(operator.attrgetter("_grad"), _set_grad, _set_grad))
bind("data", property(_data, _set_data))


def clear_gradients(tensors: Iterable[Tensor], set_to_none: bool) -> None:
    for tensor in tensors:
        if set_to_none or tensor._grad is None:
            tensor._grad = None
        else:
            tensor._grad._node = None
            tensor._grad.zero_()
