"""The connectionist temporal classification loss."""

from typing import Any

import numpy as np

from distnn.autograd.graph import record
from distnn.core.tensor import Tensor, common_device, wrap
from distnn.nn.functional.loss_reduction import checked_reduction, reduced
from distnn.ops.autocasting import autocasts_to_float32
from distnn.ops.creation import as_tensor

__all__ = ["ctc_loss"]


def _no_second_derivative(*arguments: Any) -> Any:
    raise NotImplementedError("the second derivative of ctc_loss is not implemented")


def ctc_loss_backward(grad: Tensor, needs: Any, log_probs: Tensor, kept: Any, zero_infinity: bool) -> tuple[Tensor]:
    array = grad._device.kernels.ctc_gradient(grad._array, kept, zero_infinity)
    return (record(wrap(array, grad._device), _no_second_derivative, (grad, log_probs)),)


def _host_integers(name: str, values: Any) -> np.ndarray:
    tensor = as_tensor(values)
    if tensor.is_floating_point() and tensor.numel():
        raise RuntimeError(f"{name} must be integral, but got {tensor.dtype}")
    return tensor.cpu().long().numpy()


def _checked_lengths(name: str, lengths: Any, batch: int, most: int) -> np.ndarray:
    counts = _host_integers(name, lengths).reshape(-1)
    if len(counts) != batch:
        raise RuntimeError(f"{name} must be of size batch_size, {batch}, but has {len(counts)} elements")
    if counts.min() < 0 or counts.max() > most:
        raise RuntimeError(f"Expected {name} to have values from 0 to {most}, but got {counts.tolist()}")
    return counts


def _checked_labels(targets: Tensor, lengths: np.ndarray, classes: int) -> np.ndarray:
    """A row for each sample, padded with zeros."""
    given, used = targets.detach().cpu().long().numpy(), np.arange(lengths.max()) < lengths[:, None]
    if given.shape[0] != (len(lengths) if given.ndim == 2 else lengths.sum()):
        raise RuntimeError(f"targets of size {list(given.shape)} do not match target_lengths {lengths.tolist()}")
    labels = np.zeros(used.shape, np.int64)
    labels[used] = given[:, : used.shape[1]][used] if given.ndim == 2 else given
    if len(strays := labels[(labels < 0) | (labels >= classes)]):
        raise RuntimeError(f"target {strays[0]} is out of range for {classes} classes")
    return labels


@autocasts_to_float32
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """The output of a log-softmax (time, batch, classes), or (time, classes), against unaligned label sequences.

    `targets` are padded, (batch, longest), or laid end to end. "mean" first divides each loss by its target's length.
    `zero_infinity` zeroes the loss, and the gradient, of a target that is too long for its input.
    """
    reduction, device = checked_reduction(None, None, reduction), common_device(log_probs)
    if log_probs.ndim not in (2, 3) or not log_probs.numel() or targets.ndim not in (1, 2):
        raise RuntimeError(
            "ctc_loss takes non-empty 2D or 3D log_probs and 1D or 2D targets, "
            f"but got sizes {list(log_probs.shape)} and {list(targets.shape)}"
        )
    if not log_probs.is_floating_point():
        raise NotImplementedError(f"ctc_loss is not implemented for {log_probs.dtype}")
    scores = log_probs if log_probs.ndim == 3 else log_probs.unsqueeze(1)
    scores = scores.float() if scores.element_size() == 2 else scores
    time, batch, classes = scores.shape
    if not 0 <= blank < classes:
        raise RuntimeError(f"blank must be in label range, but got {blank} for {classes} classes")
    input_lengths = _checked_lengths("input_lengths", input_lengths, batch, time)
    target_lengths = _checked_lengths("target_lengths", target_lengths, batch, targets.shape[-1])
    labels = _checked_labels(targets, target_lengths, classes)

    array, kept = device.kernels.ctc_losses(scores._array, labels, input_lengths, target_lengths, blank)
    losses = record(wrap(array, device), ctc_loss_backward, (scores,), scores, kept, bool(zero_infinity))
    if zero_infinity:
        losses = losses.masked_fill(losses == np.inf, 0)
    if reduction == "mean":
        losses = losses / as_tensor(np.maximum(target_lengths, 1), losses.dtype, device)
    return reduced(losses if log_probs.ndim == 3 else losses.squeeze(0), reduction).to(log_probs.dtype)
