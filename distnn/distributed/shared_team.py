"""Ranks of one host, which exchange data through shared memory.

The memory is a `memfd` that the others open through /proc. It has no name that could be left behind, and does not
count against the size of /dev/shm.
"""

import contextlib
import json
import mmap
import os
import secrets
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from distnn.distributed import peer_memory
from distnn.distributed.calls import Call, digest
from distnn.distributed.errors import Disagreement, DistError
from distnn.distributed.mailbox import Mailbox
from distnn.distributed.team import NOTHING, Team
from distnn.distributed.waiting import Wait
from distnn_kernels import cpu
from distnn_kernels.cpu import lockstep
from distnn_kernels.cpu.combining import combiner
from distnn_kernels.cpu.lockstep import ALL_GATHER, ALL_REDUCE, BROADCAST, IN_PLACE, REDUCE_SCATTER, SMALL, SMALL_BYTES

_DIRECT_BYTES = 4 << 20


def map_together(team: Team, call: Call, size: int) -> np.ndarray | None:
    """The same `size` zero bytes on all ranks, or None on all if any of them cannot map it."""
    memory = None
    with contextlib.ExitStack() as descriptors:
        offer: Any = None
        if team.rank == 0:
            with contextlib.suppress(OSError):
                descriptors.callback(os.close, descriptor := os.memfd_create("distnn"))
                os.ftruncate(descriptor, size)
                offer = [f"/proc/{os.getpid()}/fd/{descriptor}", os.fstat(descriptor).st_ino]
        note = np.frombuffer(json.dumps(offer).encode(), np.uint8)
        if offer := json.loads(team.exchange(call, [note] * team.size)[0].tobytes()):
            with contextlib.suppress(OSError), open(offer[0], "r+b") as file:
                if os.fstat(file.fileno()).st_ino == offer[1]:
                    memory = np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8)
        successes = team.exchange(call, [np.array([memory is not None])] * team.size)
    return memory if all(successes) else None


def local_team(mailbox: Mailbox, channel: int, members: Sequence[int], call: Call, crowded: bool) -> Team:
    """`crowded` says that the host has more ranks than cores, so that spinning would only delay the others."""
    team = Team(mailbox, channel, members)
    memory = map_together(team, call, lockstep.shared_bytes(team.size)) if team.size > 1 else None
    return team if memory is None else SharedTeam(mailbox, channel, members, memory, crowded)


class SharedTeam(Team):
    def __init__(
        self, mailbox: Mailbox, channel: int, members: Sequence[int], memory: np.ndarray, crowded: bool
    ) -> None:
        super().__init__(mailbox, channel, members)
        self._lockstep = lockstep.Lockstep(memory, self.rank, self.size, crowded)
        self._allocations: dict[int, tuple[int, int]] = {}  # by number: this rank's address, and the bytes a rank
        self._allocated = 0
        self._can_read_peers: bool | None = None

    def _try(self, call: Call, key: int, arguments: tuple[Any, ...]) -> bool:
        """Whether the ranks' keys agreed, and so the collective has run."""
        steps = self._lockstep
        steps.advance(steps.own, steps.shared, key, *arguments)
        while (phase := steps.status[0]) > 0:
            with Wait(self.mailbox.liveness, call.text) as wait:
                while steps.status[0] == phase:
                    if absent := steps.absent():
                        wait.check([self.members[peer] for peer in absent])
                    steps.advance(steps.own, steps.shared, key, *arguments)
        return phase == lockstep.DONE

    def _run(self, call: Call, *arguments: Any, tries: int = 2) -> None:
        # Keys also differ if only some ranks could reduce in place. Those fall back on the second try.
        if not (self._try(call, call.key, arguments) or (tries > 1 and self._try(call, call.key, arguments))):
            raise Disagreement

    def barrier(self, call: Call) -> None:
        self._run(call, SMALL, NOTHING, NOTHING, 0, 0, 0, 0)

    def exchange(self, call: Call, outgoing: Sequence[np.ndarray]) -> list[np.ndarray]:
        self.barrier(call)  # a rank in another collective looks for this one in shared memory
        return super().exchange(call, outgoing)

    def all_gather(self, call: Call, source: np.ndarray, target: np.ndarray) -> None:
        self._run(call, ALL_GATHER, source, target, target.nbytes, 0, 0, 0)

    def reduce_scatter(self, call: Call, source: np.ndarray, target: np.ndarray, op: int) -> None:
        self._run(call, REDUCE_SCATTER, source, target, source.nbytes, combiner(source.dtype), op, 0)

    def broadcast(self, call: Call, flat: np.ndarray, root: int) -> None:
        self._run(call, BROADCAST, flat, flat, flat.nbytes, 0, 0, root)

    def all_reduce(self, call: Call, flat: np.ndarray, op: int) -> None:
        size, code, tries = flat.nbytes, combiner(flat.dtype), 2
        if size > SMALL_BYTES and self._allocations and (found := self._locate(flat)):
            key, stride = found
            if self._try(call, call.key ^ key, (IN_PLACE, flat, flat, size, code, op, stride)):
                return
            tries = 1
        if size >= _DIRECT_BYTES:
            self._run(call, SMALL, NOTHING, NOTHING, 0, 0, 0, 0, tries=tries)
            if self._reads_peers(call):
                return self._reduce_directly(call, flat, op)
        self._run(call, ALL_REDUCE if size > SMALL_BYTES else SMALL, flat, flat, size, code, op, 0, tries=tries)

    def _from_all(self, call: Call, *numbers: int) -> np.ndarray:
        everyone = np.empty((self.size, len(numbers)), np.int64)
        self.all_gather(call, np.array(numbers, np.int64), everyone.ravel())
        return everyone

    def _reads_peers(self, call: Call) -> bool:
        """Tried once, on a random word, since a process number means nothing in another namespace."""
        if self._can_read_peers is None:
            own, seen = np.array([secrets.randbits(63)]), np.zeros(1, np.int64)
            offers = self._from_all(call, os.getpid(), own.ctypes.data, own[0]).tolist()
            works = all(peer_memory.read_into(seen, pid, address) and seen[0] == word for pid, address, word in offers)
            self._can_read_peers = bool(self._from_all(call, works).all())
        return self._can_read_peers

    def _reduce_directly(self, call: Call, flat: np.ndarray, op: int) -> None:
        places = self._from_all(call, os.getpid(), flat.ctypes.data).tolist()
        # If a read failed because a rank died, the barrier after it names that rank.
        reduced = self._from_all(call, peer_memory.reduce_own_part(flat, op, places, self.rank)).all()
        if not (reduced and self._from_all(call, peer_memory.collect_other_parts(flat, places, self.rank)).all()):
            raise DistError(f"a rank could not read another's memory in {call.text}")

    def _locate(self, flat: np.ndarray) -> tuple[int, int] | None:
        """For an array in shared memory: a key for its place, and the distance to the next rank's."""
        address = flat.ctypes.data
        for number, (start, stride) in list(self._allocations.items()):
            if start <= address < start + stride:
                return digest(f"{number} {address - start}"), stride
        return None

    def allocate(self, call: Call, count: int, dtype: np.dtype) -> np.ndarray:
        size = count * dtype.itemsize
        stride = (size // mmap.PAGESIZE + 1) * mmap.PAGESIZE
        memory = map_together(self, call, stride * self.size)
        if memory is None:
            return cpu.zeros((count,), dtype)
        own = memory[stride * self.rank :][:size].view(dtype)
        self._allocated += 1
        self._allocations[self._allocated] = own.ctypes.data, stride
        weakref.finalize(memory, self._allocations.pop, self._allocated)
        return own
