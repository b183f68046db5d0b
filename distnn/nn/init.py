"""Initial values for parameters. Each function fills its tensor in place, outside the graph, and returns it."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from distnn.autograd import no_grad
from distnn.core import dtypes
from distnn.core.random import Generator
from distnn.core.tensor import Tensor
from distnn.ops import namespace as ops

_COMMON_ENOUGH = 0.3  # with less of the normal distribution's mass between its bounds, trunc_normal_ proposes uniformly
_GAINS = {"sigmoid": 1, "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4, "linear": 1} | {
    f"conv{kind}{count}d": 1 for kind in ("", "_transpose") for count in (1, 2, 3)
}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    if nonlinearity == "leaky_relu":
        if isinstance(param, bool) or not isinstance(param, int | float | None):
            raise ValueError(f"negative_slope {param} not a valid number")
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise ValueError(f"Unsupported nonlinearity {nonlinearity}")
    return _GAINS[nonlinearity]


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    if tensor.ndim < 2:
        raise ValueError(f"Fan in and fan out need at least 2 dimensions, but got shape {list(tensor.shape)}")
    taps = math.prod(tensor.shape[2:])
    return tensor.shape[1] * taps, tensor.shape[0] * taps


def _calculate_correct_fan(tensor: Tensor, mode: str) -> int:
    fans = dict(zip(("fan_in", "fan_out"), _calculate_fan_in_and_fan_out(tensor)))
    if mode.lower() not in fans:
        raise ValueError(f"Mode {mode} not supported, please use one of {list(fans)}")
    return fans[mode.lower()]


def _kaiming_deviation(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    return calculate_gain(nonlinearity, a) / math.sqrt(_calculate_correct_fan(tensor, mode) or 1)


def _xavier_deviation(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / (sum(_calculate_fan_in_and_fan_out(tensor)) or 1))


def _check_dimensions(name: str, tensor: Tensor, least: int, most: int | None) -> None:
    if tensor.ndim < least or (most is not None and tensor.ndim > most):
        allowed = f"at least {least}" if most is None else least if least == most else f"{least} to {most}"
        raise ValueError(f"{name} needs a tensor of {allowed} dimensions, but got shape {list(tensor.shape)}")


def _has_no_values(tensor: Tensor) -> bool:
    return not tensor.numel() or tensor.device.type == "meta"


@no_grad()
def constant_(tensor: Tensor, val: float) -> Tensor:
    return tensor.fill_(val)


def ones_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 1)


def zeros_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 0)


@no_grad()
def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None) -> Tensor:
    return tensor.uniform_(a, b, generator=generator)


@no_grad()
def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None) -> Tensor:
    return tensor.normal_(mean, std, generator=generator)


@no_grad()
def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """Normal numbers within [a, b]. The bounds are values, not multiples of `std`."""
    if _has_no_values(tensor):
        return tensor
    if not a - 2 * std <= mean <= b + 2 * std:
        warnings.warn(f"trunc_normal_: mean {mean} is more than 2 std from [{a}, {b}]", stacklevel=4)

    def propose_normal() -> tuple[Tensor, Tensor]:
        values = normal_(ops.empty_like(tensor), mean, std, generator)
        return values, (values < tensor.new_tensor(a)) | (values > tensor.new_tensor(b))

    def propose_uniform() -> tuple[Tensor, Tensor]:
        values = uniform_(ops.empty_like(tensor), a, b, generator)
        likeliest = max(a, min(mean, b))
        log_chance = -0.5 * ((values - mean) / std) ** 2 + 0.5 * ((likeliest - mean) / std) ** 2
        return values, ops.rand_like(tensor, generator=generator).log() > log_chance

    below_a, below_b = (math.erf((bound - mean) / std / math.sqrt(2)) / 2 for bound in (a, b))
    return tensor.copy_(_rejection_sample(propose_normal if below_b - below_a > _COMMON_ENOUGH else propose_uniform))


def _rejection_sample(propose: Callable[[], tuple[Tensor, Tensor]]) -> Tensor:
    """`propose()` gives values and which of them are rejected. Each element keeps its first accepted value."""
    values, pending = propose()
    while pending.any():
        replacements, rejected = propose()
        values, pending = ops.where(pending, replacements, values), pending & rejected
    return values


def xavier_uniform_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    bound = math.sqrt(3) * _xavier_deviation(tensor, gain)
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    return normal_(tensor, 0, _xavier_deviation(tensor, gain), generator)


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    bound = math.sqrt(3) * _kaiming_deviation(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    return normal_(tensor, 0, _kaiming_deviation(tensor, a, mode, nonlinearity), generator)


@no_grad()
def eye_(tensor: Tensor) -> Tensor:
    _check_dimensions("eye_", tensor, 2, 2)
    return tensor.copy_(ops.from_numpy(np.eye(*tensor.shape, dtype=bool)))


@no_grad()
def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """Filters (out, in, *taps) that pass each group's channels through a convolution unchanged."""
    _check_dimensions("dirac_", tensor, 3, 5)
    outputs, inputs, *taps = tensor.shape
    if outputs % groups:
        raise ValueError(f"dim 0 ({outputs}) must be divisible by groups ({groups})")
    filters = np.zeros(tensor.shape, bool)
    centre: Any = (..., *(size // 2 for size in taps))
    filters[centre] = np.tile(np.eye(outputs // groups, inputs, dtype=bool), (groups, 1))
    return tensor.copy_(ops.from_numpy(filters))


@no_grad()
def orthogonal_(tensor: Tensor, gain: float = 1, generator: Generator | None = None) -> Tensor:
    """Orthonormal rows or columns, whichever are fewer. Dimensions after the first count as one."""
    _check_dimensions("orthogonal_", tensor, 2, None)
    if _has_no_values(tensor):
        return tensor
    noise = ops.randn(tensor.shape, dtype=tensor.dtype, device="cpu", generator=generator)
    matrix = noise.to(dtypes.float64).numpy().reshape(len(tensor), -1)
    wide = matrix.shape[0] < matrix.shape[1]
    basis, triangle = np.linalg.qr(matrix.T if wide else matrix)
    basis *= gain * np.sign(triangle.diagonal())  # the signs make the basis uniformly distributed
    return tensor.copy_(ops.from_numpy((basis.T if wide else basis).reshape(tensor.shape)))


@no_grad()
def sparse_(tensor: Tensor, sparsity: float, std: float = 0.01, generator: Generator | None = None) -> Tensor:
    """Normal numbers, with the share `sparsity` of each column zero."""
    _check_dimensions("sparse_", tensor, 2, 2)
    if _has_no_values(tensor):
        return tensor
    normal_(tensor, 0, std, generator)
    zero = np.zeros(tensor.shape, bool)
    for column in zero.T:
        # PyTorch, too, places the zeros with the default generator.
        column[ops.randperm(len(column), device="cpu").numpy()[: math.ceil(sparsity * len(column))]] = True
    return tensor.masked_fill_(ops.from_numpy(zero).to(tensor.device), 0)


def _reset_affine(weight: Tensor, bias: Tensor | None) -> None:
    """The default for linear layers and convolutions: uniform within 1 / sqrt(fan in)."""
    kaiming_uniform_(weight, a=math.sqrt(5))
    if bias is not None:
        fan_in = _calculate_fan_in_and_fan_out(weight)[0]
        bound = 1 / math.sqrt(fan_in) if fan_in else 0
        uniform_(bias, -bound, bound)


# The older spellings, which scripts still use.
constant, uniform, normal, eye, dirac = constant_, uniform_, normal_, eye_, dirac_
xavier_uniform, xavier_normal, orthogonal, sparse = xavier_uniform_, xavier_normal_, orthogonal_, sparse_
kaiming_uniform, kaiming_normal = kaiming_uniform_, kaiming_normal_
