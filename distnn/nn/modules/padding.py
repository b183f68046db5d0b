"""Padding layers. `padding` holds (before, after) for the last dimension, then for the one before it, and so on."""

from collections.abc import Sequence
from typing import Any, ClassVar

from distnn.core.size import integers
from distnn.core.tensor import Tensor
from distnn.nn import functional as F
from distnn.nn.modules.module import Module

__all__ = [
    "CircularPad1d", "CircularPad2d", "CircularPad3d",
    "ConstantPad1d", "ConstantPad2d", "ConstantPad3d",
    "Pad",
    "ReflectionPad1d", "ReflectionPad2d", "ReflectionPad3d",
    "ReplicationPad1d", "ReplicationPad2d", "ReplicationPad3d",
    "ZeroPad1d", "ZeroPad2d", "ZeroPad3d",
]  # fmt: skip


class Pad(Module):
    """`functional.pad` as a layer, in any mode and over any number of dimensions."""

    def __init__(self, padding: Sequence[int], mode: str = "constant", value: float | None = None) -> None:
        super().__init__()
        if not isinstance(padding, tuple | list):
            raise TypeError(f"padding must hold (before, after) for each padded dimension, but got {padding!r}")
        self.padding, self.mode, self.value = tuple(padding), mode, value

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding, self.mode, self.value)

    def extra_repr(self) -> str:
        return f"padding={self.padding}, mode={self.mode!r}" + f", value={self.value}" * (self.value is not None)


class _PadNd(Module):
    """One integer pads both ends of every spatial axis."""

    _axes: ClassVar[int]
    _mode: ClassVar[str]

    def __init__(self, padding: Any) -> None:
        super().__init__()
        self.padding = integers((padding,)) * (1 if isinstance(padding, tuple | list) else 2 * self._axes)

    def forward(self, input: Tensor) -> Tensor:
        if self._mode == "circular" and input.ndim - self._axes not in (1, 2):
            raise ValueError(f"expected {self._axes + 1}D or {self._axes + 2}D input (got {input.ndim}D input)")
        return F.pad(input, self.padding, self._mode)

    def extra_repr(self) -> str:
        return str(self.padding)


class CircularPad1d(_PadNd):
    _axes, _mode = 1, "circular"


class CircularPad2d(_PadNd):
    _axes, _mode = 2, "circular"


class CircularPad3d(_PadNd):
    _axes, _mode = 3, "circular"


class ReflectionPad1d(_PadNd):
    _axes, _mode = 1, "reflect"


class ReflectionPad2d(_PadNd):
    _axes, _mode = 2, "reflect"


class ReflectionPad3d(_PadNd):
    _axes, _mode = 3, "reflect"


class ReplicationPad1d(_PadNd):
    _axes, _mode = 1, "replicate"


class ReplicationPad2d(_PadNd):
    _axes, _mode = 2, "replicate"


class ReplicationPad3d(_PadNd):
    _axes, _mode = 3, "replicate"


class _ConstantPadNd(_PadNd):
    def __init__(self, padding: Any, value: float) -> None:
        super().__init__(padding)
        self.value = value

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding, "constant", self.value)

    def extra_repr(self) -> str:
        return f"padding={self.padding}, value={self.value}"


class ConstantPad1d(_ConstantPadNd):
    _axes = 1


class ConstantPad2d(_ConstantPadNd):
    _axes = 2


class ConstantPad3d(_ConstantPadNd):
    _axes = 3


class _ZeroPadNd(_ConstantPadNd):
    def __init__(self, padding: Any) -> None:
        super().__init__(padding, 0.0)

    extra_repr = _PadNd.extra_repr


class ZeroPad1d(_ZeroPadNd, ConstantPad1d):
    pass


class ZeroPad2d(_ZeroPadNd, ConstantPad2d):
    pass


class ZeroPad3d(_ZeroPadNd, ConstantPad3d):
    pass
