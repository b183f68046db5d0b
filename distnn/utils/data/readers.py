"""Readers turn tasks into batches, in whichever process calls them."""

import dataclasses
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from distnn.core.random import manual_seed
from distnn.utils.data.collate import default_collate
from distnn.utils.data.dataset import collated_at, samples_at
from distnn.utils.data.sampler import batched


class Exhausted(Exception):
    """A reader has no more batches in this epoch."""


def seed_everything(seed: int, numpy_key: list[int]) -> None:
    """NumPy's seed is a hash of 32-bit words: under the same seed it would repeat another generator's numbers."""
    manual_seed(seed)
    random.seed(seed)
    np.random.seed(np.random.SeedSequence(numpy_key).generate_state(4))


@dataclasses.dataclass
class Reader:
    """A task is the index of one sample."""

    dataset: Any
    collate_fn: Callable[[Any], Any]

    def restart(self) -> None:
        """An epoch begins."""

    def read(self, task: Any) -> Any:
        return self.collate_fn(self.dataset[task])


class BatchReader(Reader):
    """A task is a batch's indices."""

    def read(self, task: Any) -> Any:
        if self.collate_fn is default_collate:
            return collated_at(self.dataset, task)
        return self.collate_fn(samples_at(self.dataset, task))


class SeededBatchReader(BatchReader):
    """A task is a key for the generators and a batch's indices, so a batch does not depend on those before it."""

    def read(self, task: Any) -> Any:
        key, indices = task
        seed_everything(int(np.random.SeedSequence(key).generate_state(1, np.uint64)[0] >> 1), [*key, 1])
        return super().read(indices)


@dataclasses.dataclass
class StreamReader(Reader):
    """Gives an iterable dataset's next batch, whatever the task."""

    batch_size: int | None
    drop_last: bool
    _rest: Iterator[Any] = dataclasses.field(init=False)

    def restart(self) -> None:
        samples = iter(self.dataset)
        self._rest = samples if self.batch_size is None else batched(samples, self.batch_size, self.drop_last)

    def read(self, task: Any) -> Any:
        try:
            samples = next(self._rest)
        except StopIteration:
            raise Exhausted from None
        return self.collate_fn(samples)
