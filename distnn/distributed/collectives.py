"""Collectives on tensors. They work in place, outside the graph."""

import contextlib
from collections.abc import Iterator

import numpy as np

from distnn.autograd.aliasing import check_writable
from distnn.core.tensor import Tensor
from distnn.distributed.group import ProcessGroup, ReduceOp
from distnn.distributed.world import resolve


@contextlib.contextmanager
def _flattened(tensor: Tensor) -> Iterator[np.ndarray]:
    """The tensor's elements in logical order; changes to them reach the tensor."""
    target = tensor.detach()
    check_writable(target, tracked=False)
    dense = target.contiguous()
    yield dense.numpy().reshape(-1)
    if dense is not target:
        target.copy_(dense)
    target._storage.version += 1


def all_reduce(tensor: Tensor, op: ReduceOp = ReduceOp.SUM, group: ProcessGroup | None = None) -> None:
    if op is ReduceOp.AVG and not tensor.is_floating_point():
        raise RuntimeError(f"ReduceOp.AVG needs a floating point tensor, but got {tensor.dtype}")
    with _flattened(tensor) as flat:
        resolve(group).all_reduce(flat, op, f"all_reduce({op.name}) of {tensor.dtype} {list(tensor.shape)}")


def broadcast(tensor: Tensor, src: int, group: ProcessGroup | None = None) -> None:
    group = resolve(group)
    if not 0 <= src < group.size():
        raise ValueError(f"src {src} is not a rank of a group of {group.size()}")
    with _flattened(tensor) as flat:
        group.broadcast(flat, src, f"broadcast from {src} of {tensor.dtype} {list(tensor.shape)}")


def barrier(group: ProcessGroup | None = None) -> None:
    resolve(group).broadcast(np.empty(0, np.uint8), 0, "barrier")
