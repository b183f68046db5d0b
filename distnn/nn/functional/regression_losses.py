"""Losses between predicted and true values, element by element. All take tensors of one shape (*)."""

import math
import warnings
from typing import Any

from distnn.core.tensor import Tensor, common_device
from distnn.nn.functional.loss_reduction import Loss, checked_reduction, reduced
from distnn.ops.autocasting import autocasts_to_float32
from distnn.ops.elementwise import FLOAT_ONLY, NUMERIC, TO_FLOAT, Elementwise
from distnn.ops.pair_distances import floored
from distnn_kernels.formula import where

__all__ = ["gaussian_nll_loss", "huber_loss", "l1_loss", "mse_loss", "poisson_nll_loss", "smooth_l1_loss"]

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)

_SQUARED_ERROR = Loss(
    "mse_loss",
    lambda x, y: (x - y) * (x - y),
    lambda grad, x, y: 2 * (x - y) * grad,
    lambda grad, x, y: 2 * (y - x) * grad,
    domain=FLOAT_ONLY,
)
_ABSOLUTE_ERROR = Loss(
    "l1_loss",
    lambda x, y: (x - y).abs(),
    lambda grad, x, y: where(x > y, grad, where(x < y, -grad, 0)),
    lambda grad, x, y: where(x > y, -grad, where(x < y, grad, 0)),
    domain=NUMERIC,
)


def _clipped(error: Any, bound: Any) -> Any:
    return where(error >= bound, bound, where(error <= -bound, -bound, error))


def _huber(x: Any, y: Any, bend: Any, scale: Any) -> Any:
    size = (x - y).abs()
    return scale * where(size < bend, 0.5 * size * size, bend * (size - 0.5 * bend))


_HUBER = Loss(
    "huber_loss",
    _huber,
    lambda grad, x, y, bend, scale: _clipped(x - y, bend) * scale * grad,
    lambda grad, x, y, bend, scale: _clipped(y - x, bend) * scale * grad,
    domain=FLOAT_ONLY,
)


def _check_sizes(input: Tensor, target: Tensor, weight: Tensor | None = None) -> None:
    common_device(input, target, weight)
    if input._array.shape != target._array.shape:
        warnings.warn(
            f"Using a target size ({list(target.shape)}) that is different to the input size ({list(input.shape)}). "
            "They are broadcast, which is rarely what is meant.",
            stacklevel=4,
        )
    if weight is not None and weight.shape != input.shape:
        raise ValueError(f"weight must have the input's size {list(input.shape)}, but has {list(weight.shape)}")


def _reduced_with_weights(loss: Loss, input: Tensor, target: Tensor, weight: Tensor | None, reduction: str) -> Tensor:
    """A mean divides by the sum of the weights."""
    if weight is None:
        return loss.reduced(reduction, input, target)
    errors = loss(input, target) * weight
    return errors.sum() / weight.sum() if reduction == "mean" else reduced(errors, reduction)


@autocasts_to_float32
def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The squared error."""
    reduction = checked_reduction(size_average, reduce, reduction)
    _check_sizes(input, target, weight)
    return _reduced_with_weights(_SQUARED_ERROR, input, target, weight, reduction)


@autocasts_to_float32
def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The absolute error."""
    reduction = checked_reduction(size_average, reduce, reduction)
    _check_sizes(input, target, weight)
    return _reduced_with_weights(_ABSOLUTE_ERROR, input, target, weight, reduction)


@autocasts_to_float32
def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    """Quadratic for errors below `beta`, and of slope one beyond."""
    reduction = checked_reduction(size_average, reduce, reduction)
    _check_sizes(input, target)
    if beta < 0:
        raise RuntimeError(f"smooth_l1_loss does not support negative values for beta, but got {beta}")
    if not beta:
        return _ABSOLUTE_ERROR.reduced(reduction, input, target)
    return _HUBER.reduced(reduction, input, target, float(beta), 1 / float(beta))


@autocasts_to_float32
def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0, weight: Tensor | None = None
) -> Tensor:
    """Quadratic for errors below `delta`, and of slope `delta` beyond."""
    reduction = checked_reduction(None, None, reduction)
    _check_sizes(input, target, weight)
    if delta <= 0:
        raise RuntimeError(f"huber_loss does not support non-positive values for delta, but got {delta}")
    return _HUBER.weighted(weight, reduction, input, target, float(delta), 1.0)


_POISSON_OF_LOG_RATE = Loss(
    "poisson_nll_loss",
    lambda x, count: x.exp() - count * x,
    lambda grad, x, count: grad * (x.exp() - count),
    lambda grad, x: -grad * x,
    domain=TO_FLOAT,
)
_POISSON_OF_RATE = Loss(
    "poisson_nll_loss",
    lambda x, count, eps: x - count * (x + eps).log(),
    lambda grad, x, count, eps: grad * (1 - count / (x + eps)),
    lambda grad, x, eps: -grad * (x + eps).log(),
    domain=TO_FLOAT,
)
_STIRLING = Elementwise(
    "log_factorial",
    lambda count: where(count <= 1, 0, (count + 0.5) * count.log() - count + _HALF_LOG_TWO_PI),
    lambda grad, count: where(count <= 1, 0, grad * (count.log() + 0.5 / count)),
    domain=TO_FLOAT,
)


@autocasts_to_float32
def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    size_average: bool | None = None,
    eps: float = 1e-8,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Of counts, given rates or their logarithms. `full` adds Stirling's estimate of log(target!)."""
    reduction = checked_reduction(size_average, reduce, reduction)
    loss, operands = (_POISSON_OF_LOG_RATE, (target,)) if log_input else (_POISSON_OF_RATE, (target, eps))
    if full:
        return reduced(loss(input, *operands) + _STIRLING(target), reduction)
    return loss.reduced(reduction, input, *operands)


def _gaussian(x: Any, y: Any, variance: Any, offset: Any) -> Any:
    return 0.5 * (variance.log() + (x - y) * (x - y) / variance) + offset


_GAUSSIAN = Loss(
    "gaussian_nll_loss",
    _gaussian,
    lambda grad, x, y, variance: grad * (x - y) / variance,
    lambda grad, x, y, variance: grad * (y - x) / variance,
    lambda grad, x, y, variance: 0.5 * grad * (1 - (x - y) * (x - y) / variance) / variance,
    domain=TO_FLOAT,
)


def _checked_variance(var: Tensor, shape: tuple[int, ...]) -> Tensor:
    """It may lack the input's last axis, or have size one along a single axis."""
    if var.numel() and (least := var.detach().amin().item()) < 0:
        raise ValueError(f"var has negative entry/entries, such as {least}")
    if var.shape == shape:
        return var
    if var.shape == shape[:-1]:
        return var.unsqueeze(-1)
    if var.ndim != len(shape) or [own for own, size in zip(var.shape, shape) if own != size] != [1]:
        raise ValueError(f"var is of incorrect size {list(var.shape)} for an input of size {list(shape)}")
    return var


def gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Tensor | float, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    """Of targets, given means and variances. Variances below `eps` count as `eps`; `full` adds the constant term."""
    if isinstance(var, Tensor):
        var = floored(_checked_variance(var, input.shape), eps)
    elif var < 0:
        raise ValueError(f"var has negative entry/entries, such as {var}")
    else:
        var = max(var, eps)
    reduction = checked_reduction(None, None, reduction)
    return _GAUSSIAN.reduced(reduction, input, target, var, _HALF_LOG_TWO_PI if full else 0.0)
