"""Convolution layers."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from distnn.core.size import integers, per_axis
from distnn.core.tensor import Tensor
from distnn.nn import functional as F
from distnn.nn import init
from distnn.nn.functional.convolutions import paddings_of, transposed_size
from distnn.nn.modules.module import Module
from distnn.nn.parameter import Parameter
from distnn.ops.creation import empty

__all__ = ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"]

_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class _ConvNd(Module):
    """(batch, in_channels, *space) to (batch, out_channels, *space')."""

    _axes: ClassVar[int]
    _function: ClassVar[Callable[..., Tensor]]
    transposed = False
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
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if groups <= 0 or in_channels % groups or out_channels % groups:
            raise ValueError(f"{groups=} must be positive and divide both {in_channels=} and {out_channels=}")
        if padding_mode not in _PADDING_MODES:
            raise ValueError(f"padding_mode must be one of {_PADDING_MODES}, but got {padding_mode!r}")
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = per_axis(kernel_size, self._axes, "kernel_size")
        self.stride, self.dilation = per_axis(stride, self._axes, "stride"), per_axis(dilation, self._axes, "dilation")
        self.padding: Any = padding if isinstance(padding, str) else per_axis(padding, self._axes, "padding")
        self.padding_mode, self.output_padding = padding_mode, (0,) * self._axes
        reaches = [(taps - 1) * gap + 1 for taps, gap in zip(self.kernel_size, self.dilation)]
        try:
            margins = paddings_of(self.padding, reaches, self.stride)
        except RuntimeError as error:
            raise ValueError(*error.args) from None
        self._reversed_padding_repeated_twice = [size for pair in reversed(margins) for size in pair]
        rows, columns = (in_channels, out_channels) if self.transposed else (out_channels, in_channels)
        self.weight = Parameter(empty(rows, columns // groups, *self.kernel_size, device=device, dtype=dtype))
        self.register_parameter("bias", Parameter(empty(out_channels, device=device, dtype=dtype)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init._reset_affine(self.weight, self.bias)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            input, padding = F.pad(input, self._reversed_padding_repeated_twice, self.padding_mode), 0
        return type(self)._function(input, weight, bias, self.stride, padding, self.dilation, self.groups)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        zeros = (0,) * self._axes
        defaults = {"padding": zeros, "dilation": (1,) * self._axes, "output_padding": zeros, "groups": 1}
        parts = [f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, stride={self.stride}"]
        parts += [f"{name}={getattr(self, name)}" for name, usual in defaults.items() if getattr(self, name) != usual]
        parts += ["bias=False"] * (self.bias is None)
        parts += [f"padding_mode={self.padding_mode}"] * (self.padding_mode != "zeros")
        return ", ".join(parts)


class Conv1d(_ConvNd):
    _axes, _function = 1, F.conv1d


class Conv2d(_ConvNd):
    _axes, _function = 2, F.conv2d


class Conv3d(_ConvNd):
    _axes, _function = 3, F.conv3d


class _ConvTransposeNd(_ConvNd):
    """The gradient of a convolution for its input, as a layer. `output_size` picks among the sizes a stride allows."""

    transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Any = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        if padding_mode != "zeros":
            raise ValueError(f'Only "zeros" padding mode is supported for {type(self).__name__}, not {padding_mode!r}')
        padding = per_axis(padding, self._axes, "padding")
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, device=device, dtype=dtype
        )
        self.output_padding = per_axis(output_padding, self._axes, "output_padding")

    def _padding_for(self, input: Tensor, output_size: Sequence[int]) -> list[int]:
        sizes = integers((output_size,))
        if len(sizes) not in (self._axes, input.ndim):
            raise ValueError(f"output_size must have {self._axes} or {input.ndim} elements, but got {list(sizes)}")
        least = transposed_size(input.shape[-self._axes :], self.kernel_size, self.stride, self.padding, self.dilation)
        extras = [size - low for size, low in zip(sizes[-self._axes :], least)]
        if any(not 0 <= extra < step for extra, step in zip(extras, self.stride)):
            most = [low + step - 1 for low, step in zip(least, self.stride)]
            raise ValueError(f"requested an output size of {list(sizes)}, but valid sizes range from {least} to {most}")
        return extras

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        extras = self.output_padding if output_size is None else self._padding_for(input, output_size)
        return type(self)._function(
            input, self.weight, self.bias, self.stride, self.padding, extras, self.groups, self.dilation
        )


class ConvTranspose1d(_ConvTransposeNd):
    _axes, _function = 1, F.conv_transpose1d


class ConvTranspose2d(_ConvTransposeNd):
    _axes, _function = 2, F.conv_transpose2d


class ConvTranspose3d(_ConvTransposeNd):
    _axes, _function = 3, F.conv_transpose3d
