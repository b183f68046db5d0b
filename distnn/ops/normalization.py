"""The definitions of the norms. Their arguments are trusted; `nn.functional` checks them.

They compute in float32 at least, and parameters may be of a wider dtype than the input.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from distnn.autograd.fusion import fused
from distnn.autograd.graph import record
from distnn.core import devices, dtypes
from distnn.core.tensor import Tensor, wrap, wrap_result
from distnn.ops.elementwise import FLOAT_ONLY, Elementwise
from distnn.ops.joining import stack
from distnn_kernels.formula import identity


class Peers(NamedTuple):
    """Other processes that hold the rest of a batch.

    `all_reduce` returns the sum of a float64 tensor over all of them. It must be differentiable: its gradient is the
    same sum. A batch norm calls it for its statistics, and again in backward for the input's gradient.
    """

    all_reduce: Callable[[Tensor], Tensor]
    device: devices.device

    def sum_array(self, array: Any) -> Any:
        """`all_reduce`, for a fused kernel."""
        return self.all_reduce(wrap(array, self.device))._exposed()


def widened(input: Tensor) -> Tensor:
    return input.float() if input.element_size() == 2 else input


def _affine(standard: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled = standard if weight is None else standard * weight
    return scaled if bias is None else scaled + bias


def _along_channels(values: Tensor, ndim: int) -> Tensor:
    return values.reshape(values.shape + (1,) * (ndim - 2))


def _scale_channels(
    centred: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, dtype: dtypes.dtype
) -> Tensor:
    """`variance` is ([batch,] channels)."""
    scale = _along_channels(_affine((variance + eps).rsqrt(), weight, None), centred.ndim)
    return _affine(centred, scale, None if bias is None else _along_channels(bias, centred.ndim)).to(dtype)


@fused("layer_norm")
def layer_norm(input: Tensor, weight: Tensor | None, bias: Tensor | None, axes: tuple[int, ...], eps: float) -> Tensor:
    wide = widened(input)
    centred = wide - wide.mean(axes, keepdim=True)
    standard = centred * (centred.square().mean(axes, keepdim=True) + eps).rsqrt()
    return _affine(standard, weight, bias).to(input.dtype)


@fused("rms_norm")
def rms_norm(input: Tensor, weight: Tensor | None, axes: tuple[int, ...], eps: float) -> Tensor:
    wide = widened(input)
    return _affine(wide * (wide.square().mean(axes, keepdim=True) + eps).rsqrt(), weight, None).to(input.dtype)


@fused("unit_length")
def unit_length(input: Tensor, axes: tuple[int, ...], eps: float) -> Tensor:
    """`input` divided by its Euclidean length along `axes`, or by `eps` if that is more."""
    wide = widened(input)
    squares = wide.square().sum(axes, keepdim=True)
    short = squares.detach().sqrt() < eps
    length = squares.masked_fill(short, 1).sqrt().masked_fill(short, eps)  # a root of zero has no gradient
    return (wide / length).to(input.dtype)


def group_means(input: Tensor, groups: int) -> Tensor:
    """(batch, channels, *) to (batch, channels): the mean of each channel's group."""
    batch, channels = input.shape[:2]
    means = input.mean(tuple(range(2, input.ndim))) if input.ndim > 2 else input
    grouped = means.reshape(batch, groups, channels // groups)
    return grouped.mean(2, keepdim=True).expand_as(grouped).reshape(batch, channels)


@fused("group_norm")
def group_norm(input: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float) -> Tensor:
    wide = widened(input)
    centred = wide - _along_channels(group_means(wide, groups), input.ndim)
    return _scale_channels(centred, group_means(centred.square(), groups), weight, bias, eps, input.dtype)


@fused("batch_norm")
def batch_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, peers: Peers | None
) -> tuple[Tensor, Tensor]:
    """The result, and a float64 (3, channels) report for `update_running`: the mean, the variance and the count."""
    wide, axes = widened(input), (0, *range(2, input.ndim))
    all_reduce = identity if peers is None else peers.all_reduce
    sums = wide.sum(axes).double()
    own_count = sums.new_full(sums.shape, math.prod(input.shape[axis] for axis in axes))
    sums, count = all_reduce(stack([sums, own_count])).unbind()
    mean = sums / count
    centred = wide - _along_channels(mean.to(wide.dtype), input.ndim)
    variance = all_reduce(centred.square().sum(axes).double()) / count
    result = _scale_channels(centred, variance.to(wide.dtype), weight, bias, eps, input.dtype)
    return result, stack([mean, variance, count]).detach()


@fused("frozen_batch_norm")
def frozen_batch_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, eps: float
) -> Tensor:
    """With given statistics, which get no gradient."""
    centred = widened(input) - _along_channels(mean, input.ndim)
    return _scale_channels(centred, widened(variance), weight, bias, eps, input.dtype)


def _moved(old_mean: Any, old_variance: Any, mean: Any, variance: Any, count: Any, momentum: Any) -> tuple[Any, Any]:
    unbiased = variance * count / (count - 1)
    return old_mean * (1 - momentum) + mean * momentum, old_variance * (1 - momentum) + unbiased * momentum


def update_running(running_mean: Tensor, running_var: Tensor, report: Tensor, momentum: float) -> None:
    """Move the running statistics towards those that `batch_norm` reported, outside the graph."""
    running, rows = (running_mean._array, running_var._array), report._array
    operands = (*running, rows[0], rows[1], rows[2], momentum)
    report._device.kernels.elementwise_into(_moved, rows.dtype, operands, running)


def _plus(a: Any, b: Any) -> Any:
    return a + b


def neighbour_sums(input: Tensor, before: int, after: int) -> Tensor:
    """For each channel of (batch, channels, *), the sum of itself, `before` earlier ones and `after` later ones."""
    kernels, array = input._device.kernels, input._array
    sums, channels = kernels.elementwise(identity, array.dtype, (array,), array.dtype), array.shape[1]
    for shift in range(-min(before, channels - 1), min(after, channels - 1) + 1):
        if shift:
            target = sums[:, max(-shift, 0) : channels - max(shift, 0)]
            source = array[:, max(shift, 0) : channels - max(-shift, 0)]
            kernels.elementwise_into(_plus, array.dtype, (target, source), (target,))
    return record(wrap_result(sums, input._device), neighbour_sums_backward, (input,), before, after)


def neighbour_sums_backward(grad: Tensor, needs: Any, before: int, after: int) -> tuple[Tensor]:
    return (neighbour_sums(grad, after, before),)


def _damped(x: Any, energy: Any, gain: Any, floor: Any, beta: Any) -> Any:
    return x * ((energy * gain + floor).log() * -beta).exp()


# x / (floor + gain * energy) ** beta
DAMPED = Elementwise(
    "local_response_norm",
    _damped,
    lambda grad, energy, gain, floor, beta: _damped(grad, energy, gain, floor, beta),
    lambda grad, x, energy, gain, floor, beta: _damped(grad * x * gain * -beta, energy, gain, floor, beta + 1),
    domain=FLOAT_ONLY,
)
