"""A loader's side of its worker processes."""

import collections
import contextlib
import itertools
import math
import multiprocessing.util
import os
import signal
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from distnn.utils.data.readers import Exhausted, Reader
from distnn.utils.data.slot import Slot
from distnn.utils.data.worker import WorkerInfo, serve
from distnn_launcher.verdict import signal_name

_CHECK_SECONDS = 0.2  # how often a waiting loader looks for dead workers
_GRACE_SECONDS = 5.0  # for workers to finish the batch in hand, when they are no longer needed

# A worker learns that its loader is gone when these close, so no forked process may keep them open.
_loader_ends: weakref.WeakSet[Connection | Slot] = weakref.WeakSet()


def _close_loader_ends() -> None:
    for end in list(_loader_ends):
        end.close()


os.register_at_fork(after_in_child=_close_loader_ends)


class _Worker:
    """Answers tasks in order. It can hold one in each of its slots."""

    def __init__(
        self, context: Any, reader: Reader, info: WorkerInfo, init_fn: Callable[[int], None] | None, depth: int
    ) -> None:
        self.id, self._slots = info.id, [Slot() for _ in range(depth)]
        self._to_fill, self._to_empty = itertools.cycle(self._slots), itertools.cycle(self._slots)
        (self.bell, its_bell), (its_lifeline, self._lifeline) = Pipe(), Pipe(duplex=False)
        _loader_ends.update([self.bell, self._lifeline])
        arguments = (reader, info, init_fn, self._slots, its_bell, its_lifeline)
        self.process = context.Process(target=serve, args=arguments, name=f"distnn-loader-{info.id}", daemon=True)
        with its_bell, its_lifeline:
            self.process.start()
        _loader_ends.update(self._slots)

    def send(self, message: Any) -> None:
        next(self._to_fill).put(message)
        with contextlib.suppress(ConnectionError):  # waiting for the answer reports the death
            self.bell.send_bytes(b"")

    def answer(self) -> Slot:
        try:
            self.bell.recv_bytes()
        except (EOFError, ConnectionError):
            raise self.death() from None
        return next(self._to_empty)

    def death(self) -> RuntimeError:
        self.process.join(_GRACE_SECONDS)
        code = self.process.exitcode
        how = f"was killed by {signal_name(-code)}" if code and code < 0 else f"had exit code {code}"
        hint = ", which often means that memory ran out" if code == -signal.SIGKILL else ""
        return RuntimeError(f"DataLoader worker {self.id} (pid {self.process.pid}) exited unexpectedly: it {how}{hint}")

    def end(self, deadline: float) -> None:
        self.process.join(max(0, deadline - time.monotonic()))
        self.process.kill()
        self.process.join()
        self._lifeline.close()
        for slot in self._slots:
            slot.close()


def _end_all(workers: Sequence[_Worker]) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    with contextlib.ExitStack() as ending:  # Ctrl-C during one worker's grace must not spare the others
        for worker in workers:
            worker.bell.close()
            ending.callback(worker.end, deadline)


class WorkerPool:
    """Processes that each hold `depth` tasks ahead. They end with this object, or with this process."""

    def __init__(
        self, context: Any, reader: Reader, size: int, seed: int, init_fn: Callable[[int], None] | None, depth: int
    ) -> None:
        self._workers: list[_Worker] = []
        self._asked: collections.deque[_Worker] = collections.deque()  # once for each open task, oldest first
        self._tasks: Iterator[Any] = iter(())
        self._depth, self.epoch = depth, 0
        # It runs before `multiprocessing` waits for its children at exit, and never in a forked process.
        self.close = multiprocessing.util.Finalize(self, _end_all, (self._workers,), exitpriority=0)
        for number in range(size):
            info = WorkerInfo(number, size, seed + number, reader.dataset)
            self._workers.append(_Worker(context, reader, info, init_fn, depth))

    @property
    def is_open(self) -> bool:
        return self.close.still_active()

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """An exchange that is broken off, even by Ctrl-C, leaves the slots out of step, and so ends the workers."""
        if not self.is_open and self._asked:
            raise RuntimeError("this iterator's DataLoader workers have been stopped; iterate over the loader anew")
        try:
            yield
        except BaseException:
            for worker in self._workers:
                worker.process.kill()
            self.close()
            raise

    def begin(self, tasks: Iterator[Any], timeout: float) -> None:
        """Start an epoch, and drop what is left of the one before."""
        with self._all_or_nothing():
            while self._asked:
                self._answer(timeout, in_order=False)
            self._tasks, self.epoch = tasks, self.epoch + 1
            for worker in self._workers * self._depth:
                self._ask(worker)

    def next_answer(self, timeout: float, in_order: bool) -> tuple[Any, Exception | None]:
        """A batch, or what was raised in its place: `Exhausted` at the epoch's end."""
        with self._all_or_nothing():
            while self._asked:
                worker, slot = self._answer(timeout, in_order)
                batch, error = slot.take()
                if not isinstance(error, Exhausted):
                    self._ask(worker)
                    return batch, error
        return None, Exhausted()

    def _ask(self, worker: _Worker) -> None:
        for task in itertools.islice(self._tasks, 1):
            worker.send((self.epoch, task))
            self._asked.append(worker)

    def _answer(self, timeout: float, in_order: bool) -> tuple[_Worker, Slot]:
        worker = self._wait([self._asked[0]] if in_order else list(dict.fromkeys(self._asked)), timeout)
        slot = worker.answer()
        self._asked.remove(worker)
        return worker, slot

    def _wait(self, candidates: Sequence[_Worker], timeout: float) -> _Worker:
        deadline, bells = time.monotonic() + (timeout or math.inf), [worker.bell for worker in candidates]
        while not (ready := wait(bells, min(_CHECK_SECONDS, deadline - time.monotonic()))):
            for worker in self._workers:
                if not worker.process.is_alive():
                    raise worker.death()
            if time.monotonic() >= deadline:
                raise RuntimeError(
                    f"DataLoader timed out after {timeout} seconds, waiting for worker {candidates[0].id}"
                )
        return next(worker for worker in candidates if worker.bell in ready)
