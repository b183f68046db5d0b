"""Sums, products and concatenations as modules, so that their results can have a scale of their own."""

from collections.abc import Sequence
from typing import Any, Self

from distnn.core import dtypes
from distnn.core.tensor import Tensor
from distnn.nn.modules.linear import Identity
from distnn.nn.modules.module import Module
from distnn.nn.quantized.base import QuantizedModule, encoded, grid_of
from distnn.ops.joining import cat
from distnn.ops.quantized import QuantizedTensor, mapped, to_code


class _Arithmetic(Module):
    def _result(self, floats: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, *args: Any) -> Tensor:
        raise RuntimeError(f"{type(self).__name__} is not called itself; use a method such as add(x, y)")

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return self._result(x + y)

    def add_relu(self, x: Tensor, y: Tensor) -> Tensor:
        return self._result((x + y).relu())

    def mul(self, x: Tensor, y: Tensor) -> Tensor:
        return self._result(x * y)

    def matmul(self, x: Tensor, y: Tensor) -> Tensor:
        return self._result(x @ y)

    def cat(self, x: Sequence[Tensor], dim: int = 0) -> Tensor:
        return self._result(cat([part.dequantize() if part.is_quantized else part for part in x], dim))

    def add_scalar(self, x: Tensor, y: float) -> Tensor:
        return x + y

    def mul_scalar(self, x: Tensor, y: float) -> Tensor:
        return x * y


class FloatFunctional(_Arithmetic):
    """Use one for each place in a model: it learns the range of a single result."""

    def __init__(self) -> None:
        super().__init__()
        self.activation_post_process: Module = Identity()

    def _result(self, floats: Tensor) -> Tensor:
        return self.activation_post_process(floats)


def _sum_of_codes(x: Any, y: Any, x_scale: Any, y_scale: Any, offset: Any, *grid: Any) -> Any:
    return to_code(x * x_scale + (y * y_scale + offset), *grid)


class QFunctional(_Arithmetic, QuantizedModule):
    @classmethod
    def from_float(cls, module: Any) -> Self:
        result = cls()
        result.scale, result.zero_point = grid_of(module.activation_post_process)
        return result

    def _result(self, floats: Tensor) -> Tensor:
        return encoded(floats, self.scale, self.zero_point)

    def _sum(self, x: Tensor, y: Tensor, lowest: int) -> Tensor:
        offset = -(x._zero_point * x._scale + y._zero_point * y._scale)
        numbers = x._scale, y._scale, offset, 1 / self.scale, self.zero_point, lowest, 255
        codes = mapped(_sum_of_codes, x._codes, y._codes._array, *numbers, dtype=dtypes.uint8)
        return QuantizedTensor(codes, self.scale, self.zero_point)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return self._sum(x, y, 0) if _are_alike(x, y) else super().add(x, y)

    def add_relu(self, x: Tensor, y: Tensor) -> Tensor:
        return self._sum(x, y, self.zero_point) if _are_alike(x, y) else super().add_relu(x, y)


def _are_alike(x: Any, y: Any) -> bool:
    return all(type(part) is QuantizedTensor and part.has_one_scale for part in (x, y)) and x.shape == y.shape
