"""Batch normalisation with statistics over the batches of all ranks."""

from typing import Any

from distnn import distributed as dist
from distnn.autograd.modes import mode
from distnn.core.tensor import Tensor
from distnn.nn import Module
from distnn.nn.modules.batchnorm import _BatchNorm
from distnn.ops.creation import tensor
from distnn.ops.normalization import Peers
from distnn.parallel.collective_ops import all_sum

__all__ = ["SyncBatchNorm"]


class BatchPeers:
    """While this is `mode.batch_peers`, every batch norm in training mode takes its statistics over `group`.

    A rank without samples of its own takes part, but its stand-in adds nothing to any sum.
    """

    def __init__(self, group: dist.ProcessGroup | None, has_samples: bool) -> None:
        self.group, self.has_samples = group, has_samples

    def __call__(self, input: Tensor) -> Peers | None:
        return Peers(self._sum, input.device) if dist.is_initialized() and dist.get_world_size(self.group) > 1 else None

    def _sum(self, sums: Tensor) -> Tensor:
        return all_sum(sums if self.has_samples else sums.where(tensor(False), 0), self.group)


class SyncBatchNorm(_BatchNorm):
    """Over (batch, num_features, *). While training, all ranks of `process_group` must call it together."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: dist.ProcessGroup | None = None,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)
        self.process_group = process_group

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2:
            raise ValueError(f"expected at least 2D input (got {input.ndim}D input)")

    def _peers(self, input: Tensor) -> Peers | None:
        ambient = mode.batch_peers
        if ambient is not None and self.process_group is None:
            return ambient(input)
        return BatchPeers(self.process_group, ambient is None or ambient.has_samples)(input)

    @classmethod
    def convert_sync_batchnorm(cls, module: Module, process_group: dist.ProcessGroup | None = None) -> Module:
        """`module` with each batch norm replaced by one of these, which keeps its parameters and buffers."""
        converted = module
        if isinstance(module, _BatchNorm):
            converted = cls(
                module.num_features,
                module.eps,
                module.momentum,
                module.affine,
                module.track_running_stats,
                process_group,
            )
            converted._parameters, converted._buffers = module._parameters, module._buffers
            converted.training = module.training
        for name, child in list(module._modules.items()):
            converted.add_module(name, None if child is None else cls.convert_sync_batchnorm(child, process_group))
        return converted
