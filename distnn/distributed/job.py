"""This process's connections to the rest of its job."""

import collections
import contextlib
import importlib.util
import os
import resource
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import zmq

from distnn.distributed import rendezvous
from distnn.distributed.calls import Call, digest
from distnn.distributed.environment import Place, liveness_timeout
from distnn.distributed.errors import DistError
from distnn.distributed.liveness import Liveness
from distnn.distributed.mailbox import Mailbox, Transport
from distnn.distributed.process_group import ProcessGroup
from distnn.distributed.shared_team import local_team
from distnn.distributed.sockets import HAS_LOCAL_SOCKETS, Sockets
from distnn.distributed.team import Team
from distnn.distributed.tiered_team import TieredTeam
from distnn.distributed.zmq_transport import ZmqTransport
from distnn_launcher.cores import usable_cores

_JOIN_SECONDS = 1800


def is_mpi_available() -> bool:
    return importlib.util.find_spec("mpi4py") is not None


def _host_identity() -> int:
    """Equal for processes that can reach each other's abstract sockets and /proc entries."""
    parts = [socket.gethostname(), os.environ.get("GROUP_RANK", "")]
    if HAS_LOCAL_SOCKETS:
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text(), str(os.getuid())]
        parts += [os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "pid")]
    return digest(repr(parts))


def _own_address(place: Place, is_with_rank_zero: bool) -> str:
    """How other hosts reach this one."""
    if chosen := os.environ.get("DISTNN_ADDRESS"):
        return chosen
    if not place.host or is_with_rank_zero:
        return place.host or socket.gethostname()
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((rendezvous.resolve(place.host), place.port))  # sends nothing, but chooses a route
        return probe.getsockname()[0]


class Job:
    def __init__(self, place: Place, backend: str, limit: float | None) -> None:
        self.place, self.backend, self.limit, self.pid = place, backend, limit, os.getpid()
        self.liveness = Liveness(place.rank, place.size, liveness_timeout())
        self.groups: list[ProcessGroup] = []
        self.hosts, self.core_share = [0], 1.0  # a number for each rank's host; this rank's part of its cores
        self._is_crowded = False
        self._groups_made: collections.Counter[tuple[int, ...]] = collections.Counter()
        self._lane_class = Team
        transport = None
        if place.size > 1 or backend == "mpi":
            with contextlib.closing(self._meet()) as meeting:
                transport = self._connect(meeting) if place.size > 1 else None
        self.mailbox = Mailbox(self.liveness, transport)

    def _meet(self) -> rendezvous.Meeting:
        place, limit = self.place, self.limit or _JOIN_SECONDS
        if self.backend == "mpi" or (place.starter == "mpiexec" and not (place.host or place.path)):
            if not is_mpi_available():
                other_way = "" if self.backend == "mpi" else ", or set MASTER_ADDR and MASTER_PORT"
                raise DistError(f"the ranks need mpi4py to meet: run `pip install 'distnn[mpi]'`{other_way}")
            if place.local_size == place.size:  # or MPI's network libraries would listen on every interface
                os.environ.setdefault("UCX_NET_DEVICES", "lo")
                os.environ.setdefault("FI_TCP_IFACE", "lo")
            from distnn.distributed.mpi import MpiMeeting

            return MpiMeeting(place, limit)
        return rendezvous.meet(place, limit)

    def _connect(self, meeting: rendezvous.Meeting) -> Transport:
        with contextlib.suppress(ValueError, OSError):  # each peer takes several descriptors
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        rank = self.place.rank
        cores = digest(repr(sorted(os.sched_getaffinity(0)))) if HAS_LOCAL_SOCKETS else 0
        own = {"host": _host_identity(), "cores": cores}
        cards = meeting.exchange(own)
        self.hosts = [card["host"] for card in cards]
        self.core_share = 1 / cards.count(own)
        self._is_crowded = cards.count(own) > usable_cores()

        is_one_host = len(set(self.hosts)) == 1
        address = "127.0.0.1" if is_one_host else _own_address(self.place, self.hosts[0] == own["host"])

        def bind(sockets: Sockets, listener: zmq.Socket) -> tuple[str | None, int | None]:
            local = sockets.listen_locally(listener) if HAS_LOCAL_SOCKETS else None
            interface = rendezvous.resolve(address) if rendezvous.is_loopback(address) else "*"
            return local, None if local and is_one_host else sockets.listen(listener, interface)

        card: dict[str, Any] = {"address": address, "backend": self.backend, "news": self.liveness.listen(bind)}
        if self.backend == "zmq":
            transport = ZmqTransport(self.liveness.timeout)
            card["data"] = transport.listen(bind)
        cards = meeting.exchange(card)
        if others := {card["backend"] for card in cards} - {self.backend}:
            raise DistError(f"rank {rank} asked for the back end {self.backend!r}, but others for {others.pop()!r}")

        def endpoints(name: str) -> list[str]:
            return [
                (host == own["host"] and card[name][0])
                or f"tcp://{rendezvous.resolve(card['address'])}:{card[name][1]}"
                for host, card in zip(self.hosts, cards)
            ]

        self.liveness.connect(endpoints("news"), [card["address"] for card in cards])
        if self.backend == "zmq":
            transport.endpoints = endpoints("data")
            return transport
        from distnn.distributed.mpi import MpiTeam, MpiTransport

        self._lane_class = MpiTeam
        return MpiTransport()

    def make_group(self, ranks: Sequence[int], limit: float | None) -> ProcessGroup:
        """Only the members call this."""
        ranks = tuple(ranks)
        self._groups_made[ranks] += 1
        channel, call = digest(f"{ranks} {self._groups_made[ranks]}"), Call(f"new_group({list(ranks)})")
        by_host: dict[int, list[int]] = {}
        for rank in ranks:
            by_host.setdefault(self.hosts[rank], []).append(rank)
        neighbours = by_host[self.hosts[self.place.rank]]
        if HAS_LOCAL_SOCKETS:
            team = local_team(self.mailbox, channel, neighbours, call, self._is_crowded)
        else:
            team = Team(self.mailbox, channel, neighbours)
        if len(by_host) == len(ranks) > 1:
            team = self._lane_class(self.mailbox, channel, ranks)
        elif len(by_host) > 1:
            team = TieredTeam(team, ranks, list(by_host.values()), self._lane_class)
        self.groups.append(ProcessGroup(team, self.backend, len(by_host) > 1, limit or self.limit))
        return self.groups[-1]

    def leave(self, culprit: int, cause: str, is_fatal: bool) -> None:
        """Tell the others why, and close every connection."""
        liveness = self.liveness

        def has_left(peer: int) -> bool:
            liveness.read_news()
            return is_fatal or peer in liveness.departures

        for group in self.groups:
            group.close()
        liveness.say_farewell(culprit, cause, is_fatal)
        self.mailbox.close(has_left)
        liveness.close()
