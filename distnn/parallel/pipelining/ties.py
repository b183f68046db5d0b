"""Parameters that stages on different ranks share."""

from collections import defaultdict
from collections.abc import Sequence

from distnn import distributed as dist
from distnn.core.placement import SHARDS, STAGES, placement_of
from distnn.core.tensor import Tensor
from distnn.nn import Parameter
from distnn.ops.creation import tensor, zeros_like
from distnn.parallel.pipelining.partition import Layers
from distnn.parallel.replicas import broadcast_all
from distnn.parallel.splits import add_split, gather_whole, local_part, make_split


class Ties:
    """Places this rank's parameters. Each rank that shares one keeps a copy, and the copies' gradients are summed."""

    def __init__(self, stages: Sequence[Layers], group: dist.ProcessGroup) -> None:
        rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        holders: defaultdict[Parameter, set[int]] = defaultdict(set)
        for number, layers in enumerate(stages):
            for _, layer in layers:
                for parameter in layer.parameters():
                    holders[parameter].add(number % ranks)
        self._shared: list[tuple[Tensor, dist.ProcessGroup]] = []
        groups: dict[frozenset[int], dist.ProcessGroup] = {}
        for parameter, among in holders.items():
            if rank not in among:
                continue
            add_split(parameter, make_split(STAGES, group, counted=rank == min(among)))
            if len(among) > 1:
                if (key := frozenset(among)) not in groups:
                    groups[key] = dist.new_group([dist.get_global_rank(group, holder) for holder in sorted(among)])
                broadcast_all([parameter], 0, groups[key])
                self._shared.append((parameter, groups[key]))

    def before_step(self) -> None:
        """A gradient left from earlier steps must enter the sum once."""
        for parameter, group in self._shared:
            if dist.get_rank(group):
                parameter.grad = None

    def sum_gradients(self) -> None:
        for parameter, group in self._shared:
            exists = tensor(parameter.grad is not None)
            dist.all_reduce(exists, dist.ReduceOp.MAX, group)
            if exists:
                grad = parameter.grad = zeros_like(parameter) if parameter.grad is None else parameter.grad
                shards = [split for split in placement_of(parameter) if split.level == SHARDS]  # each stage has its own
                whole = gather_whole(grad, shards)
                dist.all_reduce(whole, group=group)
                if shards:
                    grad.copy_(local_part(whole, shards))
