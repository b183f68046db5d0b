"""Losses that ask one score or distance to beat another by a margin."""

import functools
from collections.abc import Callable
from typing import Any

from distnn.core import dtypes
from distnn.core.tensor import Tensor, common_device
from distnn.nn.functional.loss_reduction import Loss, checked_reduction, reduced
from distnn.ops.autocasting import autocasts_to_float32
from distnn.ops.creation import arange
from distnn.ops.elementwise import NUMERIC
from distnn.ops.pair_distances import pairwise_distance
from distnn_kernels.formula import maximum, where

__all__ = [
    "cosine_embedding_loss",
    "hinge_embedding_loss",
    "margin_ranking_loss",
    "multi_margin_loss",
    "multilabel_margin_loss",
    "triplet_margin_loss",
    "triplet_margin_with_distance_loss",
]

_LEAST_SQUARED_NORM = 1e-12


def _shortfall(first: Any, second: Any, sign: Any, margin: Any) -> Any:
    return sign * (second - first) + margin


_RANKING = Loss(
    "margin_ranking_loss",
    lambda a, b, sign, margin: maximum(_shortfall(a, b, sign, margin), 0),
    lambda grad, a, b, sign, margin: where(_shortfall(a, b, sign, margin) >= 0, -grad * sign, 0),
    lambda grad, a, b, sign, margin: where(_shortfall(a, b, sign, margin) >= 0, grad * sign, 0),
    lambda grad, a, b, sign, margin: where(_shortfall(a, b, sign, margin) >= 0, grad * (b - a), 0),
    domain=NUMERIC,
)
_HINGE = Loss(
    "hinge_embedding_loss",
    lambda x, sign, margin: where(sign != 1, maximum(margin - x, 0), 0) + where(sign != -1, x, 0),
    lambda grad, x, sign, margin: where(sign != -1, grad, 0) - where((sign != 1) & (x <= margin), grad, 0),
)
_COSINE_HINGE = Loss(
    "cosine_embedding_loss",
    lambda cosine, sign, margin: where(sign == 1, 1 - cosine, where(sign == -1, maximum(cosine - margin, 0), 0)),
    lambda grad, cosine, sign, margin: where(sign == 1, -grad, where((sign == -1) & (cosine >= margin), grad, 0)),
)


def _check_ranks(name: str, **tensors: Tensor) -> None:
    common_device(*tensors.values())
    if len({tensor._array.ndim for tensor in tensors.values()}) > 1:
        sizes = ", ".join(f"{role} {list(tensor.shape)}" for role, tensor in tensors.items())
        raise RuntimeError(f"{name}: the tensors must have the same number of dimensions, but got {sizes}")


@autocasts_to_float32
def margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Two scores (*), and a target (*) of 1 where the first should be higher or -1 where the second should."""
    reduction = checked_reduction(size_average, reduce, reduction)
    _check_ranks("margin_ranking_loss", input1=input1, input2=input2, target=target)
    return _RANKING.reduced(reduction, input1, input2, target, float(margin))


@autocasts_to_float32
def hinge_embedding_loss(
    input: Tensor,
    target: Tensor,
    margin: float = 1.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Distances (*), and a target (*) of 1 for like pairs or -1 for unlike ones."""
    reduction = checked_reduction(size_average, reduce, reduction)
    common_device(input, target)
    signs = target.to(input.dtype) if input.is_floating_point() else target
    return _HINGE.reduced(reduction, input, signs, float(margin))


@autocasts_to_float32
def cosine_embedding_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Two embeddings (batch, features), and a target (batch,) of 1 for like pairs or -1 for unlike ones."""
    reduction = checked_reduction(size_average, reduce, reduction)
    common_device(input1, input2, target)
    if target.ndim > 1 or input1.ndim != target.ndim + 1 or input2.ndim != target.ndim + 1:
        raise RuntimeError(
            "cosine_embedding_loss takes 2D inputs and a 1D target, or 1D inputs and a 0D target, "
            f"but got sizes {list(input1.shape)}, {list(input2.shape)} and {list(target.shape)}"
        )
    first, second = ((x * x).sum(-1) + _LEAST_SQUARED_NORM for x in (input1, input2))
    cosine = (input1 * input2).sum(-1) / (first * second).sqrt()
    return _COSINE_HINGE.reduced(reduction, cosine, target.to(cosine.dtype), float(margin))


def check_triplet_margin(margin: float) -> None:
    if margin <= 0:
        raise ValueError(f"margin must be greater than 0, got {margin}")


def triplet_margin_with_distance_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """An anchor should be nearer to its positive than to its negative, by `margin`.

    With `swap`, the positive stands in for the anchor where it is the nearer of the two to the negative.
    """
    reduction = checked_reduction(None, None, reduction)
    check_triplet_margin(margin)
    _check_ranks("triplet_margin_loss", anchor=anchor, positive=positive, negative=negative)
    distance = pairwise_distance if distance_function is None else distance_function
    near, far = distance(anchor, positive), distance(anchor, negative)
    if swap:
        far = far.minimum(distance(positive, negative))
    return _RANKING.reduced(reduction, far, near, 1.0, float(margin))


@autocasts_to_float32
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`triplet_margin_with_distance_loss` for three tensors (*, features) under the p-norm."""
    return triplet_margin_with_distance_loss(
        anchor,
        positive,
        negative,
        distance_function=functools.partial(pairwise_distance, p=p, eps=eps),
        margin=margin,
        swap=swap,
        reduction=checked_reduction(size_average, reduce, reduction),
    )


def _as_score_rows(input: Tensor, target: Tensor) -> Tensor:
    common_device(input, target)
    if input.ndim > 2 or input.shape[-1:] == (0,):
        raise RuntimeError(f"expected a non-empty vector or matrix of scores, but got size {list(input.shape)}")
    if target.dtype is not dtypes.int64:
        raise RuntimeError(f"expected class indices of dtype int64, but got {target.dtype}")
    return input if input.ndim == 2 else input.reshape(1, -1)


def _check_classes(target: Tensor, least: int, classes: int) -> None:
    for extreme in (target.amin().item(), target.amax().item()) if target.numel() else ():
        if not least <= extreme < classes:
            raise RuntimeError(f"target {extreme} is out of range for {classes} classes")


def check_multi_margin(p: int, weight: Tensor | None) -> None:
    if p not in (1, 2):
        raise ValueError(f"only p == 1 and p == 2 supported, but got {p}")
    if weight is not None and weight.ndim != 1:
        raise ValueError(f"weight must be one-dimensional, but has size {list(weight.shape)}")


@autocasts_to_float32
def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Scores (batch, classes) against class indices (batch,): the true class should beat each other by `margin`."""
    reduction = checked_reduction(size_average, reduce, reduction)
    check_multi_margin(p, weight)
    scores = _as_score_rows(input, target)
    batch, classes = scores.shape
    if target.ndim > 1 or target.numel() != batch:
        raise RuntimeError(f"inconsistent target size, expected {batch} but got {list(target.shape)}")
    if weight is not None and len(weight) != classes:
        raise RuntimeError(f"inconsistent weight size, expected {classes} but got {list(weight.shape)}")
    _check_classes(target, 0, classes)
    labels = target.reshape(batch, 1)
    hinges = (scores - (scores.gather(1, labels) - margin)).relu()
    hinges = hinges.masked_fill(labels == arange(classes, device=input.device), 0)
    losses = (hinges if p == 1 else hinges.square()).mean(1).view(target.shape)
    return reduced(losses if weight is None else losses * weight[target], reduction)


@autocasts_to_float32
def multilabel_margin_loss(
    input: Tensor, target: Tensor, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
) -> Tensor:
    """Scores (batch, classes) against lists of class indices (batch, classes), each ended by -1.

    Each listed class should beat each other class by one.
    """
    reduction = checked_reduction(size_average, reduce, reduction)
    scores = _as_score_rows(input, target)
    if (target.shape or (1,)) != (input.shape or (1,)):
        raise RuntimeError(f"inconsistent target size: {list(target.shape)} for input of size: {list(input.shape)}")
    classes, labels = scores.shape[1], target.reshape(scores.shape)
    _check_classes(target, -1, classes)
    listed = (labels < 0).cumsum(1) == 0
    longest = int(listed.any(0).sum())
    labels, listed = labels[:, :longest].clamp_min(0), listed[:, :longest, None]
    is_label = (listed & (labels.unsqueeze(2) == arange(classes, device=input.device))).any(1, keepdim=True)
    hinges = (scores.unsqueeze(1) - (scores.gather(1, labels).unsqueeze(2) - 1)).relu()  # (batch, longest, classes)
    losses = hinges.where(listed & ~is_label, 0).sum((1, 2)) / classes
    return reduced(losses.view(input.shape[:-1]), reduction)
