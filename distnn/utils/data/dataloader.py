"""Batches from a dataset."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from distnn.core.random import Generator
from distnn.utils.data.collate import default_collate, fetch
from distnn.utils.data.sampler import BatchSampler, RandomSampler, SequentialSampler, draw_seed


class DataLoader:
    """Reads batches in the calling process. Seeded alike, it shuffles as PyTorch's does."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Any = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        *,
        generator: Generator | None = None,
    ) -> None:
        if num_workers:
            raise NotImplementedError(f"worker processes are not supported; pass num_workers=0, not {num_workers}")
        if sampler is not None and shuffle:
            raise ValueError("sampler option is mutually exclusive with shuffle")
        if batch_sampler is not None and (batch_size != 1 or shuffle or sampler is not None or drop_last):
            raise ValueError(
                "batch_sampler option is mutually exclusive with batch_size, shuffle, sampler, and drop_last"
            )
        if sampler is None:
            sampler = RandomSampler(dataset, generator=generator) if shuffle else SequentialSampler(dataset)
        self.dataset, self.sampler, self.generator, self.collate_fn = (
            dataset,
            sampler,
            generator,
            collate_fn or default_collate,
        )
        self.batch_size, self.drop_last = batch_size if batch_sampler is None else None, drop_last
        self.batch_sampler = BatchSampler(sampler, batch_size, drop_last) if batch_sampler is None else batch_sampler
        self.num_workers, self.pin_memory = num_workers, pin_memory

    def __iter__(self) -> Iterator[Any]:
        draw_seed(self.generator)  # PyTorch draws its workers' seed here, and later numbers must stay in step
        return (fetch(self.dataset, indices, self.collate_fn) for indices in self.batch_sampler)

    def __len__(self) -> int:
        return len(self.batch_sampler)
