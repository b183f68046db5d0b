"""The collective algorithms, written once over send and receive.

In an exchange every rank sends every other one a message that names its call. So all ranks learn of a disagreement
in the first step, before any has written a result. Each element is reduced in rank order, so all get the same bits.
"""

from collections.abc import Sequence

import numpy as np

from distnn.distributed.calls import Call
from distnn.distributed.errors import Disagreement
from distnn.distributed.mailbox import Mailbox
from distnn_kernels import cpu
from distnn_kernels.cpu.combining import combine

NOTHING = np.empty(0, np.uint8)
SMALL_BYTES = 1 << 16  # up to this much in all, a second round costs more than sending everything to everyone
_PIECE_BYTES = 1 << 20
_PIECES_IN_FLIGHT = 8
_TAG = -1  # users' tags are not negative


class Team:
    """Some of the world's ranks. Arrays are flat, contiguous and on the host. `op` is a code of `combining`."""

    def __init__(self, mailbox: Mailbox, channel: int, members: Sequence[int]) -> None:
        self.mailbox, self.channel, self.members = mailbox, channel, members
        self.rank, self.size = members.index(mailbox.liveness.rank), len(members)
        self._peers = [(self.rank + step) % self.size for step in range(1, self.size)]

    def _send(self, call: Call, outgoing: Sequence[np.ndarray]) -> None:
        for peer in self._peers:
            self.mailbox.send(self.members[peer], self.channel, _TAG, call.text, outgoing[peer])

    def _receive(self, call: Call, own: np.ndarray) -> list[np.ndarray]:
        receipts = [self.mailbox.expect((self.members[peer],), self.channel, _TAG) for peer in self._peers]
        incoming = [own.view(np.uint8)] * self.size
        for peer, message in zip(self._peers, self.mailbox.wait(receipts, call.text)):
            if message.label != call.text:
                raise Disagreement
            incoming[peer] = message.payload
        return incoming

    def exchange(self, call: Call, outgoing: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Send each rank its array, and return the bytes that each sent here."""
        self._send(call, outgoing)
        return self._receive(call, outgoing[self.rank])

    def barrier(self, call: Call) -> None:
        self.exchange(call, [NOTHING] * self.size)

    def all_gather(self, call: Call, source: np.ndarray, target: np.ndarray) -> None:
        self._fill(self.exchange(call, [source] * self.size), np.split(target, self.size))

    def reduce_scatter(self, call: Call, source: np.ndarray, target: np.ndarray, op: int) -> None:
        combine(op, self.exchange(call, np.split(source, self.size)), target)

    def all_reduce(self, call: Call, flat: np.ndarray, op: int) -> None:
        if self.size == 1:
            return
        if flat.nbytes * self.size <= SMALL_BYTES:
            combine(op, self.exchange(call, [flat] * self.size), flat)
            return
        # Several pieces travel at once, so that the link stays busy while one is being reduced.
        pieces = np.array_split(flat, -(-flat.nbytes // (_PIECE_BYTES * self.size)))
        windows = [pieces[:1]] + [
            pieces[at : at + _PIECES_IN_FLIGHT] for at in range(1, len(pieces), _PIECES_IN_FLIGHT)
        ]
        for window in windows:
            splits = [np.array_split(piece, self.size) for piece in window]
            for parts in splits:
                self._send(call, parts)
            for parts in splits:
                combine(op, self._receive(call, parts[self.rank]), parts[self.rank])
                self._send(call, [parts[self.rank]] * self.size)
            for parts in splits:
                self._fill(self._receive(call, parts[self.rank]), parts)

    def broadcast(self, call: Call, flat: np.ndarray, root: int) -> None:
        is_small = flat.nbytes * self.size <= SMALL_BYTES or self.size <= 2
        parts = [flat] * self.size if is_small else np.array_split(flat, self.size)
        share = self.exchange(call, parts if self.rank == root else [NOTHING] * self.size)[root]
        if is_small:
            shares, parts = [share], [flat]
        else:  # the root has sent each part once, and the ranks pass their parts on
            self._send(call, [NOTHING if peer == root else share for peer in range(self.size)])
            shares = self._receive(call, share)
        if self.rank != root:
            self._fill(shares, parts)

    @staticmethod
    def _fill(payloads: Sequence[np.ndarray], targets: Sequence[np.ndarray]) -> None:
        for payload, target in zip(payloads, targets):
            target.view(np.uint8)[:] = payload

    def allocate(self, call: Call, count: int, dtype: np.dtype) -> np.ndarray:
        """Zeros, in the memory that this team reduces fastest."""
        self.barrier(call)
        return cpu.zeros((count,), dtype)
