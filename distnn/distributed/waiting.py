"""Every wait for another rank goes through here, which is why none can hang in silence."""

import itertools
import math
import sys
import threading
import time
from collections.abc import Callable, Sequence

from distnn.distributed import calls
from distnn.distributed.deadlock import Need, Report, stuck_ranks
from distnn.distributed.errors import DistError, PeerError, name_ranks
from distnn.distributed.liveness import Departure, Liveness

SLICE_SECONDS = 0.05  # the longest that a waiter goes without calling `Wait.check`
_REPORT_SECONDS = 1
_CONFIRM_SECONDS = 0.4
_CONFIRMATIONS = 3
_MENTION_SECONDS = 30.0

_serials = itertools.count()


class Patience:
    """Mentions a long wait, each time that its length has doubled, and ends it after `limit` seconds."""

    def __init__(self, rank: int, limit: float | None) -> None:
        self._rank, self._limit, self._mention_at = rank, limit or math.inf, _MENTION_SECONDS
        self.start = time.monotonic()

    def check(self, whom: Callable[[], str]) -> None:
        seconds = time.monotonic() - self.start
        if seconds > self._limit:
            raise DistError(f"timed out: rank {self._rank} has waited {self._limit:g} s for {whom()}")
        if seconds > self._mention_at:
            self._mention_at = 2 * seconds
            print(f"distnn: rank {self._rank} has waited {seconds:.0f} s for {whom()}", file=sys.stderr)


class Wait:
    """`with Wait(liveness, call) as wait:` goes round a loop that calls `wait.check` whenever it comes up empty."""

    def __init__(self, liveness: Liveness, call: str) -> None:
        self._liveness, self._call = liveness, call
        self._patience = Patience(liveness.rank, calls.context.limit)
        self._checked = self._reported = self._patience.start
        self._where, self._serial = "", 0
        self._loss: Departure | None = None
        self._report: Report | None = None
        self._suspects: dict[int, Report] = {}
        self._counts: dict[int, int] = {}

    def __enter__(self) -> "Wait":
        return self

    def __exit__(self, *error: object) -> None:
        self._liveness.needs.pop(threading.get_ident(), None)
        if self._report:
            self._liveness.report(None)

    def check(self, peers: Sequence[int], for_message: bool = False, any_will_do: bool = False) -> None:
        """Raises if the wait cannot end. Without `peers`, the wait is for another thread of this rank."""
        liveness, now = self._liveness, time.monotonic()
        if now - self._checked < SLICE_SECONDS / 2:
            return
        self._checked = now
        if not self._where:
            call = calls.context.call.text if calls.context.call else self._call
            self._where, self._serial = f"in {call}, at {calls.source_line()}", next(_serials)
        with liveness.lock:
            if liveness.is_closed:
                raise DistError(f"the process group was destroyed while rank {liveness.rank} waited {self._where}")
            liveness.read_news()
            if peers:
                self._check_departures(peers, for_message, any_will_do)
                if any_will_do:
                    peers = [peer for peer in peers if not self._has_left(peer, for_message)] or peers
                text = f"{'any of ' * (any_will_do and len(peers) > 1)}{name_ranks(peers)} {self._where}"
                received = [liveness.received[peer] for peer in peers] if for_message else None
                liveness.needs[threading.get_ident()] = Need(self._serial, text, list(peers), received, any_will_do)
                self._patience.check(lambda: text)
            if threading.current_thread() is threading.main_thread():
                self._check_deadlock(now)

    def _has_left(self, peer: int, for_message: bool) -> bool:
        liveness = self._liveness
        if (departure := liveness.departures.get(peer)) is None:
            return False
        is_on_its_way = for_message and liveness.received[peer] < departure.sent
        return not is_on_its_way or self._checked - departure.time > liveness.timeout

    def _check_departures(self, peers: Sequence[int], for_message: bool, any_will_do: bool) -> None:
        departures = self._liveness.departures
        left = [departures[peer] for peer in peers if self._has_left(peer, for_message)]
        losses = [departure for departure in departures.values() if departure.is_fatal]
        losses += left if len(left) == len(peers) or not any_will_do else []
        # The waiter looks once more after the news, for what a rank did just before it left.
        if self._loss in losses:
            loss = losses[0]
            waiting = f"rank {self._liveness.rank} was waiting for {name_ranks(peers)} {self._where}"
            raise PeerError(f"{waiting}\n{loss.cause}", loss.culprit, loss.cause, loss.is_fatal)
        self._loss = losses[0] if losses else None

    def _check_deadlock(self, now: float) -> None:
        liveness = self._liveness
        # Another of the user's threads might yet send what is missing.
        others = [thread for thread in threading.enumerate() if not (thread.daemon or thread.ident in liveness.needs)]
        has_company = any(thread is not threading.main_thread() for thread in others)
        if now - self._patience.start < (liveness.timeout if has_company else _REPORT_SECONDS):
            return
        needs = list(liveness.needs.values())
        report = Report(needs, list(liveness.sent)) if needs else None
        is_due = now - self._reported > _CONFIRM_SECONDS
        if is_due and (report != self._report or self._suspects):
            self._report, self._reported = report, now
            liveness.report(report)

        # Reports may be out of date, so each suspect has to repeat its own.
        stuck = stuck_ranks(liveness.reports)
        suspects = {rank: liveness.reports[rank] for rank in sorted(stuck)} if liveness.rank in stuck else {}
        if suspects != self._suspects:
            self._suspects, self._counts = suspects, dict(liveness.report_counts)
        elif suspects and all(liveness.report_counts[r] >= self._counts[r] + _CONFIRMATIONS for r in suspects):
            raise DistError(_describe_deadlock(suspects))


def _describe_deadlock(reports: dict[int, Report]) -> str:
    waiters: dict[str, list[int]] = {}
    for rank, report in reports.items():
        for need in report.needs:
            waiters.setdefault(need.text, []).append(rank)
    lines = [f"  {name_ranks(ranks)} wait{'s' * (len(ranks) == 1)} for {text}" for text, ranks in waiters.items()]
    return "\n".join(["deadlock: these ranks wait for each other", *lines])
