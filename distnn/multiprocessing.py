"""Python's `multiprocessing`, and `spawn`, which runs a function once for each rank."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import secrets
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing import *  # noqa: F403
from typing import Any

from distnn.distributed.world import abandon
from distnn_kernels.cpu.jit.threads import set_num_threads
from distnn_launcher import protocol
from distnn_launcher.cores import threads_for
from distnn_launcher.verdict import Failure, Verdict, signal_name

_POLL_SECONDS = 0.02


class ProcessException(Exception):
    def __init__(self, msg: str, error_index: int = -1, pid: int | None = None) -> None:
        super().__init__(msg)
        self.msg, self.error_index, self.pid = msg, error_index, pid


class ProcessRaisedException(ProcessException):
    """A rank raised an exception."""


class ProcessExitedException(ProcessException):
    """A rank was killed, exited with an error, or exited while others needed it."""

    exit_code: int = 0
    signal_name: str | None = None


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.kill(os.getpid(), signal.SIGKILL)


def _run_rank(fn: Callable[..., Any], index: int, args: Sequence[Any], ranks: int, job: str, notes: Any) -> None:
    # A script that spawns on several hosts sets the world's size itself. One that is a rank has inherited it.
    if "RANK" in os.environ or "WORLD_SIZE" not in os.environ:
        os.environ["WORLD_SIZE"] = str(ranks)
    os.environ.update({"RANK": str(index), "LOCAL_RANK": str(index), "LOCAL_WORLD_SIZE": str(ranks), protocol.JOB: job})
    if "OMP_NUM_THREADS" not in os.environ:
        os.environ["OMP_NUM_THREADS"] = str(threads := threads_for(index, ranks))
        set_num_threads(threads)
    protocol.supervisor = notes.send
    threading.Thread(target=_die_with_parent, name="distnn-parent", daemon=True).start()
    try:
        fn(index, *args)
    except (Exception, KeyboardInterrupt) as error:
        abandon(index, error)
        sys.exit(1)


class ProcessContext:
    """The ranks that `spawn` has started."""

    def __init__(self, processes: list[Any], notes: dict[Any, int]) -> None:
        self.processes, self._notes, self._verdict = processes, notes, Verdict()
        self._running = dict(enumerate(processes))

    def pids(self) -> list[int]:
        return [process.pid for process in self.processes]

    def join(self, timeout: float | None = None, grace_period: float | None = None) -> bool:
        """Whether all ranks have finished. If one fails, this ends the others and raises its failure."""
        start, verdict = time.monotonic(), self._verdict
        try:
            while self._running and not verdict.is_time_up():
                self._poll()
                if verdict.failures and grace_period:
                    self._end(patience=grace_period)
                    grace_period = None
                if (spared := verdict.spared()) is not None:
                    for rank in self._running.keys() - spared:
                        self._running[rank].terminate()
                if (
                    self._running
                    and timeout is not None
                    and not verdict.failures
                    and time.monotonic() - start > timeout
                ):
                    return False
        except BaseException:
            self._end(patience=1)
            raise
        self._end(patience=0)
        if verdict.failures:
            raise self._exception(verdict.cause())
        return True

    def _poll(self) -> None:
        """A rank's notes come before its exit."""
        sentinels = [process.sentinel for process in self._running.values()]
        multiprocessing.connection.wait([*self._notes, *sentinels], _POLL_SECONDS)
        exited = [rank for rank, process in self._running.items() if process.exitcode is not None]
        for notes, rank in list(self._notes.items()):
            try:
                while notes.poll():
                    self._verdict.take_note(rank, notes.recv())
            except (EOFError, OSError):
                del self._notes[notes]
        for rank in exited:
            self._verdict.take_exit(rank, self._running.pop(rank).exitcode)

    def _end(self, patience: float) -> None:
        deadline = time.monotonic() + patience
        for process in self.processes:
            with contextlib.suppress(KeyboardInterrupt):
                process.join(max(0, deadline - time.monotonic()))
            process.kill()
            process.join()

    def _exception(self, cause: Failure) -> ProcessException:
        rank = cause.rank if cause.culprit is None or cause.culprit >= len(self.processes) else cause.culprit
        if cause.status is None and cause.culprit is None:
            return ProcessRaisedException(cause.text, rank, self.processes[rank].pid)
        error = ProcessExitedException(cause.text, rank, self.processes[rank].pid)
        error.exit_code = self.processes[rank].exitcode
        error.signal_name = signal_name(-error.exit_code) if error.exit_code < 0 else None
        return error


def spawn(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> ProcessContext | None:
    """Call `fn(rank, *args)` in `nprocs` processes, in which `init_process_group()` needs no arguments."""
    if nprocs < 1:
        raise ValueError(f"nprocs must be at least 1, but is {nprocs}")
    starter: Any = multiprocessing.get_context(start_method)
    job, processes, notes = secrets.token_hex(8), [], {}
    for index in range(nprocs):
        reader, writer = starter.Pipe(duplex=False)
        with writer:
            process = starter.Process(target=_run_rank, args=(fn, index, args, nprocs, job, writer), daemon=daemon)
            process.start()
        processes.append(process)
        notes[reader] = index
    context = ProcessContext(processes, notes)
    if not join:
        return context
    context.join()
    return None


start_processes, SpawnContext = spawn, ProcessContext


def set_sharing_strategy(new_strategy: str) -> None:
    """Tensors cross between processes by value, so the strategy makes no difference."""
    if new_strategy not in ("file_descriptor", "file_system"):
        raise ValueError(f"the sharing strategy must be 'file_descriptor' or 'file_system', not {new_strategy!r}")
