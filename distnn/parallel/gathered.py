"""The stand-in that takes a sharded parameter's place in its modules while they run.

Reading its array gathers the whole parameter. The graph saves only where a tensor lies in that array, and gathers it
again in backward. So any code that a serial model may hold works, and a view that outlives the layer merely keeps its
memory alive.
"""

import weakref
from typing import Any

from distnn.autograd.aliasing import Placement
from distnn.autograd.engine import add_to_grad, deliver, pass_factor
from distnn.autograd.graph import Claim, Leaf
from distnn.core.placement import Split
from distnn.core.size import Size
from distnn.core.tensor import Storage, Tensor, wrap
from distnn.ops.creation import zeros_like
from distnn.parallel.shards import Exchange
from distnn.parallel.splits import local_part, whole_shape


class _GatheredStorage(Storage):
    """Of one gathering. It counts changes together with the shard."""

    is_refillable = True

    def __init__(self, stand_in: "StandIn", array: Any) -> None:
        self._stand_in, self._address = weakref.proxy(stand_in), stand_in._device.kernels.address(array)
        self._parameter = stand_in.parameter
        self.is_changed = self.is_released = False

    @property
    def version(self) -> int:
        return self._parameter._storage.version

    @version.setter
    def version(self, version: int) -> None:
        if self.is_released:
            raise RuntimeError("a view of a sharded parameter was changed in place after its layer had finished")
        self._parameter._storage.version, self.is_changed = version, True

    def locate(self, array: Any) -> Placement:
        offset = self._parameter._device.kernels.address(array) - self._address if array.size else 0
        return Placement(array.shape, tuple(step // array.itemsize for step in array.strides), offset // array.itemsize)

    def refill(self, placement: Placement) -> Any:
        return placement.within(wrap(self._stand_in._array.reshape(-1), self._parameter._device))


class _Sink:
    def __init__(self, stand_in: "StandIn") -> None:
        self._stand_in = weakref.proxy(stand_in)

    def begin(self) -> Claim:
        return self._stand_in.owner.begin_backward()

    def destination(self) -> None:
        return None

    def accumulate(self, tensor: Tensor, grad: Tensor) -> None:
        stand_in = self._stand_in
        stand_in.owner.release()
        shard = stand_in.exchange.average(grad if pass_factor() else zeros_like(grad))
        stand_in.is_delivering = True
        try:
            deliver(stand_in.parameter._node, shard)
        finally:
            stand_in.is_delivering = False


class _ShardSink(_Sink):
    """A term that is computed from the shard itself is not averaged, so it must not be weighted either."""

    def accumulate(self, tensor: Tensor, grad: Tensor) -> None:
        factor = 1 if self._stand_in.is_delivering else pass_factor()
        if not factor:
            raise RuntimeError(
                "the loss reads a sharded parameter outside the model's call, and this rank has no samples to compute "
                "that term with; compute it in `forward`, or use the optimizer's weight_decay"
            )
        add_to_grad(tensor, grad if factor == 1 else grad / factor)


class StandIn(Tensor):
    def __init__(self, parameter: Tensor, split: Split, number: int, owner: Any) -> None:
        self.parameter, self.exchange, self.owner = parameter, Exchange(split, number), weakref.proxy(owner)
        self._whole: tuple[Any, _GatheredStorage] | None = None
        self._shard_node: Any = None
        self.is_delivering = False

    def refresh(self) -> None:
        """Follow the shard's device, dtype and `requires_grad`."""
        parameter = self.parameter
        self._device = parameter._device
        if parameter._node is not self._shard_node:
            self._shard_node, self._node = parameter._node, None
            if parameter._node is not None:
                leaf = self._node = Leaf(parameter)
                leaf.shape, leaf.retainer, leaf.sink = tuple(self.shape), weakref.ref(self), _Sink(self)
                parameter._node.sink, parameter._node.stand_in = _ShardSink(self), leaf

    def _gathered(self) -> tuple[Any, _GatheredStorage]:
        if self._whole is None:
            array = self.exchange.gather(self.parameter._array, self._device)
            self._whole = array, _GatheredStorage(self, array)
            self.owner.note_gathered(self)
        return self._whole

    def release(self) -> None:
        """Let go of the whole array, keeping any change to this rank's part of it."""
        (array, storage), self._whole = self._gathered(), None
        storage.is_released = True
        if storage.is_changed:
            own = local_part(wrap(array, self._device), [self.exchange.split])
            self._device.kernels.copy_into(self.parameter._array, own._array)

    _array = property(lambda self: self._gathered()[0])
    _storage = property(lambda self: self._gathered()[1])
    shape = property(lambda self: Size(whole_shape(self.parameter.shape, [self.exchange.split])))
    dtype = property(lambda self: self.parameter.dtype)
    data = property(Tensor.detach)  # so that changes through it reach the shard
