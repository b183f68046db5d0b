"""The pooling primitive, for up to three dimensions. Its arguments are trusted; `nn.functional` checks them."""

from typing import Any

from distnn.autograd.graph import record
from distnn.core.tensor import Tensor, wrap_result
from distnn_kernels.windows import Spans


def max_pool(input: Tensor, spans: Spans) -> tuple[Tensor, Tensor]:
    """Each window's maximum, and as int32 its place among the pixels of its image."""
    values, winners = (
        wrap_result(array, input._device) for array in input._device.kernels.max_pool(input._array, spans)
    )
    return record(values, max_pool_backward, (input,), winners, input._array.shape, spans), winners


def max_pool_backward(grad: Tensor, needs: Any, winners: Tensor, shape: tuple[int, ...], spans: Spans) -> tuple[Tensor]:
    array = grad._device.kernels.max_pool_gradient(grad._array, winners._array, shape, spans)
    return (record(wrap_result(array, grad._device), max_unpool_backward, (grad,), winners),)


def max_unpool_backward(grad: Tensor, needs: Any, winners: Tensor) -> tuple[Tensor]:
    return (grad.flatten(2).gather(2, winners.flatten(2)).view(winners.shape),)
