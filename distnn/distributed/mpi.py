"""The `mpi` back end: messages over MPI, and its own algorithms for large collectives between hosts."""

import collections
import json
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mpi4py import MPI

from distnn.distributed.calls import Call
from distnn.distributed.environment import Place
from distnn.distributed.errors import DistError
from distnn.distributed.mailbox import Mailbox
from distnn.distributed.team import SMALL_BYTES, Team
from distnn.distributed.waiting import SLICE_SECONDS, Patience, Wait
from distnn.distributed.work import Worker
from distnn_kernels import cpu
from distnn_kernels.cpu.combining import AVERAGE, SUM

_ENVELOPE, _PAYLOAD = 0, 1
_CHUNK_BYTES = 1 << 30  # counts are 32-bit in MPI 3
_SPIN_SECONDS = 0.002
_NAP_SECONDS = 0.0002
_NATIVE_SUMS = frozenset(map(np.dtype, ["float32", "float64", "int32", "int64"]))


def _chunks(flat: np.ndarray) -> list[np.ndarray]:
    step = _CHUNK_BYTES // flat.itemsize
    return [flat[start : start + step] for start in range(0, flat.size, step)]


def _unlink_segments() -> None:
    """MPICH removes its shared memory's files only on an orderly end. Once all ranks have mapped them, they can go."""
    if sys.platform == "linux":
        for path in set(re.findall(r"/dev/shm/mpich_shm_\w+$", Path("/proc/self/maps").read_text(), re.MULTILINE)):
            Path(path).unlink(missing_ok=True)


class MpiMeeting:
    def __init__(self, place: Place, limit: float) -> None:
        world = MPI.COMM_WORLD
        if (world.rank, world.size) != (place.rank, place.size):
            raise DistError(
                f"the environment makes this process rank {place.rank} of {place.size}, but MPI makes it rank "
                f"{world.rank} of {world.size}. Use `distnn launch --backend mpi`, or the mpiexec that belongs to the "
                f"library that mpi4py loaded ({MPI.get_vendor()[0]})."
            )
        self._patience = Patience(place.rank, limit)

    def exchange(self, card: Any) -> list[Any]:
        world, text = MPI.COMM_WORLD, json.dumps(card).encode()
        longest = np.array([len(text)])
        request = world.Iallreduce(MPI.IN_PLACE, longest, MPI.MAX)
        while not request.Test():
            self._patience.check(lambda: "the others in init_process_group")
            time.sleep(_NAP_SECONDS)
        texts = np.empty((world.size, longest[0]), np.uint8)
        world.Allgather(text.ljust(longest[0]), texts)
        _unlink_segments()
        return [json.loads(text.tobytes()) for text in texts]

    def close(self) -> None:
        pass


class MpiTransport:
    def __init__(self) -> None:
        if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
            raise DistError("the mpi back end needs an MPI library that grants MPI_THREAD_MULTIPLE")
        self._comm, self.parent = MPI.COMM_WORLD.Dup(), MPI.COMM_WORLD.Dup()
        self._status = MPI.Status()
        self._arriving: collections.deque[tuple[bytes, np.ndarray, list[MPI.Request]]] = collections.deque()
        self._leaving: list[tuple[int, list[MPI.Request]]] = []
        self._changed, self._is_closed = threading.Condition(), False
        self._pusher = threading.Thread(target=self._push, name="distnn-mpi", daemon=True)
        self._pusher.start()

    def post(self, peer: int, envelope: bytes, payload: np.ndarray) -> None:
        kept = cpu.empty(payload.shape, payload.dtype)  # a request keeps its buffer alive
        kept[:] = payload
        requests = [self._comm.Isend(payload.size.to_bytes(8, "little") + envelope, peer, _ENVELOPE)]
        requests += [self._comm.Isend(chunk, peer, _PAYLOAD) for chunk in _chunks(kept)]
        if not MPI.Request.Testall(requests):
            with self._changed:
                self._leaving.append((peer, requests))
                self._changed.notify()

    def _push(self) -> None:
        """A send advances only while its process is inside MPI."""
        with self._changed:
            while not self._is_closed:
                self._leaving = [sending for sending in self._leaving if not MPI.Request.Testall(sending[1])]
                self._changed.wait(5 * _NAP_SECONDS if self._leaving else None)

    def collect(self, seconds: float) -> tuple[bytes, np.ndarray] | None:
        start = time.monotonic()
        while True:
            while self._comm.Iprobe(MPI.ANY_SOURCE, _ENVELOPE, self._status):
                head, source = bytearray(self._status.Get_count()), self._status.source
                self._comm.Recv(head, source, _ENVELOPE)
                payload = cpu.empty((int.from_bytes(head[:8], "little"),), np.dtype(np.uint8))
                requests = [self._comm.Irecv(chunk, source, _PAYLOAD) for chunk in _chunks(payload)]
                self._arriving.append((bytes(head[8:]), payload, requests))
            if self._arriving and MPI.Request.Testall(self._arriving[0][2]):
                return self._arriving.popleft()[:2]
            if (waited := time.monotonic() - start) >= seconds:
                return None
            if self._arriving or waited < _SPIN_SECONDS:
                os.sched_yield()
            else:
                time.sleep(_NAP_SECONDS)

    def close(self, has_left: Callable[[int], bool]) -> None:
        while not all(has_left(peer) for peer, _ in self._leaving):
            self.collect(_NAP_SECONDS)
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._pusher.join()


class MpiTeam(Team):
    """Ranks on different hosts. MPI's blocking calls start only once all ranks have agreed on the collective."""

    def __init__(self, mailbox: Mailbox, channel: int, members: Sequence[int]) -> None:
        super().__init__(mailbox, channel, members)
        self._comm: MPI.Intracomm | None = None
        self._worker: Worker | None = None

    def _natively(self, call: Call, flat: np.ndarray, action: Callable[[MPI.Intracomm, np.ndarray], None]) -> None:
        """On another thread, so that this one notices signals and lost ranks."""

        def run() -> None:
            if self._comm is None:
                assert isinstance(self.mailbox.transport, MpiTransport)
                parent = self.mailbox.transport.parent
                self._comm = parent.Create_group(parent.group.Incl(self.members), self.channel % 32767)
            for chunk in _chunks(flat):
                action(self._comm, chunk)

        self.barrier(call)
        liveness = self.mailbox.liveness
        self._worker = self._worker or Worker(liveness)
        work = self._worker.submit(run)
        with Wait(liveness, call.text) as wait:
            while not work.finishes_within(SLICE_SECONDS):
                wait.check([peer for peer in self.members if liveness.is_lost(peer)])
        work.wait()

    def all_reduce(self, call: Call, flat: np.ndarray, op: int) -> None:
        if flat.nbytes <= SMALL_BYTES or op not in (SUM, AVERAGE) or flat.dtype not in _NATIVE_SUMS:
            super().all_reduce(call, flat, op)
            return
        self._natively(call, flat, lambda comm, chunk: comm.Allreduce(MPI.IN_PLACE, chunk))
        if op == AVERAGE:
            flat /= self.size

    def broadcast(self, call: Call, flat: np.ndarray, root: int) -> None:
        if flat.nbytes <= SMALL_BYTES:
            super().broadcast(call, flat, root)
        else:
            self._natively(call, flat.view(np.uint8), lambda comm, chunk: comm.Bcast(chunk, root))
