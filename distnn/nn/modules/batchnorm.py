"""Batch normalisation."""

from typing import Any

from distnn.autograd.modes import mode
from distnn.core import dtypes
from distnn.core.tensor import Tensor
from distnn.nn import functional as F
from distnn.nn.functional.normalizations import shared_batch_norm
from distnn.nn.modules.normalization import AffineNorm
from distnn.ops.creation import empty
from distnn.ops.normalization import Peers

__all__ = ["BatchNorm1d", "BatchNorm2d", "BatchNorm3d"]


class _NormBase(AffineNorm):
    """A norm over channels that may keep running statistics for use in evaluation."""

    _version = 2  # of the state_dict: before 2, it had no `num_batches_tracked`
    _ranks: tuple[int, ...]  # the numbers of dimensions that an input may have
    running_mean: Any  # each a Tensor, or None
    running_var: Any
    num_batches_tracked: Any

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self._add_parameters(num_features, device, dtype, weight=affine, bias=affine and bias)
        for name, shape, kind in (
            ("running_mean", num_features, dtype),
            ("running_var", num_features, dtype),
            ("num_batches_tracked", (), dtypes.int64),
        ):
            self.register_buffer(name, empty(shape, device=device, dtype=kind) if track_running_stats else None)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        if self.track_running_stats:
            self.running_mean.zero_()
            self.running_var.fill_(1)
            self.num_batches_tracked.zero_()

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        super().reset_parameters()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, local_metadata: Any, *reports: Any) -> None:
        if local_metadata.get("version", 0) < 2 and self.track_running_stats:
            state_dict.setdefault(f"{prefix}num_batches_tracked", self.num_batches_tracked)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *reports)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim not in self._ranks:
            expected = " or ".join(f"{rank}D" for rank in self._ranks)
            raise ValueError(f"expected {expected} input (got {input.ndim}D input)")

    def extra_repr(self) -> str:
        return (
            f"{self.num_features}, eps={self.eps}, momentum={self.momentum}, affine={self.affine}, "
            f"bias={self.bias is not None}, track_running_stats={self.track_running_stats}"
        )


class _BatchNorm(_NormBase):
    """Standardises each channel over the batch. With `momentum=None`, the running statistics are plain averages."""

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        mean, var, momentum = self.running_mean, self.running_var, self.momentum
        if self.training and not self.track_running_stats:
            mean = var = None
        elif self.training and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            momentum = 1 / int(self.num_batches_tracked) if momentum is None else momentum
        if self.training:
            peers = self._peers(input)
            return shared_batch_norm(input, mean, var, self.weight, self.bias, momentum or 0.0, self.eps, peers)
        return F.batch_norm(input, mean, var, self.weight, self.bias, mean is None and var is None, 0.0, self.eps)

    def _peers(self, input: Tensor) -> Peers | None:
        """The other processes whose samples count towards the statistics."""
        return mode.batch_peers and mode.batch_peers(input)


class BatchNorm1d(_BatchNorm):
    """Over (batch, num_features) or (batch, num_features, length)."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Over (batch, num_features, height, width)."""

    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    """Over (batch, num_features, depth, height, width)."""

    _ranks = (5,)
