"""A process group: ranks, the team that carries their collectives, and the order in which those run."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from distnn.distributed import calls
from distnn.distributed.calls import Call
from distnn.distributed.errors import Disagreement, DistError, NestedCall, name_ranks
from distnn.distributed.team import Team
from distnn.distributed.work import Work, Worker

_EXPLANATION = Call("the report on a disagreement")


class ProcessGroup:
    """Made by `init_process_group`, `new_group` and `Mesh`.

    `ranks` are the members' ranks in the world. Unless the group `spans_hosts`, a collective is cheaper when run at
    once than when overlapped through `async_op`.
    """

    def __init__(self, team: Team, backend: str, spans_hosts: bool, limit: float | None) -> None:
        self.team, self.backend, self.spans_hosts, self.limit = team, backend, spans_hosts, limit
        self.ranks: Sequence[int] = team.members
        self.unusable = ""  # why, if it is
        self._count = 0
        self._lock = threading.RLock()
        self._running: Call | None = None
        self._worker: Worker | None = None
        self._latest: Work | None = None

    def rank(self) -> int:
        return self.team.rank

    def size(self) -> int:
        return self.team.size

    def name(self) -> str:
        return self.backend

    def __repr__(self) -> str:
        return f"ProcessGroup(backend={self.backend!r}, ranks={list(self.ranks)})"

    def __deepcopy__(self, memo: Any) -> "ProcessGroup":
        return self

    def check_usable(self) -> None:
        if self.unusable:
            raise DistError(f"{self} cannot be used: {self.unusable}")

    def run(self, collective: Callable[..., Any], call: Call, *arguments: Any) -> Any:
        """`collective(call, *arguments)`, after all that were asked for earlier."""
        if self._latest:
            self.finish_pending()
        with self._lock:
            if self.unusable:
                self.check_usable()
            if self._running:
                raise NestedCall(self._running.text)
            self._count += 1
            calls.context.limit = self.limit
            try:
                self._running = call
                return collective(call, *arguments)
            except Disagreement:
                raise DistError(self.explain(call)) from None
            except BaseException as error:
                self.unusable = f"{call.text} was cut short by {error!r}"
                raise
            finally:
                self._running = None

    def submit(self, action: Callable[[], Any]) -> Work:
        """Have the group's communication thread run `action`, which calls `run`."""
        self.check_usable()
        self._worker = self._worker or Worker(self.team.mailbox.liveness)
        work = self._latest = self._worker.submit(action)
        return work

    def finish_pending(self) -> None:
        if self._worker and self._worker.thread is not threading.current_thread():
            latest, self._latest = self._latest, None
            if latest and not latest.is_completed():
                try:
                    latest.wait()
                finally:
                    self._latest = self._latest or (None if latest.is_completed() else latest)

    def explain(self, call: Call) -> str:
        """All ranks come here together, and leave in step, so that the group stays usable."""
        own = np.frombuffer(f"{call.text}, at {calls.source_line()}".encode(errors="replace"), np.uint8)
        sides: dict[str, list[int]] = {}
        for rank, text in zip(self.ranks, self.team.exchange(_EXPLANATION, [own] * self.size())):
            sides.setdefault(text.tobytes().decode(), []).append(rank)
        lines = [f"  {name_ranks(ranks)}: {text}" for text, ranks in sides.items()]
        return "\n".join([f"ranks disagree on collective number {self._count} of their group:", *lines])

    def close(self) -> None:
        self.unusable = "it has been destroyed"
        if self._worker:
            self._worker.stop()
