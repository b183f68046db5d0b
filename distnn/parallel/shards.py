"""One parameter's shard, and the whole tensor that is gathered from all ranks' shards when it is needed."""

import math
from typing import Any

from distnn import distributed as dist
from distnn.core.placement import SHARDS, Split, even_shares
from distnn.core.tensor import Tensor, wrap
from distnn.parallel.splits import make_split, whole_shape

_TAGS = 127  # each message ends with its parameter's number, modulo this, which even bfloat16 holds exactly
_HINT = "a fully sharded model: every rank must use the same parameters in the same order, in evaluation too"


def shard_split(shape: tuple[int, ...], group: dist.ProcessGroup) -> Split:
    """Along the first dimension that divides well enough, or else along the longest."""
    ranks = dist.get_world_size(group)
    fitting = (dim for dim, size in enumerate(shape) if size % ranks == 0 or size >= 16 * ranks)
    dim = next(fitting, shape.index(max(shape)))
    return make_split(SHARDS, group, dim, tuple((run,) for run in even_shares(shape[dim], ranks)))


class Exchange:
    """The two collectives between a whole tensor and its shards. Messages are padded to the largest shard."""

    def __init__(self, split: Split, number: int) -> None:
        self.split, self._tag = split, number % _TAGS
        self._runs = [runs[0] for runs in split.ranges]
        self._rank = dist.get_rank(split.group)

    def _parts(self, whole: Tensor) -> list[Tensor]:
        return [whole.narrow(self.split.dim, run.start, len(run)) for run in self._runs]

    def _messages(self, whole: Tensor) -> Tensor:
        most = math.prod(whole.shape) // sum(map(len, self._runs)) * len(self._runs[0])
        return whole.new_empty(len(self._runs), most + 1)

    def _check(self, tags: Tensor) -> None:
        if (tags != self._tag).any():
            raise RuntimeError(f"the ranks asked for different parameters of {_HINT}")

    def gather(self, shard: Any, device: Any) -> Any:
        """The whole array, from this rank's."""
        own = wrap(shard, device)
        whole = own.new_empty(whole_shape(own.shape, [self.split]))
        messages = self._messages(whole)
        sent = messages.new_full(messages.shape[1:], self._tag)
        _stretch(sent, own).copy_(own)
        with dist.hint(_HINT):
            dist.all_gather_into_tensor(messages.view(-1), sent, self.split.group)
        self._check(messages[:, -1])
        for part, message in zip(self._parts(whole), messages):
            part.copy_(_stretch(message, part))
        return whole._array

    def average(self, grad: Tensor) -> Tensor:
        """This rank's shard of the mean of the ranks' gradients."""
        whole = grad.detach()
        messages, parts = self._messages(whole), self._parts(whole)
        for part, message in zip(parts, messages):
            _stretch(message, part).copy_(part)
            message[part.numel() :] = self._tag
        received = messages.new_empty(messages.shape[1])
        with dist.hint(_HINT):
            dist.reduce_scatter_tensor(received, messages.view(-1), dist.ReduceOp.AVG, self.split.group)
        self._check(received[-1:].float().mul_(16).round_().div_(16))
        return _stretch(received, parts[self._rank])


def _stretch(message: Tensor, like: Tensor) -> Tensor:
    return message[: like.numel()].view(like.shape)
