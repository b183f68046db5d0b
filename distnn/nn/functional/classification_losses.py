"""Losses over classes. The class axis is 1, or 0 for a single sample."""

from distnn.autograd.fusion import fused
from distnn.autograd.modes import mode
from distnn.core import dtypes
from distnn.core.tensor import Tensor, common_device, same_dtype
from distnn.nn.functional.loss_reduction import Loss, checked_reduction, reduced
from distnn.ops.autocasting import autocasts_to_float32, call_cast

__all__ = ["cross_entropy", "nll_loss"]

_INT64 = dtypes.int64.numpy
_SURPRISE = Loss(
    "cross_entropy",
    lambda log_odds, chance, scale: -log_odds * chance * scale,
    lambda grad, chance, scale: -grad * chance * scale,
    lambda grad, log_odds, scale: -grad * log_odds * scale,
)


def _along_classes(weight: Tensor, like: Tensor) -> Tensor:
    return weight.view(-1, *[1] * (like.ndim - 2))


def _likelihood_loss(
    log_odds: Tensor, target: Tensor, weight: Tensor | None, ignored: int, reduction: str, smoothing: float
) -> Tensor:
    counts, classes = target != ignored, log_odds.shape[1]
    wrong = counts & ((target < 0) | (target >= classes))
    if wrong.any():
        raise IndexError(f"Target {target[wrong][0].item()} is out of bounds for {classes} classes.")
    labels = target * counts
    weights = counts.to(log_odds.dtype) if weight is None else weight[labels] * counts
    losses = -log_odds.gather(1, labels.unsqueeze(1)).squeeze(1) * weights
    if smoothing:
        spread = log_odds if weight is None else log_odds * _along_classes(weight, log_odds)
        losses = (1 - smoothing) * losses - smoothing / classes * spread.sum(1)
    losses = losses.where(counts, 0)
    if reduction != "mean":
        return reduced(losses, reduction)
    wide = dtypes.promote_types(losses.dtype, dtypes.float32)
    return (losses.sum(dtype=wide) / weights.sum(dtype=wide)).to(losses.dtype)


@fused("nll_loss")
def _nll_loss(log_probs: Tensor, target: Tensor, weight: Tensor | None, ignored: int, reduction: str) -> Tensor:
    return _likelihood_loss(log_probs, target, weight, ignored, reduction, 0)


@fused("cross_entropy")
def _cross_entropy(
    logits: Tensor, target: Tensor, weight: Tensor | None, ignored: int, reduction: str, smoothing: float
) -> Tensor:
    return _likelihood_loss(logits.log_softmax(1), target, weight, ignored, reduction, smoothing)


_cross_entropy.__wrapped__.__name__ = "nll_loss"  # type: ignore[attr-defined]  # PyTorch's name for its node


def _check_scores(name: str, input: Tensor, target: Tensor, weight: Tensor | None) -> None:
    common_device(input, target, weight)
    shape = input._array.shape
    if not shape:
        raise ValueError(f"{name}: expected an input of 1 or more dimensions, but got a scalar")
    if input._array.dtype not in dtypes.FLOATS:
        raise NotImplementedError(f"{name} is not implemented for {input.dtype}")
    if weight is not None:
        same_dtype(name, input, weight)
        classes = shape[min(1, len(shape) - 1)]
        if weight._array.shape != (classes,):
            raise RuntimeError(
                f"weight should be defined for all {classes} classes, but has shape {list(weight.shape)}"
            )


def _checked_labels(input: Tensor, target: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor]:
    """Both with a batch axis."""
    if input._array.ndim == 1:
        input, target = input.unsqueeze(0), target.unsqueeze(0) if target.ndim == 0 else target
    shape, labels = input._array.shape, target._array.shape
    if labels[:1] != shape[:1]:
        raise ValueError(
            f"Expected input batch_size ({shape[0]}) to match target batch_size ({labels[0] if labels else 0})."
        )
    if labels[1:] != shape[2:]:
        raise RuntimeError(f"Expected target size {[shape[0], *shape[2:]]} for input {list(shape)}, got {list(labels)}")
    if weight is not None and weight.requires_grad and mode.enabled:
        raise RuntimeError("the loss is not differentiable with respect to the class weights")
    if target._array.dtype != _INT64:
        if target.dtype is not dtypes.uint8:
            raise RuntimeError(f"expected class indices of dtype int64, but got {target.dtype}")
        target = target.long()
    return input, target


@autocasts_to_float32
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Log-probabilities (batch, classes, *) against class indices (batch, *)."""
    reduction = checked_reduction(size_average, reduce, reduction)
    _check_scores("nll_loss", input, target, weight)
    loss = _nll_loss(*_checked_labels(input, target, weight), weight, ignore_index, reduction)
    return loss.view(()) if input.ndim == 1 else loss


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Logits (batch, classes, *) against class indices (batch, *) or probabilities (batch, classes, *)."""
    reduction = checked_reduction(size_average, reduce, reduction)
    if mode.autocast:  # not the decorator, whose extra call every training step would pay
        arguments = (input, target, weight, None, ignore_index, None, reduction, label_smoothing)
        return call_cast(cross_entropy, arguments, {}, dtypes.float32)
    _check_scores("cross_entropy", input, target, weight)
    if not 0 <= label_smoothing <= 1:
        raise RuntimeError(f"label_smoothing must be between 0.0 and 1.0. Got: {label_smoothing}")
    if input._array.shape != target._array.shape:
        loss = _cross_entropy(*_checked_labels(input, target, weight), weight, ignore_index, reduction, label_smoothing)
        return loss.view(()) if input._array.ndim == 1 else loss
    if not target.is_floating_point():
        raise RuntimeError(f"Expected floating point type for target with class probabilities, got {target.dtype}")
    if ignore_index >= 0:
        raise RuntimeError(f"ignore_index={ignore_index} is not supported for floating point target")
    axis = min(1, input.ndim - 1)
    if label_smoothing:
        target = target * (1 - label_smoothing) + label_smoothing / input.shape[axis]
    if weight is not None:
        target = target * _along_classes(weight, input)
    if reduction == "none":
        return _SURPRISE(input.log_softmax(axis), target, 1.0).sum(axis)
    # The mean is over samples, each of which has a term for every class.
    return _SURPRISE.reduced(
        reduction, input.log_softmax(axis), target, input.shape[axis] if reduction == "mean" else 1
    )
