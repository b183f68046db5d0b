"""Cut a batch into micro-batches, and weight their losses so that together they are the batch's."""

from collections.abc import Callable
from typing import Any

from distnn.core.nesting import map_tensors, tensors_in
from distnn.core.placement import even_shares
from distnn.core.tensor import Tensor
from distnn.nn import CrossEntropyLoss, NLLLoss

_IGNORED = -100  # the classification losses' default


def batch_size(batch: Any) -> int:
    """Of the tensors in `batch`; zero if it has none, and -1 if they disagree."""
    sizes = {len(tensor) for tensor in tensors_in(batch) if tensor.ndim}
    return -1 if len(sizes) > 1 else max(sizes, default=0)


def cut(batch: Any, size: int, count: int) -> list[Any]:
    def part(run: range) -> Any:
        return map_tensors(lambda tensor: tensor[run.start : run.stop] if tensor.ndim else tensor, batch)

    return list(map(part, even_shares(size, count)))


def items_averaged(loss_fn: Callable[..., Tensor], targets: Any, samples: int) -> float:
    """What a mean loss divides by, up to a factor that is the same for every micro-batch."""
    if not isinstance(targets, Tensor) or targets.is_floating_point():
        return samples
    if not isinstance(loss_fn, CrossEntropyLoss | NLLLoss):
        return (targets.long() != _IGNORED).sum().item()
    labels = targets[targets != loss_fn.ignore_index]
    return labels.numel() if loss_fn.weight is None else loss_fn.weight[labels.long()].sum().item()
