"""Average gradients over the ranks at the end of each backward pass, or during it where they cross hosts."""

import weakref
from typing import Any

from distnn import distributed as dist
from distnn.autograd.engine import add_to_grad, at_end_of_backward, current_pass, pass_factor
from distnn.autograd.graph import Claim
from distnn.autograd.modes import mode
from distnn.core import dtypes
from distnn.core.tensor import Tensor, wrap
from distnn.nn import Module
from distnn.ops.creation import tensor, zeros_like
from distnn.parallel.buckets import HINT, Bucket, Slot, fill_buckets
from distnn.parallel.replicas import (
    broadcast_all,
    check_in_step,
    check_none_added,
    check_not_drifted,
    replicated_parameters,
)
from distnn.parallel.shares import Weighting
from distnn.utils.data import DistributedLoader

_DRIFT_PERIOD = 64  # averagings between checks, once the first few, at powers of two, are past


class _Sink:
    """A parameter's link to its slot. It holds the reducer weakly, so that there is no cycle."""

    def __init__(self, reducer: "Reducer", bucket: int, slot: Slot, parameter: Tensor) -> None:
        self._reducer: Any = weakref.proxy(reducer)
        self._bucket, self._slot, self._parameter = bucket, slot, weakref.ref(parameter)

    def begin(self) -> Claim:
        return self._reducer.weighting.begin()

    def destination(self) -> Any:
        parameter = self._parameter()
        if parameter is None or parameter._grad is not None or parameter._node.hooks or not self._slot.is_free():
            return None
        return self._slot.lend() if self._reducer.is_in_backward() else None

    def accumulate(self, tensor: Tensor, grad: Tensor) -> None:
        reducer, slot = self._reducer, self._slot
        reducer.before_accumulating(self._bucket, slot)
        if not pass_factor():  # a stand-in's gradient may be NaN, which no weight would cancel
            grad = zeros_like(grad)
        if tensor._grad is None and not mode.enabled and slot.is_free():
            tensor._grad = wrap(slot.lend(), tensor._device)
            tensor._device.kernels.copy_into(tensor._grad._array, grad._array)
        else:
            add_to_grad(tensor, grad)


def _detach(links: list[tuple[Any, _Sink]]) -> None:
    while links:
        leaf, sink = links.pop()
        if leaf.sink is sink:
            leaf.sink = None


class Reducer:
    """Communicates only inside backward passes, on a group of its own, and always in one order of buckets."""

    def __init__(
        self,
        module: Module,
        group: dist.ProcessGroup | None,
        loader: DistributedLoader | None,
        bucket_bytes: float,
        shares_buffers: bool,
    ) -> None:
        self.group = dist.new_group(dist.get_process_group_ranks(group))
        self._loader = loader
        self.weighting = Weighting(loader, self.group, self._begin)
        self.synchronises = True
        self.wire_dtype: dtypes.dtype | None = None
        self.join: Any = None  # the `Join` in force
        self._named = replicated_parameters(module)
        self._module, self._bucket_bytes, self._shares_buffers = module, bucket_bytes, shares_buffers
        self._pass: object = None
        self._averagings = 0
        self._allocated: list[Bucket] = []
        self._links: list[tuple[Any, _Sink]] = []
        weakref.finalize(self, _detach, self._links)
        self._allocate()

    def _allocate(self) -> None:
        """A collective. A parameter keeps a slot while it is frozen, since a GAN freezes some at every step."""
        placed = {parameter for bucket in self._allocated for parameter in bucket.parameters}
        members = [parameter for _, parameter in self._named if parameter.requires_grad or parameter in placed]
        self._allocated = [Bucket(some, self.group) for some in fill_buckets(members, self._bucket_bytes)]
        self._dtypes = {parameter: parameter.dtype for parameter in members}
        self._buffer_owners = [
            owner for owner in self._module.modules() if owner._buffer_names and self._shares_buffers
        ]
        self._leaves: list[Any] | None = None
        self.follow_parameters()

    def follow_parameters(self) -> None:
        """Notice parameters that were frozen, unfrozen or converted. It does not communicate."""
        leaves = [parameter._node for _, parameter in self._named]
        if leaves == self._leaves:
            return
        self._leaves = leaves
        _detach(self._links)
        self._is_outgrown = any(x.requires_grad and self._dtypes.get(x) is not x.dtype for _, x in self._named)
        self._buckets = [bucket for bucket in self._allocated if any(x.requires_grad for x in bucket.parameters)]
        for number, bucket in enumerate(self._buckets):
            for parameter, slot in bucket.trained():
                if self._dtypes[parameter] is parameter.dtype:
                    parameter._node.sink = _Sink(self, number, slot, parameter)
                    self._links.append((parameter._node, parameter._node.sink))

    def _prepare(self) -> None:
        for bucket in self._allocated:
            if bucket.is_started:  # by a pass that ended in an exception
                bucket.finish(delivers=False)
        self.follow_parameters()
        if self._is_outgrown:
            self._allocate()

    def is_in_backward(self) -> bool:
        return self._pass is not None and self._pass is current_pass()

    def _begin(self) -> None:
        self._pass = current_pass()
        self._prepare()
        self._overlaps = self.synchronises and self.group.spans_hosts and self.join is None and len(self._buckets) > 1
        self._waiting = [{slot for _, slot in bucket.trained()} for bucket in self._buckets if self._overlaps]
        self._started, self._is_stale = 0, False
        if self.synchronises:
            at_end_of_backward(self.average)

    def before_accumulating(self, number: int, slot: Slot) -> None:
        """Starts the buckets that are complete by now, and whose gradients' hooks have therefore run."""
        if not self._overlaps:
            return
        if number < self._started:  # a pass within the pass adds to a gradient that has left already
            self._is_stale = True
            if self._buckets[number].is_started:
                self._buckets[number].finish()
        while self._started < number and not self._waiting[self._started]:
            self._buckets[self._started].start(self.wire_dtype, overlaps=True)
            self._started += 1
        self._waiting[number].discard(slot)

    def average(self) -> None:
        """Average the gradients as they stand, and copy the buffers from one rank."""
        if not self.is_in_backward():
            self._prepare()
        source, scale = (0, 1) if self.join is None else self.join.roll_call(present=True)
        started, overlapped = (self._started, self._overlaps) if self.is_in_backward() else (0, False)
        self._exchange(started, overlapped, scale=scale)
        if overlapped:
            is_stale = tensor(self._is_stale)
            with dist.hint(HINT):
                dist.all_reduce(is_stale, dist.ReduceOp.MAX, self.group)
            if is_stale:  # averaging again leaves what was averaged as it is
                self._exchange(0, True)
        self.share_buffers(source)
        self._averagings += 1
        count = self._averagings
        if self.join is None and (count % _DRIFT_PERIOD == 0 or count & (count - 1) == 0):
            with dist.hint(HINT):
                if self._loader is not None:
                    check_in_step(self._loader, self.group)
                check_none_added(self._named, self._module)
                check_not_drifted(self._named, self.group)

    def shadow(self, source: int) -> None:
        """Match one `average` of the other ranks, adding nothing."""
        self._exchange(0, False, takes_part=False)
        self.share_buffers(source)

    def _exchange(self, started: int, overlaps: bool, takes_part: bool = True, scale: float = 1) -> None:
        for bucket in self._buckets[started:]:
            bucket.start(self.wire_dtype, overlaps, takes_part)
        for bucket in self._buckets:
            if bucket.is_started:
                bucket.finish(takes_part, scale)

    def share_buffers(self, source: int) -> None:
        if self._buffer_owners:
            buffers = [owner.__dict__[name] for owner in self._buffer_owners for name in owner._buffer_names]
            broadcast_all([buffer for buffer in buffers if buffer is not None], source, self.group)
