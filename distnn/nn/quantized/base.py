"""What quantized modules share, and the two that lead into and out of 8 bits."""

import math
from collections.abc import Callable
from typing import Any, Self

from distnn.core import dtypes
from distnn.core.devices import CPU
from distnn.core.tensor import Tensor
from distnn.nn.modules.module import Module
from distnn.ops.creation import tensor
from distnn.ops.quantized import quantize

Grid = tuple[float, int]  # (scale, zero point)


def grid_of(observer: Any) -> Grid:
    """Where an observer puts the codes of an activation."""
    if observer.dtype is not dtypes.quint8:
        raise NotImplementedError(f"activations are quantized to distnn.quint8, but the observer has {observer.dtype}")
    scale, zero_point = observer.calculate_qparams()
    if scale.numel() != 1:
        raise NotImplementedError(f"an activation has one scale, but {type(observer).__name__} gives {scale.numel()}")
    return float(scale), int(zero_point)


def check_input(input: Tensor) -> None:
    if not isinstance(input, Tensor):
        raise TypeError(f"a quantized layer takes a Tensor, not {type(input).__name__}")
    if input._device is not CPU:
        raise NotImplementedError(f"quantized layers run on the CPU, but the input is on {input._device}")
    if not (input.is_quantized or input.is_floating_point()):
        raise RuntimeError(f"a quantized layer takes floats or a quantized tensor, but got {input.dtype}")


def encoded(input: Tensor, scale: float, zero_point: int) -> Tensor:
    """`input` itself if it is quint8 with one scale, or else its values on this grid."""
    check_input(input)
    if input.is_quantized and input.has_one_scale and input._codes._array.dtype.kind == "u":
        return input
    return quantize(input, scale, zero_point)


class QuantizedModule(Module):
    """Its scales and zero points are plain numbers, which `state_dict` holds as tensors."""

    _numbers: tuple[str, ...] = ("scale", "zero_point")
    scale: float = 1.0
    zero_point: int = 0

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._numbers:
            dtype = dtypes.float32 if name.endswith("scale") else dtypes.int64
            destination[prefix + name] = tensor(getattr(self, name), dtype=dtype)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        missing_keys, _, faults = others[-3:]
        rest = dict(state_dict)
        for name in self._numbers:
            if (stored := rest.pop(prefix + name, None)) is None:
                missing_keys.append(prefix + name)
            elif name.endswith("scale") and 0 < float(stored) < math.inf:
                setattr(self, name, float(stored))
            elif name.endswith("zero_point") and 0 <= int(stored) <= 255:
                setattr(self, name, int(stored))
            else:
                faults.append(f"{prefix}{name} is out of range: {float(stored)}")
        super()._load_from_state_dict(rest, prefix, *others)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`half()`, `to()` and their like leave the codes and the scales as they are."""
        return self

    def extra_repr(self) -> str:
        return f"scale={self.scale}, zero_point={self.zero_point}"


class Quantize(QuantizedModule):
    def __init__(self, scale: float, zero_point: int, dtype: Any = dtypes.quint8) -> None:
        super().__init__()
        if dtype is not dtypes.quint8:
            raise NotImplementedError(f"activations are quantized to distnn.quint8, not {dtype}")
        self.scale, self.zero_point = float(scale), int(zero_point)

    @classmethod
    def from_float(cls, stub: Any) -> Self:
        return cls(*grid_of(stub.activation_post_process))

    def forward(self, input: Tensor) -> Tensor:
        return encoded(input, self.scale, self.zero_point)


class DeQuantize(Module):
    @classmethod
    def from_float(cls, stub: Any) -> Self:
        return cls()

    def forward(self, input: Tensor) -> Tensor:
        return input.dequantize()
