"""Data parallelism: each rank trains a replica on its share of the batch, and gradients are averaged."""

import contextlib
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from distnn import distributed as dist
from distnn.autograd import is_grad_enabled, no_grad
from distnn.autograd.engine import at_end_of_backward
from distnn.core.tensor import Tensor
from distnn.nn import Module
from distnn.ops.creation import zeros_like
from distnn.utils.data import DistributedLoader


class _Bucket:
    """The gradients of one dtype, end to end, followed by a flag for each that says whether it exists."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = parameters
        sizes = [parameter.numel() for parameter in parameters] + [len(parameters)]
        self.flat = parameters[0].new_zeros(sum(sizes))
        *parts, self.flags = self.flat.split(sizes)
        self.parts = [part.view(parameter.shape) for part, parameter in zip(parts, parameters)]

    @no_grad()
    def average(self, group: dist.ProcessGroup | None) -> None:
        for part, parameter in zip(self.parts, self.parameters):
            part.copy_(0 if parameter.grad is None else parameter.grad)
        self.flags.copy_(self.flags.new_tensor([parameter.grad is not None for parameter in self.parameters]))
        dist.all_reduce(self.flat, dist.ReduceOp.AVG, group)
        for part, parameter, used in zip(self.parts, self.parameters, self.flags.tolist()):
            if used:
                parameter.grad = part.clone() if parameter.grad is None else parameter.grad.copy_(part)


class _Reducer:
    """Hooks on the parameters hold this weakly, so that dropping the wrapper stops the communication."""

    def __init__(self, parameters: Sequence[Tensor], group: dist.ProcessGroup | None) -> None:
        self.group, self.synchronises, self.weight = group, False, 1.0
        dtypes = dict.fromkeys(parameter.dtype for parameter in parameters)
        self.buckets = [
            _Bucket([parameter for parameter in parameters if parameter.dtype is dtype]) for dtype in dtypes
        ]
        this: Any = weakref.proxy(self)
        for parameter in parameters:
            weakref.finalize(self, parameter.register_hook(lambda grad: this.weighted(grad)).remove)
            weakref.finalize(self, parameter.register_post_accumulate_grad_hook(lambda _: this.schedule()).remove)

    def weighted(self, grad: Tensor) -> Tensor:
        return grad if self.weight == 1 else grad * self.weight if self.weight else zeros_like(grad)

    def schedule(self) -> None:
        if self.synchronises:
            at_end_of_backward(self.average)

    def average(self) -> None:
        for bucket in self.buckets:
            bucket.average(self.group)


class DistributedDataParallel(Module):
    """Copies rank 0's parameters and buffers to all ranks, and averages gradients at the end of each backward pass.

    Given the `loader` that feeds it, it weights each rank's gradient by its share of the batch. The gradient of a mean
    loss is then that of one process on the whole batch, however the batch divides.
    """

    def __init__(
        self, module: Module, *, process_group: dist.ProcessGroup | None = None, loader: DistributedLoader | None = None
    ) -> None:
        super().__init__()
        self.module, self.process_group, self.loader = module, process_group, loader
        self.require_backward_grad_sync = True
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        if not trained:
            raise RuntimeError(
                "DistributedDataParallel is not needed when a module has no parameter that requires a gradient"
            )
        for tensor in itertools.chain(module.parameters(), module.buffers()):
            dist.broadcast(tensor, 0, process_group)
        self._reducer = _Reducer(trained if dist.get_world_size(process_group) > 1 else [], process_group)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if is_grad_enabled():
            self._reducer.synchronises = self.require_backward_grad_sync
            self._reducer.weight = 1.0 if self.loader is None else self.loader.weight
        return self.module(*args, **kwargs)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients of forward passes made inside only accumulate; the next ordinary pass averages them all."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before
