"""How ranks first find each other: each hands in a card, and gets everyone's."""

import contextlib
import fcntl
import json
import os
import socket
import sys
import time
from collections.abc import Callable
from typing import Any, Protocol

import zmq
from zmq.utils.monitor import recv_monitor_message

from distnn.distributed.environment import Place
from distnn.distributed.errors import DistError, name_ranks
from distnn.distributed.sockets import HAS_LOCAL_SOCKETS, Sockets, local_endpoint
from distnn.distributed.waiting import Patience
from distnn_launcher.protocol import SECRET

_POLL_MS = 100
_LINGER_MS = 5000
_REFUSALS = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
_REFUSALS_BEFORE_GIVING_UP = 5


class Meeting(Protocol):
    def exchange(self, card: Any) -> list[Any]:
        """Everyone's card, in rank order. A card is JSON data."""

    def close(self) -> None: ...


def is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or host.startswith("127.")


def resolve(host: str) -> str:
    try:
        return "127.0.0.1" if host == "::1" else socket.gethostbyname(host)
    except OSError as error:
        raise DistError(f"cannot find an IPv4 address for the host {host!r}: {error}") from None


def meet(place: Place, limit: float) -> Meeting:
    if place.path:
        return _FileMeeting(place, limit)
    if place.local_size == place.size and (place.job or place.host):
        place.host = "127.0.0.1"
    if not place.host:
        raise ValueError(
            f"the world size is {place.size}, but the ranks have nowhere to meet: start them with `distnn launch`, "
            "set MASTER_ADDR and MASTER_PORT, or pass init_method"
        )
    is_local = HAS_LOCAL_SOCKETS and is_loopback(place.host) and place.local_size in (None, place.size)
    name = f"{place.job}-{place.port}" if is_local else None
    return (_Guest if place.rank else _Host)(place, name, limit)


def _patience(place: Place, limit: float) -> Callable[[str], None]:
    patience = Patience(place.rank, limit)
    return lambda whom: patience.check(lambda: f"{whom} in init_process_group")


class _Host:
    """Rank 0 collects the cards."""

    def __init__(self, place: Place, local_name: str | None, limit: float) -> None:
        self._place, self._check, self._sockets = place, _patience(place, limit), Sockets()
        self._socket = self._sockets.open(zmq.ROUTER)
        self._routes: dict[int, bytes] = {}
        try:
            if local_name:
                self._sockets.listen_locally(self._socket, local_name)
            else:
                host = str(place.host)
                self._sockets.listen(self._socket, resolve(host) if is_loopback(host) else "*", place.port)
        except zmq.ZMQError as error:
            self.close()
            raise DistError(f"rank 0 cannot listen on port {place.port}: {error}. Choose another port.") from None

    def exchange(self, card: Any) -> list[Any]:
        cards, size = {0: card}, self._place.size
        while len(cards) < size:
            if not self._socket.poll(_POLL_MS):
                self._check(name_ranks(set(range(size)) - set(cards)))
                continue
            route, *frames = self._socket.recv_multipart()
            try:
                rank, cards[rank] = self._admit(route, frames)
            except ValueError as error:
                print(f"distnn: rank 0 refused a peer: {error}", file=sys.stderr)
                self._socket.send_multipart([route, json.dumps(str(error)).encode()])
        ordered = [cards[rank] for rank in range(size)]
        reply = json.dumps(ordered).encode()
        for route in self._routes.values():
            self._socket.send_multipart([route, reply])
        return ordered

    def _admit(self, route: bytes, frames: list[bytes]) -> tuple[int, Any]:
        match json.loads(frames[0]) if len(frames) == 1 else None:
            case [int(rank), int(size), dict(card)] if 0 < rank < size:
                if size != self._place.size:
                    raise ValueError(f"rank {rank} has a world size of {size}, but rank 0 has {self._place.size}")
                if self._routes.setdefault(rank, route) != route:
                    raise ValueError(f"two processes claim to be rank {rank}")
                return rank, card
        raise ValueError("its message is malformed")

    def close(self) -> None:
        self._socket.close(_LINGER_MS)
        self._sockets.close()


class _Guest:
    def __init__(self, place: Place, local_name: str | None, limit: float) -> None:
        self._where = "rank 0" if local_name else f"rank 0 at {place.host}:{place.port}"
        endpoint = local_endpoint(local_name) if local_name else f"tcp://{resolve(str(place.host))}:{place.port}"
        self._place, self._check, self._sockets = place, _patience(place, limit), Sockets()
        self._socket = self._sockets.open(zmq.DEALER)
        self._socket.reconnect_ivl, self._socket.maxmsgsize = 10 if local_name else 100, -1
        self._events = self._socket.get_monitor_socket(
            _REFUSALS | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        )
        self._refusals, self._was_admitted = 0, False
        self._sockets.connect(self._socket, endpoint)

    def exchange(self, card: Any) -> list[Any]:
        self._socket.send_json([self._place.rank, self._place.size, card])
        while not self._socket.poll(_POLL_MS):
            self._read_events()
            self._check(f"the others, through {self._where},")
        reply = self._socket.recv_json()
        if not isinstance(reply, list):
            raise DistError(f"{self._where} refused this process: {reply}")
        return reply

    def _read_events(self) -> None:
        while self._events.poll(0):
            event = recv_monitor_message(self._events)["event"]
            self._was_admitted |= event == zmq.EVENT_HANDSHAKE_SUCCEEDED
            self._refusals += bool(event & _REFUSALS)
            if self._was_admitted and event == zmq.EVENT_DISCONNECTED and not self._socket.poll(_POLL_MS):
                raise DistError(f"{self._where} went away during init_process_group")
        if self._refusals >= _REFUSALS_BEFORE_GIVING_UP and not self._was_admitted:
            raise DistError(
                f"{self._where} refused this process's key, or another program has that port. Every host needs the "
                f"same {SECRET}, or else the same file ~/.distnn/secret."
            )

    def close(self) -> None:
        self._socket.disable_monitor()
        self._events.close(0)
        self._socket.close()
        self._sockets.close()


class _FileMeeting:
    """Each rank appends its cards to a file that all can reach. The last to leave removes it."""

    def __init__(self, place: Place, limit: float) -> None:
        self._place, self._check, self._round = place, _patience(place, limit), 0
        self._path = str(place.path)

    def _entries(self, new: Any = None) -> list[Any]:
        with open(self._path, "a+", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            file.seek(0)
            try:
                entries = [(int(turn), int(rank), card) for turn, rank, card in map(json.loads, file)]
            except (ValueError, TypeError):
                raise DistError(f"{self._path} holds other data; init_method needs a new or empty file") from None
            if new:
                if any(entry[:2] == new[:2] for entry in entries):
                    raise DistError(f"{self._path} already lists rank {new[1]}; if an earlier job left it, delete it")
                print(json.dumps(new), file=file)
                entries.append(new)
            return entries

    def exchange(self, card: Any) -> list[Any]:
        self._round += 1
        entries, ranks = self._entries((self._round, self._place.rank, card)), range(self._place.size)
        while True:
            cards = {rank: card for turn, rank, card in entries if turn == self._round}
            if not (absent := set(ranks) - set(cards)):
                return [cards[rank] for rank in ranks]
            self._check(f"{name_ranks(absent)}, through {self._path},")
            time.sleep(0.02)
            entries = self._entries()

    def close(self) -> None:
        with contextlib.suppress(DistError):
            if sum(turn == 0 for turn, _, _ in self._entries((0, self._place.rank, None))) == self._place.size:
                os.unlink(self._path)
