"""Keep the ranks' copies of a model equal, and notice when they are not."""

from collections.abc import Iterable, Sequence

from distnn import distributed as dist
from distnn.autograd import no_grad
from distnn.core import dtypes
from distnn.core.placement import SHARDS, placement_of
from distnn.core.tensor import Tensor
from distnn.nn import Module, Parameter
from distnn.ops.creation import tensor
from distnn.ops.joining import stack
from distnn.utils.data import DistributedLoader

_BATCHED_BYTES = 1 << 16  # smaller tensors travel together
_DRIFT = 1e-5  # of a parameter's norm; ranks on different processors may round differently

Named = Sequence[tuple[str, Tensor]]


def replicated_parameters(module: Module) -> Named:
    """Those that every data-parallel rank holds a copy of."""
    named = module.named_parameters()
    return [(name, x) for name, x in named if all(split.level != SHARDS for split in placement_of(x))]


def check_replicated(parameters: Iterable[Tensor], group: dist.ProcessGroup | None, user: str) -> None:
    """The ranks of `group` must hold the same parts of the same parameters."""
    ranks = set(dist.get_process_group_ranks(group))
    for other in {split.group for parameter in parameters for split in placement_of(parameter)}:
        if len(common := ranks.intersection(other.ranks)) > 1:
            raise ValueError(
                f"{user} needs the same parameters on all ranks of its group, but ranks {sorted(common)} hold "
                "different parts of the model; give it the group of the Mesh's data axis"
            )


def check_same_structure(named: Named, group: dist.ProcessGroup | None) -> None:
    own = [f"{name} ({x.dtype} {list(x.shape)}{', frozen' * (not x.requires_grad)})" for name, x in named]
    everyone: list = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyone, own, group)
    for rank, theirs in enumerate(everyone):
        if theirs != everyone[0]:
            first, other = next(
                pair for pair in zip([*everyone[0], "nothing more"], [*theirs, "nothing more"]) if len(set(pair)) > 1
            )
            raise RuntimeError(f"the ranks' models differ: where rank 0 has {first}, rank {rank} has {other}")


@no_grad()
def broadcast_all(tensors: Iterable[Tensor], source: int, group: dist.ProcessGroup | None) -> None:
    """Copy from the group's rank `source`. Graphs that saved the tensors stay usable."""
    source = dist.get_global_rank(group, source)
    small: dict[dtypes.dtype, list[Tensor]] = {}
    for each in tensors:
        if each.numel() * each.element_size() < _BATCHED_BYTES:
            small.setdefault(each.dtype, []).append(each)
        else:
            dist.broadcast(each.data, source, group)
    for members in small.values():
        kernels = members[0]._device.kernels
        flat = members[0].new_empty(sum(each.numel() for each in members))
        parts, start = [], 0
        for each in members:
            parts.append(flat._array[start : start + each.numel()].reshape(each._array.shape))
            start += each.numel()
        sends = dist.get_rank() == source
        for each, part in zip(members, parts) if sends else ():
            kernels.copy_into(part, each._array)
        dist.broadcast(flat, source, group)
        for each, part in () if sends else zip(members, parts):
            kernels.copy_into(each._array, part)


def check_none_added(named: Named, module: Module) -> None:
    known = {parameter for _, parameter in named}
    for name, parameter in replicated_parameters(module):
        if isinstance(parameter, Parameter) and parameter.requires_grad and parameter not in known:
            raise RuntimeError(
                f"`{name}` was added to the model after it was wrapped, so its gradient is not averaged; wrap it again"
            )


def check_in_step(loader: DistributedLoader, group: dist.ProcessGroup | None) -> None:
    own, places = tensor([loader.epoch, loader.step]), tensor([[0, 0]] * dist.get_world_size(group))
    dist.all_gather_into_tensor(places.view(-1), own, group)
    if (places != own).any():
        raise RuntimeError(
            f"the ranks' loaders are out of step, at (epoch, step) {places.tolist()}. Each `iter(loader)` starts an "
            "epoch, so all ranks must do that equally often."
        )


@no_grad()
def first_drifted(named: Named, group: dist.ProcessGroup | None) -> str | None:
    """The name of the first tensor whose sum or norm differs between the ranks."""
    if not named:
        return None
    figures = tensor(
        [[x.sum(dtype=_wide(x)).item(), x.norm(dtype=_wide(x)).item()] for _, x in named], dtype=dtypes.float64
    )
    extremes = stack([figures, -figures]).nan_to_num_(0, 0, 0)
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    for (name, _), spread, (_, norm) in zip(named, extremes.sum(0).amax(1).tolist(), extremes[0].tolist()):
        if spread > _DRIFT * norm:
            return name
    return None


def check_not_drifted(named: Named, group: dist.ProcessGroup | None) -> None:
    if (name := first_drifted(named, group)) is not None:
        raise RuntimeError(
            f"the replicas have drifted apart: `{name}` differs between ranks. Every rank must change its "
            "parameters alike: check for steps that only some ranks take, learning rates from a rank's own loss, "
            "weights loaded on one rank, and an optimizer step after `no_sync()`."
        )


def _wide(x: Tensor) -> dtypes.dtype:
    return dtypes.promote_types(x.dtype, dtypes.float32)
