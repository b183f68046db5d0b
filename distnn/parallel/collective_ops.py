"""Collectives that take part in autograd."""

from typing import Any

from distnn import distributed as dist
from distnn.autograd.graph import record
from distnn.core.placement import Split
from distnn.core.tensor import Tensor, wrap
from distnn.parallel.splits import gather_whole, local_part


def _summed(input: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    result = wrap(input._device.kernels.copy(input._array), input._device)
    dist.all_reduce(result, group=group)
    return result


def all_sum(input: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """The sum over ranks, where each rank's loss is a term of the whole: the gradient is summed too."""
    return record(_summed(input, group), all_sum_backward, (input,), group)


def all_sum_backward(grad: Tensor, needs: Any, group: dist.ProcessGroup | None) -> tuple[Tensor]:
    return (all_sum(grad, group),)


def sum_partials(input: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """The sum over ranks, where all go on to compute one and the same loss: the gradient passes as it is."""
    return record(_summed(input, group), sum_partials_backward, (input,), group)


def sum_partials_backward(grad: Tensor, needs: Any, group: dist.ProcessGroup | None) -> tuple[Tensor]:
    return (share_replica(grad, group),)


def share_replica(input: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """`input`, equal on all ranks, about to be used differently by each: their gradients are summed."""
    return record(input.detach(), share_replica_backward, (input,), group)


def share_replica_backward(grad: Tensor, needs: Any, group: dist.ProcessGroup | None) -> tuple[Tensor]:
    return (sum_partials(grad, group),)


def gather_parts(part: Tensor, split: Split) -> Tensor:
    """The whole tensor, where all ranks go on to compute one and the same loss: each keeps its part of the gradient."""
    return record(gather_whole(part, [split]), gather_parts_backward, (part,), split)


def gather_parts_backward(grad: Tensor, needs: Any, split: Split) -> tuple[Tensor]:
    return (take_part(grad, split),)


def take_part(whole: Tensor, split: Split) -> Tensor:
    """This rank's part of a tensor that is equal on all ranks: the parts' gradients are gathered."""
    return record(local_part(whole, [split]), take_part_backward, (whole,), split)


def take_part_backward(grad: Tensor, needs: Any, split: Split) -> tuple[Tensor]:
    return (gather_parts(grad, split),)
