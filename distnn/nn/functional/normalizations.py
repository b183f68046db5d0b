"""Normalisation. Channels are axis 1. The parameters for a half-precision input may be float32."""

import math
import operator
from collections.abc import Sequence

from distnn.autograd.aliasing import check_writable
from distnn.autograd.graph import parents_of
from distnn.autograd.modes import no_grad
from distnn.core import dtypes
from distnn.core.size import integers
from distnn.core.tensor import Tensor, common_device
from distnn.ops import normalization
from distnn.ops.arithmetic import div
from distnn.ops.declaration import with_out
from distnn.ops.joining import stack
from distnn.ops.normalization import Peers, widened
from distnn.ops.reductions import reduced_axes

__all__ = ["batch_norm", "group_norm", "instance_norm", "layer_norm", "local_response_norm", "normalize", "rms_norm"]

_FLOAT32 = dtypes.float32.numpy


def _check_floating(name: str, input: Tensor) -> None:
    if input._array.dtype not in dtypes.FLOATS:
        raise NotImplementedError(f"{name} is not implemented for {input.dtype}")


def _check(name: str, input: Tensor, shape: tuple[int, ...], **parameters: Tensor | None) -> None:
    """Every parameter must have this shape."""
    common_device(input, *parameters.values())
    _check_floating(name, input)
    dtype = input._array.dtype
    for role, parameter in parameters.items():
        if parameter is None:
            continue
        array = parameter._array
        if array.shape != shape:
            raise RuntimeError(
                f"{name}: expected {role} of shape {list(shape)} for an input of shape {list(input.shape)}, "
                f"but got {list(array.shape)}"
            )
        if array.dtype != dtype and not (dtype.itemsize == 2 and array.dtype == _FLOAT32):
            raise RuntimeError(f"{name}: an input of {input.dtype} cannot take a {role} of {parameter.dtype}")


def _trailing_axes(name: str, input: Tensor, normalized_shape: tuple[int, ...]) -> tuple[int, ...]:
    shape, count = input._array.shape, len(normalized_shape)
    if not count or shape[-count:] != normalized_shape:
        raise RuntimeError(
            f"{name}: normalized_shape={list(normalized_shape)} must be the last one or more sizes of the input, "
            f"but that has shape {list(shape)}"
        )
    return tuple(range(len(shape) - count, len(shape)))


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Standardise (*, *normalized_shape) over its last axes. `weight` and `bias` are of `normalized_shape`."""
    shape = integers((normalized_shape,))
    _check("layer_norm", input, shape, weight=weight, bias=bias)
    return normalization.layer_norm(input, weight, bias, _trailing_axes("layer_norm", input, shape), float(eps))


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """Divide (*, *normalized_shape) by the root of the mean square over its last axes."""
    shape = integers((normalized_shape,))
    if weight is not None and weight.dtype is not input.dtype:
        weight = weight.to(dtypes.promote_types(input.dtype, dtypes.float32))
    _check("rms_norm", input, shape, weight=weight)
    if eps is None:
        eps = 2.0**-52 if input.dtype is dtypes.float64 else 2.0**-23  # the precision that it computes in
    return normalization.rms_norm(input, weight, _trailing_axes("rms_norm", input, shape), float(eps))


def _channels(name: str, input: Tensor) -> int:
    shape = input._array.shape
    if len(shape) < 2:
        raise RuntimeError(f"{name}: expected at least 2 dimensions, but got shape {list(shape)}")
    return shape[1]


def _check_several(count: int, what: str, input: Tensor) -> None:
    if count == 1:
        raise ValueError(f"Expected more than 1 {what} when training, got input size {list(input.shape)}")


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Standardise each sample of (batch, channels, *) over each group of channels."""
    channels, groups = _channels("group_norm", input), operator.index(num_groups)
    if groups < 1 or channels % groups:
        raise RuntimeError(f"group_norm: cannot split an input of shape {list(input.shape)} into {groups} groups")
    _check_several(input._array.size // groups, "value per channel", input)
    _check("group_norm", input, (channels,), weight=weight, bias=bias)
    return normalization.group_norm(input, weight, bias, groups, float(eps))


def _check_running(
    name: str, input: Tensor, mean: Tensor | None, var: Tensor | None, weight: Tensor | None, bias: Tensor | None
) -> None:
    _check(name, input, (_channels(name, input),), running_mean=mean, running_var=var, weight=weight, bias=bias)
    if (mean is None) != (var is None):
        raise ValueError(f"{name}: running_mean and running_var must either both be None or both be tensors")
    if parents_of((mean, var)):
        raise RuntimeError(f"{name} is not differentiable with respect to its running statistics")


def _update_running(mean: Tensor, var: Tensor, report: Tensor, momentum: float) -> None:
    check_writable(mean, False)
    check_writable(var, False)
    normalization.update_running(mean, var, report, float(momentum))


def shared_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
    peers: Peers | None,
) -> Tensor:
    """`batch_norm` while training, with statistics over the batches of all `peers`."""
    if eps <= 0:
        raise ValueError(f"batch_norm eps must be positive during training, but got {eps}")
    _check_running("batch_norm", input, running_mean, running_var, weight, bias)
    if peers is None:
        _check_several(input._array.size // max(input._array.shape[1], 1), "value per channel", input)
        if not input._array.size:  # it has no statistics, and stand-ins keep the parameters' gradients at zero
            unit = input.new_ones(input.shape[1])
            return normalization.frozen_batch_norm(input, weight, bias, unit, unit, float(eps))
    result, report = normalization.batch_norm(input, weight, bias, float(eps), peers)
    if peers is not None and report.numel():
        count = report.detach()[2, 0].item()
        _check_several(count, "value per channel", input)
        if not count:
            return result
    if running_mean is not None and running_var is not None:
        _update_running(running_mean, running_var, report, momentum)
    return result


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Standardise each channel of (batch, channels, *).

    While training, it uses the batch's statistics and moves the running ones towards them; otherwise, the running ones.
    """
    if input._array.shape == (0,):  # PyTorch's empty tensor stands for any shape
        return input.clone()
    if training:
        return shared_batch_norm(input, running_mean, running_var, weight, bias, momentum, eps, None)
    if eps < 0:
        raise ValueError(f"batch_norm eps must be non-negative, but got {eps}")
    if running_mean is None or running_var is None:
        raise RuntimeError("running_mean and running_var must be defined in evaluation mode")
    _check_running("batch_norm", input, running_mean, running_var, weight, bias)
    return normalization.frozen_batch_norm(input, weight, bias, running_mean, running_var, float(eps))


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Standardise each channel of each sample of (batch, channels, *). Running statistics average over the samples."""
    if not use_input_stats:
        return batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
    count = math.prod(input._array.shape[2:])
    _check_several(count, "spatial element", input)
    _check_running("instance_norm", input, running_mean, running_var, weight, bias)
    if running_mean is not None and running_var is not None and input._array.size:
        with no_grad():
            wide, space = widened(input), tuple(range(2, input.ndim))
            means = wide.mean(space, keepdim=True)
            mean, variance = means.mean((0, *space)), (wide - means).square().mean((0, *space))
            report = stack([mean, variance, mean.new_full(mean.shape, count)]).double()
        _update_running(running_mean, running_var, report, momentum)
    return normalization.group_norm(input, weight, bias, max(input._array.shape[1], 1), float(eps))


def local_response_norm(input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    """Divide (batch, channels, *) by (k + alpha * the mean square of `size` neighbouring channels) ** beta."""
    if input.ndim < 3:
        raise ValueError(f"local_response_norm: expected 3 or more dimensions, but got shape {list(input.shape)}")
    if not input.numel():
        return input
    if size < 1:
        raise RuntimeError(f"local_response_norm: size must be positive, but got {size}")
    squares = widened(input).square()
    energy = normalization.neighbour_sums(squares, size // 2, (size - 1) // 2)
    if not input.is_floating_point():  # PyTorch's average of integers is an integer
        return normalization.DAMPED(input, (energy // size).float(), float(alpha), float(k), float(beta))
    return normalization.DAMPED(input, energy, alpha / size, float(k), float(beta)).to(input.dtype)


def normalize(
    input: Tensor, p: float = 2.0, dim: int | Sequence[int] = 1, eps: float = 1e-12, out: Tensor | None = None
) -> Tensor:
    """Divide by the `p`-norm along `dim`, or by `eps` if that is more."""
    if p == 2 and out is None:
        _check_floating("normalize", input)
        return normalization.unit_length(input, reduced_axes(input, dim), float(eps))
    length = input.norm(p, dim, keepdim=True).clamp_min(eps)
    return with_out(div)(input, length, out=out)
