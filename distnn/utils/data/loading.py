"""What all loaders share: running a reader over an epoch's tasks, here or in workers."""

import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.context import BaseContext
from typing import Any

from distnn.utils.data.pool import WorkerPool
from distnn.utils.data.readers import Exhausted, Reader
from distnn.utils.data.sampler import check_positive


class Loader:
    """The options for worker processes, under DataLoader's names."""

    _pool: WorkerPool | None = None  # of persistent workers

    def __init__(
        self,
        num_workers: int,
        timeout: float,
        worker_init_fn: Callable[[int], None] | None,
        multiprocessing_context: str | BaseContext | None,
        prefetch_factor: int | None,
        persistent_workers: bool,
        in_order: bool = True,
    ) -> None:
        for name, value in (("num_workers", num_workers), ("timeout", timeout)):
            if value < 0:
                raise ValueError(f"{name} option should be non-negative, but got {value}")
        for name, is_given in (
            ("prefetch_factor", prefetch_factor is not None),
            ("persistent_workers", persistent_workers),
            ("multiprocessing_context", multiprocessing_context is not None),
        ):
            if is_given and not num_workers:
                raise ValueError(f"{name} option needs num_workers > 0")
        if num_workers:
            prefetch_factor = 2 if prefetch_factor is None else prefetch_factor
            check_positive("prefetch_factor", prefetch_factor)
        if isinstance(multiprocessing_context, str):
            multiprocessing_context = multiprocessing.get_context(multiprocessing_context)
        if not isinstance(multiprocessing_context, BaseContext | None):
            raise TypeError(f"multiprocessing_context must be a context or its name, not {multiprocessing_context!r}")
        self.num_workers, self.timeout, self.worker_init_fn = num_workers, timeout, worker_init_fn
        self.multiprocessing_context, self.prefetch_factor = multiprocessing_context, prefetch_factor
        self.persistent_workers, self.in_order = persistent_workers, in_order

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pool": None}

    def _run(self, reader: Reader, tasks: Iterable[Any], draw_seed: Callable[[], int]) -> "Batches":
        """Like PyTorch, it draws the workers' seed after starting on the tasks, even if there are no workers."""
        tasks, pool = iter(tasks), self._pool
        if not self.num_workers:
            draw_seed()
            return _LocalBatches(self, reader, tasks)
        if pool is None or not pool.is_open:
            context = self.multiprocessing_context or multiprocessing.get_context("fork")
            depth = self.prefetch_factor or 2
            pool = WorkerPool(context, reader, self.num_workers, draw_seed(), self.worker_init_fn, depth)
            self._pool = pool if self.persistent_workers else None
        return _WorkerBatches(self, pool, tasks)


class Batches(Iterator[Any]):
    """One epoch. Unlike a generator, it can go on after a batch has raised an exception."""

    _loader: Any

    def __len__(self) -> int:
        return len(self._loader)


class _LocalBatches(Batches):
    def __init__(self, loader: Loader, reader: Reader, tasks: Iterator[Any]) -> None:
        self._loader, self._reader, self._tasks = loader, reader, tasks
        reader.restart()

    def __next__(self) -> Any:
        try:
            return self._reader.read(next(self._tasks))
        except Exhausted:
            raise StopIteration from None


class _WorkerBatches(Batches):
    def __init__(self, loader: Loader, pool: WorkerPool, tasks: Iterator[Any]) -> None:
        pool.begin(tasks, loader.timeout)
        self._loader, self._pool, self._epoch = loader, pool, pool.epoch

    def __next__(self) -> Any:
        if self._pool.epoch != self._epoch:
            raise RuntimeError("a loader with persistent_workers serves one iterator at a time, and has a newer one")
        batch, error = self._pool.next_answer(self._loader.timeout, self._loader.in_order)
        if error is None:
            return batch
        if isinstance(error, Exhausted):
            if self._pool is not self._loader._pool:
                self._pool.close()
            raise StopIteration
        try:
            raise error
        finally:
            del error  # a cycle through the traceback would keep the workers alive
