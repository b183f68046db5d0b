"""Data parallelism: each rank trains a replica on its share of the batch, and gradients are averaged."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from distnn import distributed as dist
from distnn.autograd.modes import mode, setting
from distnn.core import devices, dtypes
from distnn.core.nesting import tensors_in
from distnn.distributed.algorithms.ddp_comm_hooks.default_hooks import StockHook
from distnn.nn import Module
from distnn.optim import Optimizer
from distnn.parallel.join import Join
from distnn.parallel.reducer import Reducer
from distnn.parallel.replicas import broadcast_all, check_replicated, check_same_structure, replicated_parameters
from distnn.parallel.shares import check_not_read_ahead
from distnn.parallel.sync_batch_norm import BatchPeers, SyncBatchNorm
from distnn.parallel.wrapper import Wrapper
from distnn.utils.data import DistributedLoader

__all__ = ["DistributedDataParallel"]

_MEBIBYTE = 1 << 20


def _refuse_to_train_a_copy(grad: Any) -> None:
    raise RuntimeError(
        "a copy of a DistributedDataParallel does not average gradients; to train it, wrap its `.module` again"
    )


class DistributedDataParallel(Wrapper):
    """Copies the first rank's parameters and buffers to all ranks, and averages gradients in each backward pass.

    Given the `loader` that feeds it, it weights each backward pass by the rank's share of the batch, and takes batch
    norms' statistics over all ranks. The gradient of a mean loss is then that of one process on the whole batch.
    With `compress`, a half dtype, gradients travel in that dtype.

    Unused parameters need no flag, and gradients always live in the buckets where that is safe. So
    `find_unused_parameters`, `gradient_as_bucket_view` and `static_graph` change nothing; nor does `dim`.
    """

    def __init__(
        self,
        module: Module,
        device_ids: Any = None,
        output_device: Any = None,
        dim: int = 0,
        broadcast_buffers: bool = True,
        init_sync: bool = True,
        process_group: dist.ProcessGroup | None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        *,
        loader: DistributedLoader | None = None,
        compress: dtypes.dtype | None = None,
    ) -> None:
        super().__init__()
        for device in (*(device_ids or ()), output_device):
            devices.resolve(device)
        if compress not in (None, dtypes.float16, dtypes.bfloat16):
            raise ValueError(f"compress must be distnn.float16, distnn.bfloat16 or None, not {compress!r}")
        ranks = dist.get_world_size(process_group)
        if loader is not None and loader.ranks != ranks:
            raise ValueError(f"the loader shares batches among {loader.ranks} ranks, but the model's group has {ranks}")
        self.module, self.process_group, self.loader = module, process_group, loader
        self.broadcast_buffers, self.require_backward_grad_sync = broadcast_buffers, True
        self._reducer: Reducer | None = None
        self._is_cut_off = False
        if ranks > 1:
            self._check_replicated()
            named = [*replicated_parameters(module), *(module.named_buffers() if broadcast_buffers else ())]
            check_same_structure(named, process_group)
            if init_sync:
                broadcast_all([tensor for _, tensor in named], 0, process_group)
            bucket_bytes = (25 if bucket_cap_mb is None else bucket_cap_mb) * _MEBIBYTE
            self._reducer = Reducer(module, process_group, loader, bucket_bytes, broadcast_buffers)
            self._reducer.wire_dtype = compress
        if not any(parameter.requires_grad for parameter in module.parameters()):
            raise RuntimeError(
                "DistributedDataParallel is not needed when a module has no parameter that requires a gradient"
            )

    def _check_replicated(self) -> None:
        check_replicated(self.parameters(), self.process_group, type(self).__name__)
        if len(replicated_parameters(self.module)) < len(list(self.parameters())):
            raise ValueError("a fully sharded model averages its own gradients, and cannot be replicated further")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        reducer = self._reducer
        if not mode.enabled:
            return self.module(*args, **kwargs)
        if reducer is None:
            result = self.module(*args, **kwargs)
            if self._is_cut_off and self.training and any(x.requires_grad for x in self.parameters()):
                for output in tensors_in(result):
                    if output.grad_fn is not None:
                        output.register_hook(_refuse_to_train_a_copy)
            return result
        if self.training:
            check_not_read_ahead(self.loader)
        reducer.follow_parameters()
        reducer.synchronises = self.require_backward_grad_sync
        if self.loader is None:
            result = self.module(*args, **kwargs)
        else:
            with setting(batch_peers=BatchPeers(self.process_group, reducer.weighting.has_samples)):
                result = self.module(*args, **kwargs)
        reducer.weighting.note_forward(result)
        return result

    def weigh_by(self, count: Any) -> float:
        """Between forward and backward, on every rank: this rank's loss is a mean over `count` items, such as unmasked
        tokens. The gradient is then that of the mean over all ranks' items, whose number this returns.
        """
        return float(count) if self._reducer is None else self._reducer.weighting.weigh_by(count)

    def register_comm_hook(self, state: dist.ProcessGroup | None, hook: StockHook) -> None:
        """PyTorch's way to say `compress=`. Only the hooks of `ddp_comm_hooks.default_hooks` are supported."""
        if not isinstance(hook, StockHook):
            raise NotImplementedError(
                f"a communication hook must be allreduce_hook, fp16_compress_hook or bf16_compress_hook, not {hook!r}"
            )
        given, own = (dist.get_process_group_ranks(group) for group in (state, self.process_group))
        if given != own:
            raise ValueError(f"the hook's group has ranks {given}, but the model's has {own}")
        if self._reducer is not None:
            self._reducer.wire_dtype = hook.wire_dtype

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients of forward passes made inside only accumulate; the next ordinary pass averages them all."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def join(
        self,
        divide_by_initial_world_size: bool = True,
        enable: bool = True,
        throw_on_early_termination: bool = False,
        *,
        optimizers: Iterable[Optimizer] = (),
    ) -> contextlib.AbstractContextManager[None]:
        """Put round a training loop whose ranks may have different numbers of batches."""
        if self._reducer is None or not enable:
            return contextlib.nullcontext()
        if self.loader is not None:
            return contextlib.nullcontext()  # it gives every rank the same number of batches
        if any(isinstance(layer, SyncBatchNorm) for layer in self.modules()):
            raise RuntimeError(
                "join() cannot stand in for SyncBatchNorm's collectives; use a DistributedLoader instead"
            )
        return Join(self.module, self._reducer, optimizers, divide_by_initial_world_size, throw_on_early_termination)

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as a running average of the weights, holds the model and does not communicate."""
        is_cut_off = self._is_cut_off or self._reducer is not None
        return self.__dict__ | {"_reducer": None, "_is_cut_off": is_cut_off, "loader": None, "process_group": None}
