"""Cut tensors into the parts that ranks hold, and put them together again. See `distnn.core.placement`."""

from collections.abc import Sequence

from distnn import distributed as dist
from distnn.autograd import no_grad
from distnn.core import dtypes
from distnn.core.placement import Split, placement_of
from distnn.core.tensor import Tensor
from distnn.ops.creation import tensor
from distnn.ops.joining import cat

Ranges = tuple[tuple[range, ...], ...]


def _reduce(figure: float, op: str, group: dist.ProcessGroup) -> float:
    value = tensor(figure, dtype=dtypes.float64)
    dist.all_reduce(value, getattr(dist.ReduceOp, op.upper()), group)
    return value.item()


def make_split(
    level: int, group: dist.ProcessGroup, dim: int | None = None, ranges: Ranges = (), counted: bool = True
) -> Split:
    return Split(level, group, _reduce, dim, ranges, counted)


def add_split(parameter: Tensor, split: Split) -> None:
    parameter.placement = tuple(sorted((*placement_of(parameter), split), key=lambda each: each.level))


def whole_shape(shape: Sequence[int], placement: Sequence[Split]) -> tuple[int, ...]:
    """The shape in the serial model of a part of this shape."""
    sizes = list(shape)
    for split in placement:
        if split.dim is not None:
            sizes[split.dim] = sum(len(run) for runs in split.ranges for run in runs)
    return tuple(sizes)


@no_grad()
def local_part(whole: Tensor, placement: Sequence[Split]) -> Tensor:
    """This rank's part of a tensor of the serial model. It makes no collective call."""
    for split in reversed(placement):
        if split.dim is not None:
            runs = split.ranges[dist.get_rank(split.group)]
            whole = cat([whole.narrow(split.dim, run.start, len(run)) for run in runs], split.dim)
    return whole


@no_grad()
def gather_whole(part: Tensor, placement: Sequence[Split]) -> Tensor:
    """The serial model's tensor, from each rank's part of it. A collective over the groups that split it."""
    for split in placement:
        if split.dim is None:
            continue
        whole = part.new_empty(whole_shape(part.shape, [split]))
        for rank, runs in enumerate(split.ranges):
            sizes = list(map(len, runs))
            shape = (*part.shape[: split.dim], sum(sizes), *part.shape[split.dim + 1 :])
            theirs = part.detach() if rank == dist.get_rank(split.group) else part.new_empty(shape)
            dist.broadcast(theirs, dist.get_global_rank(split.group, rank), split.group)
            for run, piece in zip(runs, theirs.split(sizes, split.dim)):
                whole.narrow(split.dim, run.start, len(run)).copy_(piece)
        part = whole
    return part
