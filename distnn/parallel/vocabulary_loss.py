"""Cross-entropy of logits that are spread over ranks by class."""

from distnn import distributed as dist
from distnn.core import dtypes
from distnn.core.tensor import Tensor
from distnn.nn import functional as F
from distnn.nn.functional.classification_losses import _check_scores, _checked_labels
from distnn.nn.functional.embeddings import check_rows
from distnn.nn.functional.loss_reduction import checked_reduction, reduced
from distnn.ops.autocasting import autocasts_to_float32
from distnn.ops.joining import stack
from distnn.parallel.collective_ops import sum_partials
from distnn.parallel.slicing.spread import SpreadTensor

__all__ = ["cross_entropy"]


def _is_spread_by_class(input: Tensor) -> bool:
    return isinstance(input, SpreadTensor) and input.axis == 1 and all(len(runs) == 1 for runs in input.division.ranges)


@autocasts_to_float32
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`F.cross_entropy`. Logits (batch, classes, *) from a "vocabulary" layer are not gathered: against class indices,
    the ranks exchange four numbers a sample.
    """
    if not _is_spread_by_class(input) or target.is_floating_point() or not 0 <= label_smoothing <= 1:
        return F.cross_entropy(input, target, weight, None, ignore_index, None, reduction, label_smoothing)
    checked_reduction(None, None, reduction)
    _check_scores("cross_entropy", input.outline(), target, weight)
    target, classes, group = _checked_labels(input.outline(), target, weight)[1], input.shape[1], input.division.group
    counts = target != ignore_index
    labels = target * counts
    check_rows(labels, classes, IndexError, "classes")

    (own,), wide = input.division.ranges[group.rank()], dtypes.promote_types(input.dtype, dtypes.float32)
    largest = input.part.detach().amax(1, True).to(wide)
    dist.all_reduce(largest, dist.ReduceOp.MAX, group)
    logits = input.part.to(wide) - largest
    is_own = (labels >= own.start) & (labels < own.stop)
    chosen = logits.gather(1, ((labels - own.start) * is_own).unsqueeze(1)).squeeze(1).where(is_own, 0)
    scales = logits.new_ones(classes) if weight is None else weight.to(wide)
    terms = [logits.exp().sum(1), chosen]
    if label_smoothing:
        terms.append(logits.movedim(1, -1).mul(scales[own.start : own.stop]).sum(-1))
    sums = sum_partials(stack(terms), group)

    normaliser, weights = sums[0].log(), scales[labels] * counts
    losses = (normaliser - sums[1]) * weights
    if label_smoothing:
        losses = (1 - label_smoothing) * losses + label_smoothing / classes * (normaliser * scales.sum() - sums[2])
    losses = losses.where(counts, 0)
    return (losses.sum() / weights.sum() if reduction == "mean" else reduced(losses, reduction)).to(input.dtype)
