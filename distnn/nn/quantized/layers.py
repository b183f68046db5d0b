"""Linear and convolution layers with int8 weights, from quint8 to quint8. A float input is quantized first."""

from typing import Any, Self

from distnn.core import dtypes
from distnn.core.devices import CPU
from distnn.core.tensor import Tensor, wrap, wrap_result
from distnn.nn import functional as F
from distnn.nn.functional.convolutions import _windows, batched
from distnn.nn.intrinsic import WithReLU
from distnn.nn.quantized.base import QuantizedModule, encoded, grid_of
from distnn.ops.quantized import QuantizedTensor, quantize_per_channel


class Weighted(QuantizedModule):
    """Holds the int8 `weight_codes`, and for each filter a `weight_scale` and, if the layer has one, a `float_bias`."""

    _settings: tuple[str, ...]  # the attributes that come from the float layer
    _numbers: tuple[str, ...] = ("scale", "zero_point", "input_scale", "input_zero_point")
    input_scale, input_zero_point, groups = 1.0, 0, 1
    _packed: Any = None

    def __init__(self, layer: Any, weight_observer: Any) -> None:
        """`layer` is the float layer, alone or fused with a ReLU."""
        super().__init__()
        self.with_relu = isinstance(layer, WithReLU)
        layer = layer[0] if self.with_relu else layer
        for name in self._settings:
            setattr(self, name, getattr(layer, name))
        weight = layer.weight.detach().float()
        if weight.device is not CPU or not weight.numel():
            raise NotImplementedError(f"cannot quantize a weight of size {list(weight.shape)} on {weight.device}")
        weight_observer(weight)
        scales, zero_points = weight_observer.calculate_qparams()
        if weight_observer.dtype is not dtypes.qint8 or zero_points.any() or getattr(weight_observer, "ch_axis", 0):
            raise NotImplementedError(
                "a weight's observer needs dtype=distnn.qint8, and the qscheme per_tensor_symmetric or, "
                f"along axis 0, per_channel_symmetric; but got {weight_observer.dtype} and {weight_observer.qscheme}"
            )
        scales, zero_points = (part.expand(len(weight)) for part in (scales.float(), zero_points))
        codes = quantize_per_channel(weight, scales, zero_points, 0, dtypes.qint8).int_repr()
        self._weight_shape = tuple(weight.shape)
        self.register_buffer("weight_codes", codes.contiguous())
        self.register_buffer("weight_scale", scales.clone())
        self.register_buffer("float_bias", None if layer.bias is None else layer.bias.detach().float().clone())

    @classmethod
    def from_float(cls, layer: Any) -> Self:
        """From a layer that `prepare` has given observers."""
        result = cls(layer, layer.qconfig.weight())
        result.input_scale, result.input_zero_point = grid_of(layer.activation_pre_process)
        result.scale, result.zero_point = grid_of(layer.activation_post_process)
        return result

    def weight(self) -> Tensor:
        scales = self.weight_scale.double()
        return QuantizedTensor(self.weight_codes.clone(), scales, scales.new_zeros(len(scales)).long(), 0)

    def bias(self) -> Tensor | None:
        return self.float_bias

    def _filters(self) -> Any:
        """The weights as the kernel reads them, packed anew whenever a buffer has changed."""
        codes, scales, bias = self.weight_codes, self.weight_scale, self.float_bias
        stamp = [(part._storage, part._storage.version) for part in (codes, scales, bias) if part is not None]
        if self._packed is None or self._packed[0] != stamp:
            bias = scales.new_zeros(len(scales)) if bias is None else bias
            if codes.dtype is not dtypes.int8 or codes.shape != self._weight_shape:
                raise RuntimeError(
                    f"weight_codes must be int8 of size {list(self._weight_shape)}, "
                    f"but is {codes.dtype} of size {list(codes.shape)}"
                )
            self._packed = stamp, CPU.kernels.IntegerFilters(codes._array, scales._array, bias._array, self.groups)
        return self._packed[1]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_packed": None}  # the packing belongs to this processor

    def _get_name(self) -> str:
        return f"Quantized{type(self).__name__}{'ReLU' * self.with_relu}"

    def extra_repr(self) -> str:
        names = [name for name in self._settings if not name.startswith("_")] + list(self._numbers[:2])
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


class Linear(Weighted):
    """(*, in_features) to (*, out_features)."""

    _settings = ("in_features", "out_features")

    def _product(self, input: Tensor, target_grid: tuple[float, int] | None) -> Tensor:
        codes = input._codes._array
        if codes.shape[-1:] != (self.in_features,):
            raise RuntimeError(f"expected an input of size (*, {self.in_features}), but got {list(codes.shape)}")
        return wrap(self._filters().linear(codes, (input._scale, input._zero_point), target_grid, self.with_relu))

    def forward(self, input: Tensor) -> Tensor:
        grid = self.scale, self.zero_point
        return QuantizedTensor(self._product(encoded(input, self.input_scale, self.input_zero_point), grid), *grid)


class _ConvNd(Weighted):
    """([batch,] in_channels, *space) to ([batch,] out_channels, *space')."""

    _settings = (
        "in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups", "padding_mode",
        "_reversed_padding_repeated_twice",
    )  # fmt: skip

    def forward(self, input: Tensor) -> Tensor:
        input = encoded(input, self.input_scale, self.input_zero_point)
        axes, padding = len(self.stride), self.padding
        images = batched(input._codes, axes, f"conv{axes}d")
        if self.padding_mode != "zeros":
            images, padding = F.pad(images, self._reversed_padding_repeated_twice, self.padding_mode), (0,) * axes
        windows = _windows(images._array.shape, self._weight_shape, self.stride, padding, self.dilation, self.groups)
        grids = (input._scale, input._zero_point), (self.scale, self.zero_point)
        codes = wrap_result(self._filters().convolve(images._array, windows, *grids, self.with_relu), CPU)
        return QuantizedTensor(codes if input._codes.ndim == images.ndim else codes.squeeze(0), *grids[1])


class Conv1d(_ConvNd):
    pass


class Conv2d(_ConvNd):
    pass


class Conv3d(_ConvNd):
    pass
