"""Batches from a dataset."""

import itertools
from collections.abc import Callable, Iterable
from multiprocessing.context import BaseContext
from typing import Any, Generic

from distnn.core.random import Generator
from distnn.utils.data.collate import default_collate, default_convert
from distnn.utils.data.dataset import IterableDataset, Sample
from distnn.utils.data.loading import Batches, Loader
from distnn.utils.data.readers import BatchReader, Reader, StreamReader
from distnn.utils.data.sampler import BatchSampler, RandomSampler, SequentialSampler, batch_count, draw_seed

_FIXED = frozenset(["dataset", "batch_size", "batch_sampler", "sampler", "drop_last", "persistent_workers"])


class DataLoader(Loader, Generic[Sample]):
    """Reads batches, here or in `num_workers` processes. Seeded alike, it shuffles and seeds workers as PyTorch's does.

    Workers are forked unless `multiprocessing_context` says otherwise. `pin_memory` has no effect.
    """

    _is_built = False

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: str | BaseContext | None = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        super().__init__(
            num_workers, timeout, worker_init_fn, multiprocessing_context, prefetch_factor, persistent_workers, in_order
        )
        chooses_order = shuffle or sampler is not None
        if isinstance(dataset, IterableDataset):
            if chooses_order or batch_sampler is not None:
                raise ValueError(
                    "DataLoader with IterableDataset: expected no shuffle, sampler or batch_sampler option"
                )
        elif sampler is None:
            sampler = RandomSampler(dataset, generator=generator) if shuffle else SequentialSampler(dataset)
        elif shuffle:
            raise ValueError("sampler option is mutually exclusive with shuffle")
        if batch_sampler is not None:
            if batch_size != 1 or chooses_order or drop_last:
                raise ValueError(
                    "batch_sampler option is mutually exclusive with batch_size, shuffle, sampler, and drop_last"
                )
            batch_size = None
        elif batch_size is not None:
            batch_sampler = BatchSampler(sampler, batch_size, drop_last)
        elif drop_last:
            raise ValueError("batch_size=None option disables auto-batching and is mutually exclusive with drop_last")
        self.dataset, self.batch_size, self.drop_last, self.generator = dataset, batch_size, drop_last, generator
        self.sampler: Any = sampler
        self.batch_sampler: Any = batch_sampler
        self.collate_fn = collate_fn or (default_convert if batch_sampler is None else default_collate)
        self.pin_memory, self.pin_memory_device = pin_memory, pin_memory_device
        self._is_built = True

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_built and name in _FIXED:
            raise ValueError(f"{name} attribute should not be set after {type(self).__name__} is initialized")
        super().__setattr__(name, value)

    def __iter__(self) -> Batches:
        reader: Reader
        tasks: Iterable[Any]
        if isinstance(self.dataset, IterableDataset):
            reader = StreamReader(self.dataset, self.collate_fn, self.batch_size, self.drop_last)
            tasks = itertools.repeat(None)
        elif self.batch_sampler is None:
            reader, tasks = Reader(self.dataset, self.collate_fn), self.sampler
        else:
            reader, tasks = BatchReader(self.dataset, self.collate_fn), self.batch_sampler
        return self._run(reader, tasks, lambda: draw_seed(self.generator))

    def __len__(self) -> int:
        if isinstance(self.dataset, IterableDataset):
            return batch_count(len(self.dataset), self.batch_size or 1, self.drop_last)  # type: ignore[arg-type]
        return len(self.sampler if self.batch_sampler is None else self.batch_sampler)
