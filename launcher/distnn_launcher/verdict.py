"""Of all the ranks that fail, find the one that failed first, and for a reason of its own."""

import collections
import math
import signal
import time
from typing import Any, NamedTuple

# Counted from the first failure: ranks that fail at the same moment get to say so, then SIGTERM, then the end.
_TERMINATE_SECONDS, _KILL_SECONDS = 0.25, 0.8
_HINTS: dict[int, str] = {signal.SIGKILL: " (which is also how the kernel ends a process when memory runs out)"}


class Failure(NamedTuple):
    rank: int
    text: str
    status: int | None = None  # if the rank has exited without a report; negative for a signal
    culprit: int | None = None  # the rank that it only followed

    def summary(self) -> str:
        """One line: the exception's, if there is a traceback."""
        first, *rest = self.text.splitlines()
        unindented = [line for line in rest if line and not line.startswith((" ", "Traceback"))]
        return unindented[-1] if unindented else first


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"


def shell_status(status: int) -> int:
    return 128 - status if status < 0 else status


class Verdict:
    """Hears what happens to the ranks, and says when to end them and why."""

    def __init__(self) -> None:
        self.failures: list[Failure] = []  # in the order in which they were seen
        self.is_terminating = False  # from then on, a rank that a signal ends has not failed
        self._failed_at = math.inf
        self._joins: collections.Counter[int] = collections.Counter()  # each rank's calls of init_process_group
        self._joining: set[int] = set()  # the ranks that are inside one
        self._in_mpi: set[int] = set()  # the ranks that have yet to begin an orderly exit, which finalizes MPI
        self._exited: set[int] = set()

    def fail(self, failure: Failure) -> None:
        if all(failure.rank != other.rank for other in self.failures):
            self.failures.append(failure)
            self._failed_at = min(self._failed_at, time.monotonic())

    def take_note(self, rank: int, note: dict[str, Any]) -> None:
        if note["event"] == "joining":
            self._joins[rank] += 1
            self._joining.add(rank)
            self._look_for_absentees()
        elif note["event"] == "joined":
            self._joining.discard(rank)
            if note["backend"] == "mpi":
                self._in_mpi.add(rank)
        elif note["event"] == "exiting":
            self._in_mpi.discard(rank)
        else:
            self.fail(Failure(rank, note["text"], culprit=note["culprit"]))

    def take_exit(self, rank: int, status: int, last_words: str = "", who: str = "") -> None:
        who = who or f"rank {rank}"
        if status and not (self.is_terminating and status in (-signal.SIGTERM, -signal.SIGKILL)):
            how = f"exited with status {status}" if status > 0 else f"was killed by {signal_name(-status)}"
            text = f"{who} {how}{_HINTS.get(-status, '')}"
            self.fail(Failure(rank, f"{text}:\n{last_words}" if last_words else text, status))
        elif not status and rank in self._in_mpi:  # mpiexec now interrupts the others, which are not to blame
            self.fail(Failure(rank, f"{who} exited without finalizing MPI, as os._exit does", 0))
        if rank >= 0:
            self._exited.add(rank)
            self._look_for_absentees()

    def _look_for_absentees(self) -> None:
        if not self._joining or self.failures:
            return
        waiter = max(sorted(self._joining), key=self._joins.__getitem__)
        if absent := [rank for rank in self._exited if self._joins[rank] < self._joins[waiter]]:
            rank = min(absent)
            self.fail(Failure(rank, f"rank {rank} has exited, but rank {waiter} waits for it in init_process_group", 0))

    def cause(self) -> Failure:
        first = self.failures[0]
        own = [failure for failure in self.failures if failure.rank == first.culprit and failure.culprit is None]
        return own[0] if own else first

    def spared(self) -> set[int] | None:
        """Once, when it is time for SIGTERM: the ranks to leave out, as they may be about to say what happened."""
        if self.is_terminating or time.monotonic() < self._failed_at + _TERMINATE_SECONDS:
            return None
        self.is_terminating, cause = True, self.cause()
        return {cause.rank if cause.culprit is None else cause.culprit} - self._exited

    def is_time_up(self) -> bool:
        return time.monotonic() > self._failed_at + _KILL_SECONDS
