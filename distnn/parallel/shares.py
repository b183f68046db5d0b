"""Means over a batch that the ranks hold unequal shares of."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from distnn import distributed as dist
from distnn.autograd.engine import current_pass
from distnn.autograd.graph import Claim, Leaf, Node, next_sequence, node_of
from distnn.core import dtypes
from distnn.core.nesting import tensors_in
from distnn.core.tensor import Tensor
from distnn.ops.creation import empty, tensor, zeros_like
from distnn.utils.data import DistributedLoader

__all__ = ["global_mean"]


def global_mean(total: Any, count: Any, group: dist.ProcessGroup | None = None) -> float:
    """The sum of all ranks' `total` over the sum of their `count`. A rank whose count is zero adds nothing."""
    sums = tensor([float(total) if count else 0.0, float(count)], dtype=dtypes.float64)
    dist.all_reduce(sums, group=group)
    return (sums[0] / sums[1]).item()


_EVEN, _LOADED, _COUNTED = range(3)  # where a weight comes from; a later source overrules an earlier one
_NOTHING = empty(0)


def check_not_read_ahead(loader: DistributedLoader | None) -> None:
    """For a training step. The loader knows only its latest batch's shares, which differ from others' if uneven."""
    if loader is not None and loader.step == 0 and loader.weight != 1:
        raise RuntimeError(
            "the loader has finished its epoch, so this batch's share of the samples is not known; fetch each batch "
            "just before its forward pass, and use the loader's num_workers to read ahead"
        )


class _Forward:
    def __init__(self, loader: DistributedLoader | None) -> None:
        self.weight, self.source = (1.0, _EVEN) if loader is None else (loader.weight, _LOADED)
        self.batch = None if loader is None else (loader.epoch, loader.step)
        self._sequence = next_sequence()

    def claim(self, is_reached: bool) -> Claim:
        """A weight of zero yields to another batch's, whose gradient it would wipe out."""
        return Claim((is_reached and self.source != _EVEN, self.source, self.weight > 0, self._sequence), self.weight)


class _Anchor(NamedTuple):
    """The sink of a leaf that a forward pass's outputs lead to. It gets no gradient, but hears of backward passes,
    even of those that reach no parameter.
    """

    weighting: "Weighting"
    forward: _Forward

    def begin(self) -> Claim:
        return self.weighting.begin(self.forward)


class Weighting:
    """Scales each backward pass by this rank's share of the batch, relative to an even share.

    The average of the ranks' gradients of a mean loss is then the gradient of the mean over the whole batch.
    """

    def __init__(
        self, loader: DistributedLoader | None, group: dist.ProcessGroup | None, on_backward: Callable[[], None]
    ) -> None:
        self._loader, self._group, self._on_backward = loader, group, weakref.WeakMethod(on_backward)
        self._latest = _Forward(None)
        self._uncounted: weakref.WeakSet[_Forward] = weakref.WeakSet()
        self._pass: object = None
        self._leading = self._latest.claim(False)  # of this model's claims on the running backward pass

    @property
    def has_samples(self) -> bool:
        return self._loader is None or self._loader.weight > 0

    def note_forward(self, result: Any) -> None:
        forward = self._latest = _Forward(self._loader)
        self._uncounted.add(forward)
        anchor: Any = Leaf(_NOTHING)
        anchor.sink = _Anchor(self, forward)
        for output in tensors_in(result):
            if output._spread is not None:  # reading its node would gather it
                output = output._spread.own_part()
            node = node_of(output)
            if node is not None and not node.is_leaf:
                output._node = Node(self._output_backward, (node, anchor), (forward,), output._array)
                output._node.retainer, node.retainer = node.retainer, None

    def _output_backward(self, grad: Tensor, needs: Any, forward: _Forward) -> tuple[Tensor]:
        """A forward pass of another batch keeps its own weight."""
        factor = self._leading.factor
        if needs[1] is None or not factor or forward.weight == factor:
            return (grad,)
        return (grad * (forward.weight / factor) if forward.weight else zeros_like(grad),)

    def weigh_by(self, count: Any) -> float:
        own = float(count) if self.has_samples else 0.0
        if not own >= 0:
            raise ValueError(f"a count cannot be negative, but got {own}")
        mean = global_mean(own, 1, self._group)
        for forward in {self._latest, *self._uncounted}:
            if forward.batch == self._latest.batch:
                forward.weight, forward.source = own / mean if mean else 0.0, _COUNTED
        self._uncounted.clear()
        return mean * dist.get_world_size(self._group)

    def begin(self, reached: _Forward | None = None) -> Claim:
        """As a `Sink`'s. A backward pass that goes through no forward pass's outputs belongs to the latest."""
        if self._pass is not current_pass():
            self._pass, self._leading = current_pass(), self._latest.claim(False)
            if (on_backward := self._on_backward()) is not None:
                on_backward()
        if reached is not None:
            self._leading = max(self._leading, reached.claim(True))
        return self._leading
