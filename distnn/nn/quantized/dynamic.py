"""Layers with int8 weights that take and return floats, and choose a scale for each input as it comes."""

import math
from typing import Any, Self

from distnn.core.tensor import Tensor
from distnn.nn.quantized import layers
from distnn.nn.quantized.base import Grid, check_input
from distnn.ops.quantized import quantize

_LARGEST_CODE = 127  # PyTorch keeps to seven bits here, and so the results agree
_SMALLEST_SCALE = 1e-30


def _grid_for(input: Tensor) -> Grid:
    check_input(input)
    low, high = input._device.kernels.range_with_zero(input._array)
    if math.isnan(high):
        raise RuntimeError("cannot quantize an input that holds NaN or infinity")
    scale = max((high - low) / _LARGEST_CODE, _SMALLEST_SCALE)
    return scale, round(-low / scale)


class Linear(layers.Linear):
    """(*, in_features) to float32 (*, out_features)."""

    _numbers = ()

    @classmethod
    def from_float(cls, layer: Any) -> Self:
        return cls(layer, layer.qconfig.weight())

    def forward(self, input: Tensor) -> Tensor:
        return self._product(quantize(input, *_grid_for(input)), None)

    def _get_name(self) -> str:
        return f"Dynamic{super()._get_name()}"
