"""Losses between probabilities, element by element."""

import math
import warnings
from typing import Any

from distnn.core.size import broadcast
from distnn.core.tensor import Tensor, common_device, same_dtype
from distnn.nn.functional.loss_reduction import Loss, checked_reduction, reduced
from distnn.ops.autocasting import autocasts_to_float32
from distnn.ops.elementwise import FLOAT_ONLY
from distnn_kernels.formula import maximum, sigmoid, where

__all__ = [
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "kl_div",
    "multilabel_soft_margin_loss",
    "soft_margin_loss",
]

_LEAST_LOG = -100
_LEAST_VARIANCE = 1e-12


def _is_probability(x: Any) -> Any:
    return (x >= 0) & (x <= 1)


def _binary_entropy(p: Any, y: Any) -> Any:
    """NaN marks operands that are out of range."""
    loss = (y - 1) * maximum((-p).log1p(), _LEAST_LOG) - y * maximum(p.log(), _LEAST_LOG)
    return where(_is_probability(p) & _is_probability(y), loss, math.nan)


_BINARY_ENTROPY = Loss(
    "binary_cross_entropy",
    _binary_entropy,
    lambda grad, p, y: grad * (p - y) / maximum((1 - p) * p, _LEAST_VARIANCE),
    lambda grad, p: grad * ((-p).log1p() - p.log()),
    domain=FLOAT_ONLY,
)


def _decay(x: Any) -> Any:
    """exp(-|x|), written so that its derivative at zero is the one from the right."""
    return where(x < 0, x, -x).exp()


def _softplus(x: Any) -> Any:
    return where(x < 0, 0, x) + _decay(x).log1p()


_LOGIT_ENTROPY = Loss(
    "binary_cross_entropy_with_logits",
    lambda x, y: where(x < 0, -y * x, (1 - y) * x) + _decay(x).log1p(),
    lambda grad, x, y: grad * (sigmoid(x) - y),
    lambda grad, x: -grad * x,
    domain=FLOAT_ONLY,
)
_BALANCED_LOGIT_ENTROPY = Loss(
    "binary_cross_entropy_with_logits",
    lambda x, y, boost: (1 - y) * _softplus(x) + boost * y * _softplus(-x),
    lambda grad, x, y, boost: grad * ((1 - y + boost * y) * sigmoid(x) - boost * y),
    lambda grad, x, boost: grad * (boost * _softplus(-x) - _softplus(x)),
    lambda grad, x, y: grad * y * _softplus(-x),
    domain=FLOAT_ONLY,
)
_SOFT_MARGIN = Loss(
    "soft_margin_loss",
    lambda x, y: _softplus(-x * y),
    lambda grad, x, y: -grad * y * sigmoid(-x * y),
    lambda grad, x, y: -grad * x * sigmoid(-x * y),
    domain=FLOAT_ONLY,
)


def _check_fits(input: Tensor, **others: Tensor | None) -> None:
    """The others may be broadcast to the input, but not the input to them."""
    shape = input._array.shape
    for name, other in others.items():
        if other is not None and broadcast((shape, other._array.shape)) != shape:
            raise RuntimeError(f"{name} of size {list(other.shape)} does not fit an input of size {list(shape)}")


def _check_binary(input: Tensor, target: Tensor, weight: Tensor | None, pos_weight: Tensor | None = None) -> None:
    common_device(input, target, weight, pos_weight)
    if input._array.shape != target._array.shape:
        raise ValueError(f"Target size ({list(target.shape)}) must be the same as input size ({list(input.shape)})")
    if not target.is_floating_point():
        raise RuntimeError(f"the target holds probabilities, so it must be floating point, but got {target.dtype}")
    if weight is not None or pos_weight is not None:
        _check_fits(input, weight=weight, pos_weight=pos_weight)


@autocasts_to_float32
def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Probabilities (*) against probabilities (*). Logarithms stop at -100."""
    reduction = checked_reduction(size_average, reduce, reduction)
    _check_binary(input, target, weight)
    same_dtype("binary_cross_entropy", input, target)
    loss = _BINARY_ENTROPY.weighted(weight, reduction, input, target)
    if math.isnan((loss.detach().sum() if reduction == "none" else loss).item()):
        for name, values in (("input", input.detach()), ("target", target.detach())):
            if len(strays := values[~_is_probability(values)]):
                raise RuntimeError(f"all elements of {name} should be between 0 and 1, but one is {strays[0].item()}")
    return loss


@autocasts_to_float32
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """Logits (*) against probabilities (*). `pos_weight` scales the term of the positive examples."""
    reduction = checked_reduction(size_average, reduce, reduction)
    _check_binary(input, target, weight, pos_weight)
    if pos_weight is None:
        return _LOGIT_ENTROPY.weighted(weight, reduction, input, target)
    return _BALANCED_LOGIT_ENTROPY.weighted(weight, reduction, input, target, pos_weight)


@autocasts_to_float32
def soft_margin_loss(
    input: Tensor, target: Tensor, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
) -> Tensor:
    """Logits (*) against labels (*) of 1 or -1."""
    reduction = checked_reduction(size_average, reduce, reduction)
    common_device(input, target)
    _check_fits(input, target=target)
    return _SOFT_MARGIN.reduced(reduction, input, target)


def multilabel_soft_margin_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Logits (*, classes) against labels (*, classes) of 0 or 1. A sample's loss is the mean over its classes."""
    reduction = checked_reduction(size_average, reduce, reduction)
    losses = _LOGIT_ENTROPY(input, target)
    return reduced((losses if weight is None else losses * weight).mean(input.ndim - 1), reduction)


_DIVERGENCE = Loss(
    "kl_div",
    lambda x, p: p * (where(p == 0, 1, p).log() - x),
    lambda grad, p: -grad * p,
    lambda grad, x, p: grad * (where(p == 0, 1, p).log() + 1 - x),
)
_DIVERGENCE_OF_LOGS = Loss(
    "kl_div",
    lambda x, y: y.exp() * (y - x),
    lambda grad, y: -grad * y.exp(),
    lambda grad, x, y: grad * y.exp() * (y - x + 1),
)


@autocasts_to_float32
def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """Log-probabilities (batch, *) against probabilities, or against their logarithms with `log_target`.

    `reduction="batchmean"` gives the divergence of a sample, on average.
    """
    common_device(input, target)
    if not (input.is_floating_point() and target.is_floating_point()):
        raise RuntimeError(f"kl_div takes floating point tensors, but got {input.dtype} and {target.dtype}")
    if reduction == "mean" and size_average is None and reduce is None:
        warnings.warn("reduction='mean' divides by all elements; the KL divergence is 'batchmean'.", stacklevel=3)
    by_batch = reduction == "batchmean"
    reduction = checked_reduction(size_average, reduce, "sum" if by_batch else reduction)
    loss = (_DIVERGENCE_OF_LOGS if log_target else _DIVERGENCE).reduced(reduction, input, target)
    return loss / len(input) if by_batch and input.ndim else loss
