"""Operations that finish later."""

import concurrent.futures
import datetime
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from distnn.distributed import calls
from distnn.distributed.errors import DistError
from distnn.distributed.liveness import Liveness
from distnn.distributed.waiting import SLICE_SECONDS, Wait


def seconds(timeout: datetime.timedelta | float | None) -> float | None:
    """None and zero mean no limit."""
    return (timeout.total_seconds() if isinstance(timeout, datetime.timedelta) else timeout) or None


class Work:
    """What `async_op=True`, `isend` and `irecv` return."""

    def __init__(self, liveness: Liveness) -> None:
        self._liveness = liveness
        self._future: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def settle(self, action: Callable[[], Any]) -> "Work":
        try:
            self._future.set_result(action())
        except BaseException as error:
            self._future.set_exception(error)
        return self

    def is_completed(self) -> bool:
        return self._future.done()

    def finishes_within(self, seconds: float) -> bool:
        return self._future.done() or bool(concurrent.futures.wait([self._future], seconds).done)

    def wait(self, timeout: datetime.timedelta | float | None = None) -> bool:
        """Raises what the operation raised."""
        start, limit = time.monotonic(), seconds(timeout)
        with Wait(self._liveness, "wait") as wait:
            while not self.finishes_within(SLICE_SECONDS):
                if limit and time.monotonic() - start > limit:
                    raise DistError(f"timed out: the operation has not finished after {limit:g} s")
                wait.check(())
        self._future.result()
        return True

    def exception(self) -> BaseException | None:
        return self._future.exception() if self.is_completed() else None

    def is_success(self) -> bool:
        return self.is_completed() and not self.exception()

    def result(self) -> Any:
        """The tensors that the operation wrote."""
        self.wait()
        return self._future.result()

    def get_future(self) -> "Future":
        return Future(self)


class Future:
    """The part of `torch.futures.Future` that goes with `Work`."""

    def __init__(self, work: Work) -> None:
        self._work = work
        self.done, self.wait, self.value = work.is_completed, work.result, work.result

    def then(self, callback: Callable[["Future"], Any]) -> "Future":
        following = Work(self._work._liveness)
        self._work._future.add_done_callback(lambda _: following.settle(lambda: callback(self)))
        return Future(following)


class Worker:
    """A communication thread, which runs what it is given in order."""

    def __init__(self, liveness: Liveness) -> None:
        self._liveness = liveness
        self._queue: queue.SimpleQueue[tuple[Work, Callable[[], Any], str] | None] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._serve, name="distnn-communication", daemon=True)
        self.thread.start()

    def submit(self, action: Callable[[], Any]) -> Work:
        work = Work(self._liveness)
        self._queue.put((work, action, calls.source_line()))
        return work

    def _serve(self) -> None:
        while task := self._queue.get():
            work, action, calls.context.line = task
            work.settle(action)
            del task, work, action  # or the tensors would live until the next operation

    def stop(self) -> None:
        self._queue.put(None)
