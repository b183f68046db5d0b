"""Activation functions."""

import functools
import warnings
from typing import Any

from distnn.core import dtypes
from distnn.core.size import axis_of
from distnn.core.tensor import Tensor
from distnn.ops import activations, transcendental
from distnn.ops.activations import apply, celu, hardshrink, prelu, selu, threshold
from distnn.ops.quantized import QuantizedTensor
from distnn.ops.transcendental import sigmoid, tanh

__all__ = [
    "celu", "celu_", "elu", "elu_", "gelu", "glu", "gumbel_softmax", "hardshrink", "hardsigmoid", "hardswish",
    "hardtanh", "hardtanh_", "leaky_relu", "leaky_relu_", "log_softmax", "logsigmoid", "mish", "prelu", "relu", "relu6",
    "relu_", "rrelu", "rrelu_", "selu", "selu_", "sigmoid", "silu", "softmax", "softmin", "softplus", "softshrink",
    "softsign", "tanh", "tanhshrink", "threshold", "threshold_",
]  # fmt: skip


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    if inplace:
        return input.relu_()
    return input.relu() if type(input) is QuantizedTensor else transcendental.relu(input)


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    if min_val > max_val:
        raise ValueError(f"min_val ({min_val}) cannot be greater than max_val ({max_val})")
    if min_val < 0 and input.dtype is dtypes.uint8:
        raise RuntimeError(f"hardtanh of {input.dtype} cannot have the negative limit {min_val}")
    return apply(activations.HARDTANH, input, min_val, max_val, inplace=inplace)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    return apply(activations.HARDTANH, input, 0, 6, inplace=inplace)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    formula = activations.LEAKY_RELU_FROM_RESULT if inplace and negative_slope >= 0 else activations.LEAKY_RELU
    return apply(formula, input, negative_slope, inplace=inplace)


def rrelu(
    input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, inplace: bool = False
) -> Tensor:
    """While training, each negative element gets a random slope between the bounds; otherwise, their mean."""
    if lower > upper:
        raise RuntimeError(f"rrelu: the lower bound ({lower}) cannot be greater than the upper bound ({upper})")
    if not training or not input.is_floating_point():
        return leaky_relu(input, (lower + upper) / 2, inplace)
    # Drawing for the negative elements alone, in float64, gives PyTorch's slopes for the same seed.
    negative, slopes = input <= 0, input.new_ones(input.shape)
    drawn = input.new_empty(int(negative.sum()), dtype=dtypes.float64).uniform_(lower, upper)
    slopes[negative] = drawn.to(input.dtype)
    return input.mul_(slopes) if inplace else input * slopes


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return apply(activations.ELU, input, 1, alpha, 1, inplace=inplace)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return apply(activations.GELU_TANH, input)
    if approximate != "none":
        raise RuntimeError(f"approximate must be either 'none' or 'tanh', but got {approximate!r}")
    if isinstance(input, Tensor) and input._spread is not None:
        return input._spread.each_part(gelu)
    if isinstance(input, Tensor) and input.is_contiguous():
        return activations.gelu(input)
    return apply(activations.GELU, input)  # which keeps the order of the strides, as a fused result would not


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    return apply(activations.SILU, input, inplace=inplace)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    return apply(activations.MISH, input, inplace=inplace)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    return apply(activations.HARDSIGMOID, input, inplace=inplace)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    return apply(activations.HARDSWISH, input, inplace=inplace)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return apply(activations.SOFTPLUS, input, beta, threshold)


def logsigmoid(input: Tensor) -> Tensor:
    return apply(activations.LOG_SIGMOID, input)


def softsign(input: Tensor) -> Tensor:
    return apply(activations.SOFTSIGN, input)


def tanhshrink(input: Tensor) -> Tensor:
    return apply(activations.TANHSHRINK, input)


def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    if lambd < 0 or (input.is_floating_point() and lambd > dtypes.finfo(input.dtype).max):
        raise RuntimeError(f"lambda must be between 0 and the largest {input.dtype}, but got {lambd}")
    return apply(activations.SOFTSHRINK, input, lambd)


def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half of `dim`, gated by the sigmoid of the second half."""
    if not input.ndim:
        raise RuntimeError("glu does not support scalars, since it halves a dimension")
    axis = axis_of(dim, input.ndim)
    if input.shape[axis] % 2:
        raise RuntimeError(f"Halving dimension must be even, but dimension {axis} is size {input.shape[axis]}")
    return activations.glu(input, axis)


def _chosen_dim(name: str, input: Tensor, dim: int | None, stacklevel: int) -> int:
    if dim is not None:
        return dim
    warnings.warn(f"Implicit dimension choice for {name} is deprecated: pass dim.", stacklevel=stacklevel)
    return 0 if input.ndim in (0, 1, 3) else 1


def softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None) -> Tensor:
    return input.softmax(_chosen_dim("softmax", input, dim, _stacklevel), dtype)


def softmin(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None) -> Tensor:
    return (-input).softmax(_chosen_dim("softmin", input, dim, _stacklevel), dtype)


def log_softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None) -> Tensor:
    return input.log_softmax(_chosen_dim("log_softmax", input, dim, _stacklevel), dtype)


def gumbel_softmax(logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1) -> Tensor:
    """A differentiable categorical sample. A `hard` one is one-hot, with the gradient of the soft one."""
    if eps != 1e-10:
        warnings.warn("gumbel_softmax's `eps` is deprecated and has no effect.", stacklevel=2)
    noise = logits.new_empty(logits.shape).exponential_().log()
    soft = ((logits - noise) / tau).softmax(dim)
    if not hard:
        return soft
    winners = soft.new_zeros(soft.shape).scatter_(dim, soft.argmax(dim, keepdim=True), 1.0)
    return winners + (soft - soft.detach())


celu_, elu_, hardtanh_, leaky_relu_, relu_, rrelu_, selu_, threshold_ = (
    functools.partial(function, inplace=True)
    for function in (celu, elu, hardtanh, leaky_relu, relu, rrelu, selu, threshold)
)
