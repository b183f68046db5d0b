"""Instance normalisation."""

import warnings
from typing import Any

from distnn.core.tensor import Tensor
from distnn.nn import functional as F
from distnn.nn.modules.batchnorm import _NormBase

__all__ = ["InstanceNorm1d", "InstanceNorm2d", "InstanceNorm3d"]


class _InstanceNorm(_NormBase):
    """Standardises each channel of each sample."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        batched = input.ndim == self._ranks[-1]
        batch = input if batched else input.unsqueeze(0)
        if batch.shape[1] != self.num_features:
            mismatch = f"expected {self.num_features} channels, but got an input of shape {list(input.shape)}"
            if self.affine:
                raise ValueError(mismatch)
            warnings.warn(mismatch, stacklevel=2)
        measures = self.training or not self.track_running_stats
        result = F.instance_norm(
            batch, self.running_mean, self.running_var, self.weight, self.bias, measures, self.momentum or 0.0, self.eps
        )
        return result if batched else result.squeeze(0)


class InstanceNorm1d(_InstanceNorm):
    """Over ([batch,] num_features, length)."""

    _ranks = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    """Over ([batch,] num_features, height, width)."""

    _ranks = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    """Over ([batch,] num_features, depth, height, width)."""

    _ranks = (4, 5)
