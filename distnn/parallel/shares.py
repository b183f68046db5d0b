"""Means over a batch that the ranks hold unequal shares of."""

import weakref
from collections.abc import Callable
from typing import Any

from distnn import distributed as dist
from distnn.autograd.graph import Leaf, Node, node_of
from distnn.core import dtypes
from distnn.core.nesting import tensors_in
from distnn.core.tensor import Tensor
from distnn.ops.creation import empty, tensor
from distnn.utils.data import DistributedLoader

__all__ = ["global_mean"]


def global_mean(total: Any, count: Any, group: dist.ProcessGroup | None = None) -> float:
    """The sum of all ranks' `total` over the sum of their `count`. A rank whose count is zero adds nothing."""
    sums = tensor([float(total) if count else 0.0, float(count)], dtype=dtypes.float64)
    dist.all_reduce(sums, group=group)
    return (sums[0] / sums[1]).item()


class _Forward:
    def __init__(self, weight: float) -> None:
        self.weight = weight


class Weighting:
    """Scales each backward pass by this rank's share of the batch, relative to an even share.

    The average of the ranks' gradients of a mean loss is then the gradient of the mean over the whole batch.
    """

    def __init__(
        self, loader: DistributedLoader | None, group: dist.ProcessGroup | None, on_backward: Callable[[], None]
    ) -> None:
        self._loader, self._group, self._on_backward = loader, group, weakref.WeakMethod(on_backward)
        self._latest = _Forward(1.0)
        self._live: weakref.WeakSet[_Forward] = weakref.WeakSet()
        # Each output leads to this leaf, so a backward pass is noticed even where it reaches no parameter.
        self._anchor = Leaf(empty(0))
        self._anchor.sink = weakref.proxy(self)
        self.factor = 1.0  # of the running backward pass

    @property
    def has_samples(self) -> bool:
        return self._loader is None or self._loader.weight > 0

    def note_forward(self, result: Any) -> None:
        forward = self._latest = _Forward(1.0 if self._loader is None else self._loader.weight)
        self._live.add(forward)
        for output in tensors_in(result):
            if output._spread is not None:  # reading its node would gather it
                output = output._spread.own_part()
            node = node_of(output)
            if node is not None and not node.is_leaf:
                output._node = Node(self._output_backward, (node, self._anchor), (forward,), output._array)
                output._node.retainer, node.retainer = node.retainer, None

    def _output_backward(self, grad: Tensor, needs: Any, forward: _Forward) -> tuple[Tensor]:
        """An earlier forward pass, of another batch, keeps its own weight."""
        rescales = needs[1] is not None and self.factor and forward.weight != self.factor
        return (grad * (forward.weight / self.factor) if rescales else grad,)

    def weigh_by(self, count: Any) -> float:
        own = float(count) if self.has_samples else 0.0
        if not own >= 0:
            raise ValueError(f"a count cannot be negative, but got {own}")
        mean = global_mean(own, 1, self._group)
        self._latest.weight = own / mean if mean else 0.0
        return mean * dist.get_world_size(self._group)

    def begin(self) -> float:
        """As a `Sink`'s."""
        self.factor = self._latest.weight
        if (on_backward := self._on_backward()) is not None:
            on_backward()
        return self.factor
