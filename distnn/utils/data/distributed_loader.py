"""One global batch a step, shared out among the ranks."""

from collections.abc import Callable, Iterator
from multiprocessing.context import BaseContext
from typing import Any

import numpy as np

from distnn import distributed as dist
from distnn.core.placement import even_shares
from distnn.utils.data.collate import default_collate
from distnn.utils.data.loading import Loader
from distnn.utils.data.readers import BatchReader, SeededBatchReader
from distnn.utils.data.sampler import batch_count, batched, check_positive


class DistributedLoader(Loader):
    """Yields this rank's share of each global batch of `batch_size` samples.

    A global batch depends on the seed, the epoch and the step, and not on the number of ranks. Each sample comes once
    an epoch, and every rank takes the same number of steps. For the latest batch, `count` is the number of samples that
    are this rank's, and `weight` is that number relative to an even share. A rank with no share gets one stand-in
    sample, with `count` and `weight` zero.

    The keyword-only options are DataLoader's. Workers seed their generators for each batch, from the seed, the epoch,
    the step and the rank, so that random transforms repeat after a restart.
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
        *,
        num_workers: int = 0,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: str | BaseContext | None = None,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
    ) -> None:
        super().__init__(
            num_workers, timeout, worker_init_fn, multiprocessing_context, prefetch_factor, persistent_workers
        )
        check_positive("batch_size", batch_size)
        self.dataset, self.batch_size, self.drop_last = dataset, batch_size, drop_last
        self.shuffle, self.seed = shuffle, seed
        self.collate_fn = collate_fn or default_collate
        self._rank, self.ranks = dist.get_rank(group), dist.get_world_size(group)
        self.count, self.weight = 0, 1.0
        self._begin(0)

    def __len__(self) -> int:
        return batch_count(len(self.dataset), self.batch_size, self.drop_last)

    def set_epoch(self, epoch: int) -> None:
        """Never needed for reshuffling; it chooses the epoch that comes next. A restored place in that epoch stays."""
        if epoch != self.epoch or self._is_under_way:
            self._begin(epoch)

    def _begin(self, epoch: int) -> None:
        self.load_state_dict({"epoch": epoch, "step": 0})

    def state_dict(self) -> dict[str, int]:
        """The epoch, and how many of its batches and samples have been given out. It holds on any number of ranks."""
        return {"epoch": self.epoch, "step": self.step, "samples": self._samples}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """The next iteration gives the rest of that epoch, whatever batch size the state was saved with."""
        self.epoch, self.step, self._is_under_way = state["epoch"], state["step"], False
        self._samples = state.get("samples", self.step * self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        if self._is_under_way:  # the last iteration was broken off
            self._begin(self.epoch + 1)
        self._is_under_way = True
        order, key = np.arange(len(self.dataset)), [*divmod(self.seed % 2**64, 2**32), self.epoch]
        if self.shuffle:  # RandomState's numbers, unlike Generator's, are the same in every NumPy release
            np.random.RandomState(key).shuffle(order)
        rest = order[self._samples :].tolist()
        return self._shares(list(batched(rest, self.batch_size, self.drop_last)), key, self.step, self.epoch)

    def _own(self, batch: list[int]) -> list[int]:
        places = even_shares(len(batch), self.ranks)[self._rank]
        return batch[places.start : places.stop]

    def _read(self, batches: list[list[int]], key: list[int], first_step: int) -> Iterator[Any]:
        shares = (self._own(batch) or batch[:1] for batch in batches)
        if not self.num_workers:
            return map(BatchReader(self.dataset, self.collate_fn).read, shares)
        tasks = [([*key, step, self._rank], share) for step, share in enumerate(shares, first_step)]
        worker_seed = (self.seed + self._rank * self.num_workers) % 2**63
        return self._run(SeededBatchReader(self.dataset, self.collate_fn), tasks, lambda: worker_seed)

    def _shares(self, batches: list[list[int]], key: list[int], first_step: int, epoch: int) -> Iterator[Any]:
        for samples, batch in zip(self._read(batches, key, first_step), batches, strict=True):
            self.count = len(self._own(batch))
            self.weight = self.count * self.ranks / len(batch)
            if self.epoch == epoch:
                self.step, self._samples = self.step + 1, self._samples + len(batch)
            yield samples
        if self.epoch == epoch:
            self._begin(epoch + 1)
