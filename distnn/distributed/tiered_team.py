"""Ranks on several hosts, with more than one on some: data crosses the network once a host, not once a rank."""

from collections.abc import Sequence

import numpy as np

from distnn.distributed import calls
from distnn.distributed.calls import Call
from distnn.distributed.errors import Disagreement
from distnn.distributed.team import SMALL_BYTES, Team
from distnn_kernels import cpu
from distnn_kernels.cpu.combining import AVERAGE, MAXIMUM, SUM
from distnn_kernels.cpu.precision import HALVES

_AGREEMENT = Call("the check that ranks agree")


class TieredTeam(Team):
    """The k-th ranks of all hosts form a lane. Large arrays are shared out among the lanes, and so among cores."""

    def __init__(
        self, local: Team, members: Sequence[int], hosts: Sequence[Sequence[int]], lane_class: type[Team]
    ) -> None:
        super().__init__(local.mailbox, local.channel, members)
        self._local, self._hosts, self._lanes = local, hosts, min(map(len, hosts))
        self._lane: Team | None = None
        if local.rank < self._lanes:
            self._lane = lane_class(self.mailbox, self.channel, [host[local.rank] for host in hosts])

    def _shares(self, flat: np.ndarray) -> list[np.ndarray]:
        return np.array_split(flat, self._lanes) if flat.nbytes > SMALL_BYTES else [flat]

    def _reduce(self, call: Call, flat: np.ndarray, op: int) -> None:
        local, shares = self._local, self._shares(flat)
        local.all_reduce(call, flat, op)
        if self._lane and local.rank < len(shares):
            self._lane.all_reduce(call, shares[local.rank], op)
        self._spread(call, shares)

    def _spread(self, call: Call, shares: Sequence[np.ndarray]) -> None:
        for lane, share in enumerate(shares):
            self._local.broadcast(call, share, lane)

    def barrier(self, call: Call) -> None:
        """Every collective starts with this, under one name, so that all ranks reach the verdict together."""
        extremes = np.array([call.key, -call.key])
        calls.context.call = call
        try:
            self._reduce(_AGREEMENT, extremes, MAXIMUM)
        finally:
            calls.context.call = None
        if extremes[0] != -extremes[1]:
            raise Disagreement

    def exchange(self, call: Call, outgoing: Sequence[np.ndarray]) -> list[np.ndarray]:
        self.barrier(call)
        return super().exchange(call, outgoing)

    def all_reduce(self, call: Call, flat: np.ndarray, op: int) -> None:
        self.barrier(call)
        wide = cpu.copy(flat, np.dtype(np.float32)) if flat.dtype in HALVES else flat
        self._reduce(call, wide, SUM if op == AVERAGE else op)
        if op == AVERAGE:
            wide /= self.size
        if wide is not flat:
            cpu.copy_into(flat, wide)

    def broadcast(self, call: Call, flat: np.ndarray, root: int) -> None:
        self.barrier(call)
        local, shares, source = self._local, self._shares(flat), self.members[root]
        if source in local.members:
            local.broadcast(call, flat, local.members.index(source))
        if self._lane and local.rank < len(shares):
            self._lane.broadcast(call, shares[local.rank], [source in host for host in self._hosts].index(True))
        if source not in local.members:
            self._spread(call, shares)
