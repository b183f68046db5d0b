"""A group of ranks, and the collective algorithms, written once over send and receive."""

import enum
from typing import Protocol

import numpy as np

from distnn_kernels import cpu
from distnn_kernels.formula import maximum, minimum


class ReduceOp(enum.Enum):
    SUM, AVG, PRODUCT, MIN, MAX = range(5)


def _add(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a + b


_COMBINE = {
    ReduceOp.SUM: _add,
    ReduceOp.AVG: _add,
    ReduceOp.PRODUCT: lambda a, b: a * b,
    ReduceOp.MIN: minimum,
    ReduceOp.MAX: maximum,
}


class Transport(Protocol):
    def send(self, peer: int, label: bytes, data: np.ndarray) -> None:
        """Returns without waiting for the peer. `data` may change afterwards."""

    def receive(self, peer: int) -> tuple[bytes, memoryview]: ...

    def close(self) -> None: ...


class ProcessGroup:
    """Works on flat, contiguous host arrays. Every message says which collective it belongs to."""

    def __init__(self, rank: int, size: int, transport: Transport | None) -> None:
        self._rank, self._size, self.transport, self._calls = rank, size, transport, 0

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    def _label(self, call: str) -> bytes:
        self._calls += 1
        return f"collective {self._calls}, {call}".encode()

    def _pass_on(self, label: bytes, outgoing: np.ndarray) -> np.ndarray:
        """Send to the next rank in the ring, and return what the previous one sent."""
        assert self.transport is not None
        previous = (self._rank - 1) % self._size
        self.transport.send((self._rank + 1) % self._size, label, outgoing)
        theirs, data = self.transport.receive(previous)
        if theirs != label:
            raise RuntimeError(
                f"ranks disagree: rank {self._rank} is in {label.decode()}; rank {previous} is in {theirs.decode()}"
            )
        return np.frombuffer(data, outgoing.dtype)

    def _spread(self, label: bytes, parts: list[np.ndarray]) -> None:
        """From each rank holding the part of its own number, to all holding all."""
        for step in range(self._size - 1):
            parts[self._rank - step - 1][:] = self._pass_on(label, parts[self._rank - step])

    def all_reduce(self, flat: np.ndarray, op: ReduceOp, call: str) -> None:
        """Each part is reduced on one rank and then copied, so all ranks get the same bits."""
        label, parts = self._label(call), np.array_split(flat, self._size)
        for step in range(self._size - 1):
            arrived, own = self._pass_on(label, parts[self._rank - step - 1]), parts[self._rank - step - 2]
            cpu.elementwise_into(_COMBINE[op], flat.dtype, (own, arrived), (own,))
        if op is ReduceOp.AVG:
            parts[self._rank] /= self._size
        self._spread(label, parts)

    def broadcast(self, flat: np.ndarray, source: int, call: str) -> None:
        self._spread(self._label(call), [flat if rank == source else flat[:0] for rank in range(self._size)])
