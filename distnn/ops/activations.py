"""The formulas of the activation functions. `nn.functional` checks their arguments and gives them `inplace`."""

import math
from typing import Any

from distnn.autograd.fusion import fused
from distnn.core.tensor import Tensor, common_device, same_dtype
from distnn.ops.autocasting import autocasts_to_half
from distnn.ops.declaration import op
from distnn.ops.elementwise import FLOAT_ONLY, NUMERIC, TO_FLOAT, Elementwise
from distnn_kernels.formula import sigmoid, where

SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
_GELU_SLOPE, _GELU_BEND = 2 * math.sqrt(2 / math.pi), 0.044715


def _activation(name: str, *formulas: Any) -> Elementwise:
    return Elementwise(name, *formulas, domain=FLOAT_ONLY)


def _at_least(x: Any, low: Any) -> Any:
    return where(x < low, low, x)


def _at_most(x: Any, high: Any) -> Any:
    return where(x > high, high, x)


def _leaky(x: Any, slope: Any) -> Any:
    return where(x > 0, x, x * slope)


LEAKY_RELU = _activation(
    "leaky_relu",
    _leaky,
    lambda grad, x, slope: where(x > 0, grad, grad * slope),
    lambda grad, x: where(x > 0, 0, grad * x),
)
# In place, a gradient that needs only the result saves a copy of the input. The slope must not be negative.
LEAKY_RELU_FROM_RESULT = _activation(
    "leaky_relu", _leaky, lambda grad, result, slope: where(result > 0, grad, grad * slope)
)

ELU = _activation(
    "elu",
    lambda x, scale, depth, rate: where(x > 0, x * scale, depth * (x * rate).expm1()),
    lambda grad, x, scale, depth, rate: grad * where(x > 0, scale, depth * rate * (_at_most(x, 0) * rate).exp()),
)
HARDTANH = Elementwise(
    "hardtanh",
    lambda x, low, high: _at_most(_at_least(x, low), high),
    lambda grad, x, low, high: where((x <= low) | (x >= high), 0, grad),
    domain=NUMERIC,
)
THRESHOLD = Elementwise(
    "threshold",
    lambda x, limit, value: where(x <= limit, value, x),
    lambda grad, x, limit: where(x <= limit, 0, grad),
    domain=NUMERIC,
)


def _ramp(x: Any) -> Any:
    return _at_most(_at_least(x + 3, 0), 6) / 6


HARDSIGMOID = _activation("hardsigmoid", _ramp, lambda grad, x: where((x > -3) & (x < 3), grad * (1 / 6), 0))
HARDSWISH = _activation(
    "hardswish",
    lambda x: x * _ramp(x),
    lambda grad, x: where(x <= -3, 0, where(x < 3, grad * (x * (1 / 3) + 0.5), grad)),
)


def _outside(grad: Any, x: Any, width: Any) -> Any:
    return where(x.abs() <= width, 0, grad)


HARDSHRINK = _activation("hardshrink", lambda x, width: _outside(x, x, width), _outside)
SOFTSHRINK = _activation("softshrink", lambda x, width: x - _at_most(_at_least(x, -width), width), _outside)
SOFTSIGN = Elementwise(
    "softsign", lambda x: x / (1 + x.abs()), lambda grad, x: grad / ((1 + x.abs()) * (1 + x.abs())), domain=TO_FLOAT
)
TANHSHRINK = Elementwise(
    "tanhshrink", lambda x: x - x.tanh(), lambda grad, x: grad * x.tanh() * x.tanh(), domain=TO_FLOAT
)
SOFTPLUS = _activation(
    "softplus",
    lambda x, beta, limit: where(x * beta > limit, x, (x * beta).exp().log1p() * (1 / beta)),
    lambda grad, x, beta, limit: where(x * beta > limit, grad, grad * sigmoid(x * beta)),
)
LOG_SIGMOID = _activation(
    "log_sigmoid", lambda x: _at_most(x, 0) - (-x.abs()).exp().log1p(), lambda grad, x: grad * sigmoid(-x)
)


def _gated_gradient(grad: Any, gate: Any, stretch: Any) -> Any:
    """Of x * sigmoid(gate), where `stretch` is x times the gate's derivative."""
    share = sigmoid(gate)
    return grad * share * (1 + stretch * (1 - share))


SILU = _activation("silu", lambda x: x / (1 + (-x).exp()), lambda grad, x: _gated_gradient(grad, x, x))
_GATE = _activation(
    "glu",
    lambda x, gate: x * sigmoid(gate),
    lambda grad, gate: grad * sigmoid(gate),
    lambda grad, x, gate: grad * x * sigmoid(gate) * (1 - sigmoid(gate)),
)


@fused("glu")
def glu(input: Tensor, axis: int) -> Tensor:
    half = input.shape[axis] // 2
    return _GATE(*input.split([half, half], axis))


def _gelu_gate(x: Any, bend: float = _GELU_BEND) -> Any:
    return x * (x * x * (_GELU_SLOPE * bend) + _GELU_SLOPE)


GELU_TANH = _activation(  # (1 + tanh(u)) / 2 is sigmoid(2 u)
    "gelu",
    lambda x: x / (1 + (-_gelu_gate(x)).exp()),
    lambda grad, x: _gated_gradient(grad, _gelu_gate(x), _gelu_gate(x, 3 * _GELU_BEND)),
)


def _normal_below(x: Any) -> Any:
    return 0.5 + 0.5 * (x * math.sqrt(0.5)).erf()


GELU = _activation(
    "gelu",
    lambda x: x * _normal_below(x),
    lambda grad, x: grad * (_normal_below(x) + x * (x * x * -0.5).exp() * (2 * math.pi) ** -0.5),
)


@fused("gelu")
def gelu(input: Tensor) -> Tensor:
    return GELU(input)


def _mish(x: Any) -> Any:
    power = _at_most(x, 20).exp()
    rise = power * (power + 2)  # tanh(softplus(x)) is rise / (rise + 2)
    return x * (rise / (rise + 2))


def _mish_gradient(grad: Any, x: Any) -> Any:
    bounded = _at_most(x, 20)
    power = bounded.exp()
    rise = power * (power + 2)
    inverse = 1 / (rise + 2)
    return grad * inverse * (rise + 4 * bounded * power * (power + 1) * inverse)


MISH = _activation("mish", _mish, _mish_gradient)


def apply(formula: Elementwise, input: Tensor, *numbers: Any, inplace: bool = False) -> Tensor:
    """The numbers never change the input's dtype."""
    if not isinstance(input, Tensor):
        raise TypeError(f"{formula.name}() takes a Tensor, not {type(input).__name__}")
    cast = float if input.is_floating_point() else int
    return formula.apply((input, *map(cast, numbers)), input if inplace else None)


@op()
@autocasts_to_half
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`input` (batch, channels, *) with its negative values scaled by `weight`: one slope, or one a channel."""
    common_device(input, weight)
    same_dtype("prelu", input, weight)
    channels = input.shape[1] if input.ndim > 1 else 1
    if weight.ndim > 1 or weight.numel() not in (1, channels):
        raise RuntimeError(
            f"prelu: expected one slope, or one for each of {channels} channels, but got shape {list(weight.shape)}"
        )
    return LEAKY_RELU(input, weight.view((weight.numel(), *[1] * (input.ndim - 2)) if input.ndim else ()))


@op()
def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    return apply(HARDSHRINK, input, lambd)


@op(method=False)
def selu(input: Tensor, inplace: bool = False) -> Tensor:
    return apply(ELU, input, SELU_SCALE, SELU_SCALE * SELU_ALPHA, 1, inplace=inplace)


@op(method=False)
def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    if alpha == 0:
        raise RuntimeError("ZeroDivisionError: alpha cannot be 0 for CELU")
    return apply(ELU, input, 1, alpha, 1 / alpha, inplace=inplace)


@op(method=False)
def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """`value` wherever `input` is not above `threshold`."""
    return apply(THRESHOLD, input, threshold, value, inplace=inplace)
