"""Cut a batch into micro-batches, and weight their losses so that together they are the batch's."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from distnn.core.nesting import map_tensors, tensors_in
from distnn.core.placement import even_shares
from distnn.core.tensor import Tensor
from distnn.nn import CrossEntropyLoss, NLLLoss
from distnn.nn.functional import cross_entropy, nll_loss
from distnn.ops.joining import cat

_IGNORED = -100  # the classification losses' default


def batch_size(batch: Any) -> int:
    """Of the tensors in `batch`; zero if it has none, and -1 if they disagree."""
    sizes = {len(tensor) for tensor in tensors_in(batch) if tensor.ndim}
    return -1 if len(sizes) > 1 else max(sizes, default=0)


def cut(batch: Any, size: int, count: int) -> list[Any]:
    def part(run: range) -> Any:
        return map_tensors(lambda tensor: tensor[run.start : run.stop] if tensor.ndim else tensor, batch)

    return list(map(part, even_shares(size, count)))


def join(outputs: Sequence[Any]) -> Any:
    """The batch's output, from the micro-batches'."""

    def whole(parts: Sequence[Tensor]) -> Tensor:
        if parts[0].ndim:
            return cat(parts)
        if not all(part.equal(parts[0]) for part in parts):
            raise ValueError("the pipeline gives a scalar that differs between micro-batches; return one a sample")
        return parts[0]

    joined = map(whole, zip(*map(tensors_in, outputs)))
    return map_tensors(lambda _: next(joined), outputs[0])


def loss_option(loss_fn: Callable[..., Tensor], name: str, default: Any) -> Any:
    """A setting of a loss module, or of a `functools.partial`."""
    if isinstance(loss_fn, functools.partial):
        return loss_fn.keywords.get(name, default)
    return getattr(loss_fn, name, default)


def items_averaged(loss_fn: Any, targets: Any, samples: int) -> float:
    """What a mean loss divides by, up to a factor that is the same for every micro-batch."""
    if not isinstance(targets, Tensor) or targets.is_floating_point():
        return samples
    labels = targets.long()
    labels = labels[labels != loss_option(loss_fn, "ignore_index", _IGNORED)]
    if isinstance(loss_fn, CrossEntropyLoss | NLLLoss) or getattr(loss_fn, "func", None) in (cross_entropy, nll_loss):
        weight = loss_option(loss_fn, "weight", None)
        return labels.numel() if weight is None else weight[labels].sum().item()
    if not hasattr(loss_fn, "reduction") and (labels < 0).any():
        raise ValueError(
            f"cannot tell whether the loss ignores targets of {labels.min().item()}; pass `count=`, a function that "
            "gives the number of terms in the mean for some targets"
        )
    return labels.numel()
