"""One global batch a step, shared out among the ranks."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from distnn import distributed as dist
from distnn.core.placement import even_shares
from distnn.utils.data.collate import default_collate, fetch
from distnn.utils.data.sampler import BatchSampler, check_positive


class DistributedLoader:
    """Yields this rank's share of each global batch of `batch_size` samples.

    A global batch depends on the seed, the epoch and the step, and not on the number of ranks. Each sample comes once
    an epoch, and every rank takes the same number of steps. For the latest batch, `count` is the number of samples that
    are this rank's, and `weight` is that number relative to an even share. A rank with no share gets one stand-in
    sample, with `count` and `weight` zero.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        collate_fn: Callable[[Any], Any] | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        check_positive("batch_size", batch_size)
        self.dataset, self.batch_size, self.shuffle, self.seed, self.drop_last = (
            dataset,
            batch_size,
            shuffle,
            seed,
            drop_last,
        )
        self.collate_fn = collate_fn or default_collate
        self._rank, self.ranks = dist.get_rank(group), dist.get_world_size(group)
        self.count, self.weight = 0, 1.0
        self.set_epoch(0)

    def __len__(self) -> int:
        return len(BatchSampler(range(len(self.dataset)), self.batch_size, self.drop_last))

    def set_epoch(self, epoch: int) -> None:
        """Never needed for reshuffling; it chooses the epoch that comes next."""
        self.load_state_dict({"epoch": epoch, "step": 0})

    def state_dict(self) -> dict[str, int]:
        """The epoch, and how many of its batches have been given out. It holds on any number of ranks."""
        return {"epoch": self.epoch, "step": self.step}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """The next iteration gives the rest of that epoch."""
        self.epoch, self.step, self._is_under_way = state["epoch"], state["step"], False

    def __iter__(self) -> Iterator[Any]:
        if self._is_under_way:  # the last iteration was broken off
            self.set_epoch(self.epoch + 1)
        self._is_under_way = True
        order = np.arange(len(self.dataset))
        if self.shuffle:  # RandomState's numbers, unlike Generator's, are the same in every NumPy release
            np.random.RandomState([*divmod(self.seed % 2**64, 2**32), self.epoch]).shuffle(order)
        rest = order[self.step * self.batch_size :].tolist()
        return self._shares(BatchSampler(rest, self.batch_size, self.drop_last), self.epoch)

    def _shares(self, batches: BatchSampler, epoch: int) -> Iterator[Any]:
        for batch in batches:
            own = even_shares(len(batch), self.ranks)[self._rank]
            samples = fetch(self.dataset, batch[own.start : own.stop] or batch[:1], self.collate_fn)
            self.count, self.weight = len(own), len(own) * self.ranks / len(batch)
            self.step += self.epoch == epoch
            yield samples
        if self.epoch == epoch:
            self.set_epoch(epoch + 1)
