"""The gated linear unit. Backward writes both halves of the gradient in one pass, and the layout stays the input's."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distnn_kernels.cpu.arrangement import arrangement
from distnn_kernels.cpu.mapping import elementwise, elementwise_into
from distnn_kernels.cpu.memory import empty
from distnn_kernels.cpu.precision import HALVES, NATIVE_FLOATS
from distnn_kernels.formula import sigmoid
from distnn_kernels.fusion import Fused

_SERVED = HALVES | NATIVE_FLOATS


def _gated(x: Any, gate: Any) -> Any:
    return x * sigmoid(gate)


def _gradients(grad: Any, x: Any, gate: Any) -> tuple[Any, Any]:
    share = sigmoid(gate)
    return grad * share, grad * share * x * (1 - share)


def _halves(array: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    before, half = (slice(None),) * axis, array.shape[axis] // 2
    return array[(*before, slice(half))], array[(*before, slice(half, None))]


class Glu:
    reads: tuple[int | str, ...] = (0,)

    def forward(self, needs: Sequence[Any], /, *arguments: Any) -> tuple[Any, Any] | None:
        x, axis = arguments
        if not x.size or x.dtype not in _SERVED:
            return None
        return elementwise(_gated, x.dtype, _halves(x, axis), x.dtype), arguments

    def backward(self, gradient: Any, needs: Sequence[Any], kept: Any, /) -> Sequence[Any]:
        x, axis = kept
        target = empty(x.shape, x.dtype, arrangement(x.shape, x.strides, x.itemsize, (), True).strides)
        elementwise_into(_gradients, x.dtype, (gradient, *_halves(x, axis)), _halves(target, axis))
        return (target,)


KERNELS: dict[str, Fused] = {"glu": Glu()}
