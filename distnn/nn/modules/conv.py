"""Convolution layers."""

from collections.abc import Callable
from typing import Any, ClassVar

from distnn.core.size import per_axis
from distnn.core.tensor import Tensor
from distnn.nn import functional as F
from distnn.nn import init
from distnn.nn.modules.module import Module
from distnn.nn.parameter import Parameter
from distnn.ops.creation import empty

__all__ = ["Conv1d", "Conv2d", "Conv3d"]


class _ConvNd(Module):
    """(batch, in_channels, *space) to (batch, out_channels, *space')."""

    _axes: ClassVar[int]
    _function: ClassVar[Callable[..., Tensor]]
    bias: Parameter | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if groups <= 0 or in_channels % groups or out_channels % groups:
            raise ValueError(f"{groups=} must be positive and divide both {in_channels=} and {out_channels=}")
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = per_axis(kernel_size, self._axes, "kernel_size")
        self.stride, self.dilation = per_axis(stride, self._axes, "stride"), per_axis(dilation, self._axes, "dilation")
        self.padding = padding if isinstance(padding, str) else per_axis(padding, self._axes, "padding")
        self.weight = Parameter(
            empty(out_channels, in_channels // groups, *self.kernel_size, device=device, dtype=dtype)
        )
        self.register_parameter("bias", Parameter(empty(out_channels, device=device, dtype=dtype)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init._reset_affine(self.weight, self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return type(self)._function(
            input, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups
        )

    def extra_repr(self) -> str:
        defaults = {"padding": (0,) * self._axes, "dilation": (1,) * self._axes, "groups": 1}
        unusual = [
            f"{name}={getattr(self, name)}" for name, default in defaults.items() if getattr(self, name) != default
        ]
        usual = f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, stride={self.stride}"
        return ", ".join([usual, *unusual, *["bias=False"] * (self.bias is None)])


class Conv1d(_ConvNd):
    _axes, _function = 1, F.conv1d


class Conv2d(_ConvNd):
    _axes, _function = 2, F.conv2d


class Conv3d(_ConvNd):
    _axes, _function = 3, F.conv3d
