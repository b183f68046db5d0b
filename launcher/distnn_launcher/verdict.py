"""Of all the ranks that fail, find the one that failed first, and for a reason of its own."""

import signal
from typing import NamedTuple

_HINTS: dict[int, str] = {signal.SIGKILL: " (which is also how the kernel ends a process when memory runs out)"}


class Failure(NamedTuple):
    rank: int
    text: str
    status: int = 1
    culprit: int | None = None  # the rank that it only followed

    def summary(self) -> str:
        """One line: the exception's, if there is a traceback."""
        first, *rest = self.text.splitlines()
        unindented = [line for line in rest if line and not line.startswith((" ", "Traceback"))]
        return unindented[-1] if unindented else first


def describe_exit(who: str, status: int) -> str:
    """`status` is negative for a signal."""
    if status >= 0:
        return f"{who} exited with status {status}"
    name = signal.Signals(-status).name if -status in signal.Signals.__members__.values() else f"signal {-status}"
    return f"{who} was killed by {name}{_HINTS.get(-status, '')}"


def first_cause(failures: list[Failure]) -> Failure:
    """`failures` are in the order in which they were seen."""
    own = [failure for failure in failures if failure.culprit is None]
    blamed = [failure for failure in own if failure.rank == failures[0].culprit]
    return (blamed or (own if failures[0].culprit is None else failures))[0]
