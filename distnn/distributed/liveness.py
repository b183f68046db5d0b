"""What each rank knows of the others: who has left, failed or fallen silent, and who waits for whom.

Every rank publishes its own news and subscribes to all others'. ZeroMQ's I/O thread sends and answers the heartbeats,
so a rank that is merely busy shows life even while it holds the GIL. News is read only by a rank that has to wait.
"""

import collections
import json
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import zmq
from zmq.utils.monitor import recv_monitor_message

from distnn.distributed.deadlock import Need, Report
from distnn.distributed.errors import DistError, name_ranks
from distnn.distributed.sockets import Sockets

_GRACE_SECONDS = 0.3  # after a connection ends: for its last message to be read, and for one attempt to reconnect
_LINGER_MS = 500


class Departure(NamedTuple):
    culprit: int  # the rank itself, unless it only followed another
    cause: str
    is_fatal: bool  # to the whole job, and not only to ranks that wait for it
    sent: int  # how many messages it had sent to this rank; -1 if it went without a word
    time: float


class Liveness:
    def __init__(self, rank: int, size: int, timeout: float) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        self.lock = threading.RLock()
        self.departures: dict[int, Departure] = {}
        self.reports: dict[int, Report] = {}
        self.report_counts: collections.Counter[int] = collections.Counter()
        self.sent, self.received = [0] * size, [0] * size  # messages to and from each rank
        self.needs: dict[int, Need] = {}  # by thread
        self.is_closed = False
        self._sockets: Sockets | None = None
        self._endpoints: dict[str, int] = {}
        self._addresses: Sequence[str] = ()
        self._disconnected: dict[int, float] = {}
        self._reconnected: set[int] = set()

    def listen(self, bind: Callable[[Sockets, zmq.Socket], Any]) -> Any:
        self._sockets = Sockets()
        self._outlet, self._inlet = self._sockets.open(zmq.XPUB), self._sockets.open(zmq.SUB)
        self._events = self._inlet.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECTED)
        self._outlet.xpub_verbose = True
        return bind(self._sockets, self._outlet)

    def connect(self, endpoints: Sequence[str], addresses: Sequence[str]) -> None:
        """Returns when every other rank has subscribed to this one."""
        assert self._sockets
        self._addresses, self._endpoints = addresses, {endpoint: peer for peer, endpoint in enumerate(endpoints)}
        del self._endpoints[endpoints[self.rank]]
        milliseconds = min(int(self.timeout * 1000) + 1, 2**31 - 1)
        self._inlet.heartbeat_ivl, self._inlet.heartbeat_timeout = min(milliseconds // 4 + 1, 1000), milliseconds
        self._inlet.subscribe(b"%d;" % self.rank)  # matches no message, but tells the publisher who has come
        self._inlet.subscribe(b"[")
        for endpoint in sorted(self._endpoints):  # ipc before tcp
            self._sockets.connect(self._inlet, endpoint)
        absent, subscribers = set(self._endpoints.values()), 0
        deadline = time.monotonic() + max(self.timeout, 10)
        while absent or subscribers < self.size - 1:
            if not self._outlet.poll(max(0, int((deadline - time.monotonic()) * 1000))):
                raise DistError(
                    f"{name_ranks(absent)} did not connect to rank {self.rank} at {endpoints[self.rank]}. Check the "
                    "firewall and the hosts' keys, or set DISTNN_ADDRESS to an address that the others can reach."
                )
            topic = self._outlet.recv()
            subscribers += topic == b"\x01["
            absent -= {int(topic[1:-1])} if topic[1:-1].isdigit() else set()

    def _publish(self, *news: Any) -> None:
        if self._sockets and not self.is_closed:
            self._outlet.send_json([self.rank, *news])

    def report(self, report: Report | None) -> None:
        """Tell all that this rank does nothing but wait, or, with None, that it runs again."""
        with self.lock:
            self._file(self.rank, report)
            self._publish("report", report)

    def say_farewell(self, culprit: int, cause: str, is_fatal: bool) -> None:
        with self.lock:
            self._publish("farewell", culprit, cause[-20_000:], is_fatal, self.sent)

    def _file(self, rank: int, report: Report | None) -> None:
        self.report_counts[rank] += 1
        self.reports.pop(rank, None)
        if report:
            self.reports[rank] = report

    def read_news(self) -> None:
        with self.lock:
            if not self._sockets or self.is_closed:
                return
            now = time.monotonic()
            while self._events.poll(0):
                event = recv_monitor_message(self._events)
                peer = self._endpoints[event["endpoint"].decode()]
                if event["event"] == zmq.EVENT_DISCONNECTED:
                    self._disconnected.setdefault(peer, now)
                elif peer in self._disconnected:
                    self._reconnected.add(peer)
            while self._inlet.poll(0):
                self._take(json.loads(self._inlet.recv()), now)
            for peer, since in self._disconnected.items():
                if peer not in self.departures and now - since > _GRACE_SECONDS:
                    self._depart(peer, Departure(peer, self._describe_loss(peer), False, -1, now))

    def is_lost(self, peer: int) -> bool:
        """Whether a rank has gone in any but an orderly way."""
        departure = self.departures.get(peer)
        return departure is not None and (departure.is_fatal or departure.sent < 0)

    def _take(self, news: Any, now: float) -> None:
        match news:
            case [peer, "report", None]:
                self._file(peer, None)
            case [peer, "report", [needs, sent]]:
                self._file(peer, Report([Need(*need) for need in needs], sent))
            case [peer, "farewell", culprit, cause, is_fatal, sent]:
                self._depart(peer, Departure(culprit, cause, is_fatal, sent[self.rank], now))

    def _depart(self, peer: int, departure: Departure) -> None:
        self.departures[peer] = departure
        self._file(peer, None)

    def _describe_loss(self, peer: int) -> str:
        silence = f"no sign of life for {self.timeout:g} s"
        is_near = any(near == peer and endpoint.startswith("ipc:") for endpoint, near in self._endpoints.items())
        who = f"rank {peer}" if is_near else f"rank {peer} on {self._addresses[peer]}"
        if peer in self._reconnected:  # its kernel still accepts connections
            return f"{who} is stopped or frozen: it has given {silence}"
        return f"{who} has died" if is_near else f"{who} has died, or the link to it is cut and has given {silence}"

    def close(self) -> None:
        with self.lock:
            if self._sockets and not self.is_closed:
                self._inlet.disable_monitor()
                self._events.close(0)
                self._inlet.close()
                self._outlet.close(_LINGER_MS)
                self._sockets.close()
            self.is_closed = True
