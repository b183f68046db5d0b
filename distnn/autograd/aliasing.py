"""Views and in-place changes in the graph.

Writing to a view gives its base a new node, and any other view of that base then renews its own node from the base's.
Both steps need only where a view lies in its base's memory, not the ops that made it.
"""

from typing import Any, NamedTuple

from distnn.autograd.graph import UNTRACKED, Backward, Node, node_of, record
from distnn.autograd.modes import mode
from distnn.core.binding import method
from distnn.core.tensor import Tensor, wrap


def alias(source: Tensor, array: Any) -> Tensor:
    """A tensor over `array`, a view of `source._exposed()`, with no node yet."""
    view = wrap(array, source._device, source._storage)
    base = view._base = source if source._base is None else source._base
    tracked = mode.enabled and (source._base is None or source._base_node is not UNTRACKED)
    view._base_node = base._node if tracked else UNTRACKED
    return view


def record_view(source: Tensor, array: Any, backward: Backward, *saved: Any) -> Tensor:
    view = alias(source, array)
    if source._node is None and source._base is None:
        return view
    return record(view, backward, (source,), *saved)


def check_writable(target: Tensor, tracked: bool) -> None:
    """Call before an in-place change. It is `tracked` if any tensor that takes part requires a gradient."""
    array = target._array
    if not target._device.kernels.is_writable(array):
        raise RuntimeError("cannot change in place a tensor that shares memory with a read-only array")
    if (
        0 in array.strides
        and array.size
        and any(size > 1 and not step for size, step in zip(array.shape, array.strides))
    ):
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a single memory "
            "location. Please clone() the tensor before performing the operation."
        )
    if not mode.enabled:
        return
    owner = target if target._base is None else target._base
    if target._base is not None and target._base_node is UNTRACKED and (tracked or owner._node is not None):
        raise RuntimeError("A view was created in no_grad mode and is being modified inplace with grad mode enabled.")
    if owner._node is not None and owner._node.is_leaf:
        subject = "a leaf Variable" if owner is target else "a view of a leaf Variable"
        raise RuntimeError(f"{subject} that requires grad is being used in an in-place operation.")


def rebase(target: Tensor, old_node: Node | None) -> None:
    """Call after an in-place change has given `target` a new node."""
    node, base = target._node, target._base
    if node is old_node:
        return
    if old_node is not None and old_node.retainer is not None:
        node.retainer, old_node.retainer = old_node.retainer, None
    if base is not None and base._storage is target._storage:
        earlier = base._node
        base._node = target._base_node = Node(copy_slices, (earlier, node), _placements(target, base), base._array)
        if earlier is not None and earlier.retainer is not None:
            base._node.retainer, earlier.retainer = earlier.retainer, None


@method()
def _renew_view(view: Tensor) -> None:
    base: Any = view._base
    if base._storage is not view._storage:  # the base's data was replaced
        view._base = None
        return
    old_node, parent = view._node, node_of(base)
    view._base_node = parent
    view._node = parent and Node(as_strided_backward, (parent,), _placements(view, base), view._array)
    if parent and old_node:
        view._node.retainer, old_node.retainer = old_node.retainer, None


class Placement(NamedTuple):
    """Where a tensor lies in a flat block of memory, in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def end(self) -> int:
        return self.offset + 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides) if size)

    def within(self, flat: Tensor) -> Any:
        array = flat._array
        strides = [stride * array.itemsize for stride in self.strides]
        return flat._device.kernels.restrided(array[self.offset :], self.shape, strides)

    def may_repeat(self) -> bool:
        reach = 0
        for stride, size in sorted(zip(self.strides, self.shape)):
            if size > 1 and stride <= reach:
                return True
            reach += (size - 1) * stride
        return False


def _placements(view: Tensor, base: Tensor) -> tuple[Placement, Placement]:
    address, itemsize = view._device.kernels.address, view._array.itemsize
    own, whole = (
        Placement(array.shape, tuple(stride // itemsize for stride in array.strides), offset // itemsize)
        for array, offset in (
            (view._array, address(view._array) - address(base._array) if view._array.size else 0),
            (base._array, 0),
        )
    )
    return own, whole


def read_placed(flat: Tensor, placement: Placement) -> Tensor:
    """The elements of a contiguous vector that `placement` covers."""
    return record_view(flat, placement.within(flat), read_placed_backward, placement, len(flat))


def read_placed_backward(grad: Tensor, needs: Any, placement: Placement, length: int) -> tuple[Tensor]:
    return (write_placed(grad, placement, length),)


def write_placed(values: Tensor, placement: Placement, length: int) -> Tensor:
    """A vector of zeros, with `values` added where `placement` says."""
    kernels, array = values._device.kernels, values._array
    flat = wrap(kernels.zeros((length,), array.dtype), values._device)
    if array.size and placement.may_repeat():
        grids = kernels.xp.indices(placement.shape, sparse=True)
        places = placement.offset + sum(grid * stride for grid, stride in zip(grids, placement.strides))
        kernels.put(flat._array, [places], array, accumulate=True)
    elif array.size:
        kernels.copy_into(placement.within(flat), array)
    return record(flat, write_placed_backward, (values,), placement)


def write_placed_backward(grad: Tensor, needs: Any, placement: Placement) -> tuple[Tensor]:
    return (read_placed(grad.contiguous(), placement),)


def _shared_out(grad: Tensor, whole: Placement) -> Tensor:
    """Elements of an expanded base that are one in memory share its gradient evenly."""
    if not whole.may_repeat():
        return grad
    return grad / read_placed(write_placed(grad.new_ones(whole.shape), whole, whole.end()), whole)


def as_strided_backward(grad: Tensor, needs: Any, own: Placement, whole: Placement) -> tuple[Tensor]:
    return (_shared_out(read_placed(write_placed(grad, own, max(own.end(), whole.end())), whole), whole),)


def copy_slices(grad: Tensor, needs: Any, own: Placement, whole: Placement) -> tuple[Tensor | None, Tensor]:
    """The overwritten part's gradient goes to the new values, and the rest to the base as it was."""
    length = max(own.end(), whole.end())
    flat = write_placed(grad, whole, length)
    new_values = read_placed(flat, own).clone()
    if not needs[0]:
        return None, new_values
    if mode.enabled:
        flat = flat.masked_fill(write_placed(grad.new_ones(own.shape), own, length) != 0, 0)
    else:
        flat._device.kernels.copy_into(own.within(flat), 0)
    return _shared_out(read_placed(flat, whole), whole), new_values
