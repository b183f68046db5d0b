"""The graph: one node for each tensor that requires a gradient, pointing at the nodes of its inputs.

Nothing points back, so there are no reference cycles. An op joins the graph with

    record(result, backward, inputs, *saved)

and `backward(grad, needs, *saved)` returns a gradient or None for each input. `needs[i]` is true if input i wants one.
A gradient is a new tensor or an alias of `grad`; it may still be broadcast or of another dtype.
Saved tensors are checked against in-place changes. Written with tensor ops, `backward` is itself differentiable.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from distnn.autograd import anomaly
from distnn.autograd.modes import mode
from distnn.core.dtypes import FLOATS
from distnn.core.tensor import Tensor, wrap

Backward = Callable[..., Sequence[Any]]

next_sequence = itertools.count().__next__
UNTRACKED = object()  # the `_base_node` of a view that was made while no graph was recorded


class Saved:
    """A tensor as it was when an op used it."""

    __slots__ = ("array", "device", "is_result", "node", "private", "storage", "version")

    def __init__(self, tensor: Tensor, is_result: bool = False) -> None:
        storage = self.storage = tensor._storage
        storage.held = True
        self.array, self.version, self.device, self.private = (
            tensor._array,
            storage.version,
            tensor._device,
            tensor._private,
        )
        self.is_result, self.node = is_result, None if is_result else tensor._node
        if storage.is_refillable:
            self.array = storage.locate(self.array)

    def check(self, user: "Node") -> None:
        if self.storage.version != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a tensor of shape {list(self.array.shape)}, which {user.name()} saved, "
                f"is at version {self.storage.version}; expected version {self.version} instead"
            )

    def unpack(self, user: "Node") -> Tensor:
        if self.storage.version != self.version:
            self.check(user)
        storage = self.storage
        tensor = wrap(storage.refill(self.array) if storage.is_refillable else self.array, self.device, storage)
        tensor._node, tensor._private = user if self.is_result else self.node, self.private
        return tensor


class Node:
    """Turns the gradient of one result into those of its inputs."""

    __slots__ = ("__weakref__", "backward", "dtype", "hooks", "parents", "retainer", "saved", "sequence", "shape")
    shape: Any
    dtype: Any
    is_leaf = False
    sink: Any = None  # see `Leaf`
    stand_in: Any = None
    after_hooks: Any = None

    def __init__(self, backward: Any, parents: Sequence["Node | None"], saved: Sequence[Any], array: Any) -> None:
        self.backward, self.parents, self.sequence = backward, parents, next_sequence()
        self.saved: Sequence[Any] | None = saved
        self.hooks: dict[int, Callable[..., Any]] | None = None
        self.retainer: weakref.ref[Tensor] | None = None  # the tensor whose `.grad` keeps the gradient
        # A node with several results has neither; its gradient is a dict by result number.
        self.shape, self.dtype = (None, None) if array is None else (array.shape, array.dtype)
        if anomaly.enabled:
            anomaly.note_origin(self)

    def run(self, grad: Any, needs: Sequence[Any]) -> Sequence[Any]:
        saved = self.saved
        if saved is None:
            raise self.freed()
        arguments = []
        for item in saved:
            arguments.append(item.unpack(self) if type(item) is Saved else item)
        return self.backward(grad, needs, *arguments)

    def release(self) -> None:
        """Free the saved tensors. A node that has none can run again."""
        if self.saved and Saved in map(type, self.saved):
            self.saved = None

    def freed(self) -> RuntimeError:
        return RuntimeError(
            f"Trying to backward through the graph a second time, but {self.name()} has freed its saved tensors. "
            "Pass retain_graph=True to the first backward."
        )

    def name(self) -> str:
        return self.backward.__name__.title().replace("_", "") + "0"

    @property
    def next_functions(self) -> tuple[tuple["Node | None", int], ...]:
        return tuple((node.parents[0], node.backward) if type(node) is Port else (node, 0) for node in self.parents)

    def __repr__(self) -> str:
        return f"<{self.name()} object at {id(self):#x}>"


class Port(Node):
    """One of an op's several results. `backward` is its number, and its parent is the op's node."""

    __slots__ = ()

    def run(self, grad: Any, needs: Sequence[Any]) -> Sequence[Any]:
        grad._storage.held = True  # the op's node may pass it on as it is
        return ({self.backward: grad},)

    def name(self) -> str:
        return self.parents[0].name()  # type: ignore[union-attr]


class Claim(NamedTuple):
    """A factor to scale a whole backward pass by. Of several, the one with the highest priority applies."""

    priority: tuple[Any, ...]
    factor: float


class Sink(Protocol):
    """Takes charge of a leaf's gradient, for a parallel wrapper. `autograd.grad` bypasses it."""

    def begin(self) -> Claim:
        """A backward pass that reaches the leaf is starting."""

    def destination(self) -> Any:
        """Memory to compute the gradient straight into, or None."""

    def accumulate(self, tensor: Tensor, grad: Tensor) -> None:
        """In place of `engine.add_to_grad`."""


class Leaf(Node):
    """Adds its gradient to the `.grad` of `retainer`, then calls `after_hooks` with that tensor."""

    __slots__ = ("after_hooks", "sink", "stand_in")
    is_leaf = True

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(None, (), (), tensor._array)
        self.retainer = weakref.ref(tensor)
        self.after_hooks: dict[int, Callable[..., Any]] = {}
        self.sink: Sink | None = None
        self.stand_in: Leaf | None = None  # the leaf that graphs use in the place of a sharded parameter's

    @property
    def variable(self) -> Tensor | None:
        return self.retainer() if self.retainer else None

    def name(self) -> str:
        return "AccumulateGrad"


def node_of(tensor: Tensor) -> Node | None:
    """A tensor's node. A view's is renewed here if its base was changed in place since."""
    base = tensor._base
    if base is not None and tensor._base_node is not base._node and tensor._base_node is not UNTRACKED:
        tensor._renew_view()
    return tensor._node


def parents_of(inputs: Sequence[Any]) -> list[Node | None] | None:
    """The inputs' nodes (None for what is no tensor), or None if an op on them needs no node of its own."""
    if not mode.enabled:
        return None
    parents, tracked = [], False
    for tensor in inputs:
        node = (tensor._node if tensor._base is None else node_of(tensor)) if isinstance(tensor, Tensor) else None
        parents.append(node)
        if node is not None:
            tracked = True
    return parents if tracked else None


def attach(result: Tensor, backward: Backward, parents: Sequence[Node | None], *saved: Any) -> Tensor:
    """`record`, for an op that has asked `parents_of` already in order to save less."""
    array = result._array
    if array.dtype in FLOATS:
        items = []
        for item in saved:
            items.append(Saved(item, item is result) if isinstance(item, Tensor) else item)
        result._node = Node(backward, parents, items, array)
    return result


def record(result: Tensor, backward: Backward, inputs: Sequence[Tensor | None], *saved: Any) -> Tensor:
    parents = parents_of(inputs)
    return result if parents is None else attach(result, backward, parents, *saved)


def record_several(results: Sequence[Tensor], backward: Backward, inputs: Sequence[Tensor | None], *saved: Any) -> None:
    """`record` for several results. `backward` gets a dict of the gradients that arrived, by result number."""
    if (parents := parents_of(inputs)) is not None:
        items = [Saved(item) if isinstance(item, Tensor) else item for item in saved]
        connect(results, Node(backward, parents, items, None))


def connect(results: Sequence[Any], node: Node) -> None:
    """Make `node` the source of each of `results` that is a floating-point tensor."""
    for number, result in enumerate(results):
        if isinstance(result, Tensor) and result._array.dtype in FLOATS:
            result._node = Port(number, (node,), (), result._array)
