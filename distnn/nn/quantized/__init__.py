"""The layers that `distnn.quantization` puts in place of float ones."""

from distnn.nn.quantized import dynamic
from distnn.nn.quantized.arithmetic import FloatFunctional, QFunctional
from distnn.nn.quantized.base import DeQuantize, Quantize
from distnn.nn.quantized.layers import Conv1d, Conv2d, Conv3d, Linear

__all__ = [
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "DeQuantize",
    "FloatFunctional",
    "Linear",
    "QFunctional",
    "Quantize",
    "dynamic",
]
