"""Data parallelism in which each rank stores only a shard of the parameters, gradients and optimizer state (ZeRO-3)."""

import math
from collections.abc import Callable
from typing import Any

from distnn import distributed as dist
from distnn.autograd import no_grad
from distnn.autograd.engine import at_end_of_backward, current_pass
from distnn.autograd.graph import Claim
from distnn.core.placement import SHARDS, Split, placement_of
from distnn.core.tensor import Tensor
from distnn.distributed.world import resolve
from distnn.nn import Module
from distnn.parallel.data_parallel import DistributedDataParallel
from distnn.parallel.gathered import StandIn
from distnn.parallel.paging import build_in_shards
from distnn.parallel.reducer import Reducer
from distnn.parallel.replicas import broadcast_all, check_replicated, check_same_structure
from distnn.parallel.shards import shard_split
from distnn.parallel.splits import add_split, local_part, whole_shape
from distnn.utils.data import DistributedLoader

__all__ = ["FullyShardedDataParallel", "fully_shard"]

_REPLICATED_SHARE = 0.03  # of a rank's parameters: the smallest stay whole, and are averaged together
_KEPT_IN_BACKWARD = 4  # gathered parameters; frozen ones get no gradient whose arrival would release them


class _Gatherer:
    """Puts the stand-ins in place for the extent of any module's call or of a backward pass, and releases them."""

    def __init__(self, module: Module, splits: dict[Tensor, Split], reducer: Reducer) -> None:
        self._reducer, self._depth = reducer, 0
        self._pass: object = None
        self._gathered: list[StandIn] = []
        stand_ins = {
            parameter: StandIn(parameter, split, number, self)
            for number, (parameter, split) in enumerate(splits.items())
        }
        self._places = [
            (owner.__dict__, name, stand_ins[parameter])
            for owner in module.modules()
            for name, parameter in owner._parameters.items()
            if parameter in stand_ins
        ]
        for owner in module.modules():  # the hooks keep this alive, so the model works without its wrapper too
            if any(parameter in stand_ins for parameter in owner.parameters()):
                owner.register_forward_pre_hook(lambda *_: self.enter(), prepend=True)
                owner.register_forward_hook(lambda *_: self.leave(), always_call=True)

    def _swap(self, in_use: bool) -> None:
        for attributes, name, stand_in in self._places:
            stand_in.refresh()
            attributes[name] = stand_in if in_use else stand_in.parameter

    def enter(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self.release()  # `autograd.grad` may have left some behind, and the shards may have changed since
            self._swap(True)

    def leave(self) -> None:
        self._depth -= 1
        self.release()
        if not self._depth and current_pass() is None:
            self._swap(False)

    def begin_backward(self) -> Claim:
        if self._pass is not current_pass():  # a checkpointed function may use parameters outside any module's call
            self._pass = current_pass()
            self._swap(True)
            at_end_of_backward(self._end_backward, always=True)
        return self._reducer.weighting.begin()

    def _end_backward(self) -> None:
        self.release()
        self._swap(self._depth > 0)

    def note_gathered(self, stand_in: StandIn) -> None:
        if not self._depth and len(self._gathered) >= _KEPT_IN_BACKWARD:
            self._gathered.pop(0).release()
        self._gathered.append(stand_in)

    def release(self) -> None:
        while self._gathered:
            self._gathered.pop().release()


class FullyShardedDataParallel(DistributedDataParallel):
    """What `fully_shard` returns. `parameters()` gives this rank's shards."""

    def _check_replicated(self) -> None:
        """`fully_shard` has, before it split the parameters."""

    def join(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError("every rank must take every step of a fully sharded model; use a DistributedLoader")

    def __getstate__(self) -> dict[str, Any]:
        if self._reducer is not None:
            raise RuntimeError("a fully sharded model cannot be copied or pickled; use parallel.full_state_dict(model)")
        return super().__getstate__()


def _worth_sharding(parameters: list[Tensor], elsewhere: int, ranks: int) -> list[Tensor]:
    room, small = _REPLICATED_SHARE * (elsewhere + sum(parameter.numel() for parameter in parameters) / ranks), set()
    for parameter in sorted(parameters, key=Tensor.numel):
        room -= parameter.numel()
        if room >= 0 or parameter.numel() < ranks:
            small.add(parameter)
    return [parameter for parameter in parameters if parameter not in small]


def fully_shard(
    model: Module | Callable[[], Module],
    group: dist.ProcessGroup | None = None,
    *,
    loader: DistributedLoader | None = None,
) -> FullyShardedDataParallel:
    """Like `DistributedDataParallel`, but a parameter is whole only while a layer uses it.

    Given a function that builds the model, no rank ever holds all of it, and the values are those that the function
    gives in one process. Make the optimizer afterwards.
    All ranks must run every forward pass, in evaluation too.
    """
    group = resolve(group)
    ranks = dist.get_world_size(group)
    splits: dict[Tensor, Split] = {}
    if isinstance(model, Module):
        module = model
    elif ranks == 1:
        module = model()
    else:
        module, splits = build_in_shards(model, group)
    if any(split.level == SHARDS for parameter in module.parameters() for split in placement_of(parameter)):
        raise ValueError(
            "the model is sharded already; one call of fully_shard, on the whole model, shards every layer"
        )
    if ranks > 1:
        check_replicated(module.parameters(), group, "fully_shard")
        whole = [(name, parameter) for name, parameter in module.named_parameters() if parameter not in splits]
        check_same_structure(whole, group)
        # The ranks' shards differ in size, and all must come to the same choice.
        elsewhere = sum(math.prod(whole_shape(shard.shape, [split])) for shard, split in splits.items()) // ranks
        with no_grad():
            for parameter in _worth_sharding([parameter for _, parameter in whole], elsewhere, ranks):
                broadcast_all([parameter], 0, group)
                splits[parameter] = shard_split(parameter.shape, group)
                parameter.data, parameter.grad = local_part(parameter, [splits[parameter]]), None
        splits = {parameter: splits[parameter] for parameter in module.parameters() if parameter in splits}
        for parameter, split in splits.items():
            add_split(parameter, split)
    wrapper = FullyShardedDataParallel(module, process_group=group, loader=loader)
    if wrapper._reducer is not None:
        _Gatherer(module, splits, wrapper._reducer)
    return wrapper
