"""Collectives that take part in autograd."""

from typing import Any

from distnn import distributed as dist
from distnn.autograd.graph import record
from distnn.core.tensor import Tensor, wrap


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
