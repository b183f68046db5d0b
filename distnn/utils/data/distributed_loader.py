"""One global batch a step, shared out among the ranks."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from distnn import distributed as dist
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
        self._rank, self._ranks = dist.get_rank(group), dist.get_world_size(group)
        self.epoch, self.count, self.weight = 0, 0, 1.0

    def __len__(self) -> int:
        return len(BatchSampler(range(len(self.dataset)), self.batch_size, self.drop_last))

    def __iter__(self) -> Iterator[Any]:
        order = np.arange(len(self.dataset))
        if self.shuffle:  # RandomState's numbers, unlike Generator's, are the same in every NumPy release
            np.random.RandomState([*divmod(self.seed % 2**64, 2**32), self.epoch]).shuffle(order)
        self.epoch += 1
        return self._shares(BatchSampler(order.tolist(), self.batch_size, self.drop_last))

    def _shares(self, batches: BatchSampler) -> Iterator[Any]:
        for batch in batches:
            each, extra = divmod(len(batch), self._ranks)
            start = self._rank * each + min(self._rank, extra)
            self.count = each + (self._rank < extra)
            self.weight = self.count * self._ranks / len(batch)
            yield fetch(self.dataset, batch[start : start + self.count] or batch[:1], self.collate_fn)
