"""Match arriving messages with the receives that expect them. Any thread may send and receive."""

import collections
import struct
import threading
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from distnn.distributed.errors import DistError, NestedCall
from distnn.distributed.liveness import Liveness
from distnn.distributed.waiting import SLICE_SECONDS, Wait

# An envelope: a checksum of the rest, the source, how many messages it has sent here before, channel, tag, and a label.
_HEADER = struct.Struct("<Iqqqq")


class Transport(Protocol):
    """Carries bytes to other ranks, in order. This is all that a back end must provide."""

    def post(self, peer: int, envelope: bytes, payload: np.ndarray) -> None:
        """Returns without waiting for the peer. `payload` may change afterwards."""

    def collect(self, seconds: float) -> tuple[bytes, np.ndarray] | None:
        """The next message from anyone, if one comes in time."""

    def close(self, has_left: Callable[[int], bool]) -> None:
        """Deliver what is still to be sent, except to ranks that have left."""


class Message(NamedTuple):
    source: int
    label: str
    payload: np.ndarray  # bytes


class Receipt:
    """A place for the next message from any of `sources`."""

    __slots__ = ("message", "sources")

    def __init__(self, sources: Sequence[int]) -> None:
        self.sources = sources
        self.message: Message | None = None


class Mailbox:
    """Ranks are the world's. A channel belongs to one group."""

    def __init__(self, liveness: Liveness, transport: Transport | None) -> None:
        self.liveness, self.transport = liveness, transport
        # A signal handler may run on the thread that holds a lock. It can close the mailbox, but not use it.
        self._sending, self._collecting, self._changed = threading.RLock(), threading.RLock(), threading.Condition()
        self._is_sending = self._is_collecting = False
        self._early: dict[tuple[int, int], collections.deque[Message]] = {}
        self._expected: dict[tuple[int, int], collections.deque[Receipt]] = {}

    def send(self, peer: int, channel: int, tag: int, label: str, array: np.ndarray) -> None:
        """`array` is flat and contiguous. It is copied, so this never waits for the peer."""
        rank, sent = self.liveness.rank, self.liveness.sent
        with self._sending:
            if self._is_sending:
                raise NestedCall("a send")
            try:
                self._is_sending = True
                checked = _HEADER.pack(0, rank, sent[peer], channel, tag)[4:] + label.encode()
                envelope = zlib.crc32(checked).to_bytes(4, "little") + checked
                if peer == rank:
                    self._deliver(envelope, array.view(np.uint8).copy())
                else:
                    assert self.transport
                    self.transport.post(peer, envelope, array.view(np.uint8))
                sent[peer] += 1
            finally:
                self._is_sending = False

    def expect(self, sources: Sequence[int], channel: int, tag: int) -> Receipt:
        receipt, key = Receipt(sources), (channel, tag)
        with self._changed:
            receipt.message = _take_first(self._early, key, lambda message: message.source in sources)
            if not receipt.message:
                self._expected.setdefault(key, collections.deque()).append(receipt)
        return receipt

    def _deliver(self, envelope: bytes, payload: np.ndarray) -> None:
        received = self.liveness.received
        if len(envelope) < _HEADER.size:
            return
        check, source, number, channel, tag = _HEADER.unpack_from(envelope)
        if not 0 <= source < len(received) or number < received[source] or check != zlib.crc32(envelope[4:]):
            return  # malformed
        if number > received[source]:
            raise DistError(f"the connection from rank {source} to rank {self.liveness.rank} broke, and lost data")
        message, key = Message(source, envelope[_HEADER.size :].decode(errors="replace"), payload), (channel, tag)
        with self._changed:
            if receipt := _take_first(self._expected, key, lambda receipt: source in receipt.sources):
                receipt.message = message
            else:
                self._early.setdefault(key, collections.deque()).append(message)
            received[source] += 1

    def poll(self, receipt: Receipt, seconds: float = 0) -> bool:
        """Deliver messages until the receipt has its own, or none has come for `seconds`."""
        if self.transport and self._collecting.acquire(blocking=False):
            if self._is_collecting:
                self._collecting.release()
                raise NestedCall("a receive")
            try:
                self._is_collecting = True
                while not receipt.message and (arrival := self.transport.collect(seconds)):
                    self._deliver(*arrival)
                    if seconds:
                        break
            finally:
                self._is_collecting = False
                self._collecting.release()
                with self._changed:
                    self._changed.notify_all()
        else:
            with self._changed:
                if not receipt.message and (self._is_collecting or not self.transport):
                    self._changed.wait(seconds)
        return receipt.message is not None

    def wait(self, receipts: Sequence[Receipt], call: str) -> list[Message]:
        with Wait(self.liveness, call) as wait:
            for receipt in receipts:
                while not (receipt.message or self.poll(receipt, SLICE_SECONDS)):
                    peers = [source for other in receipts if not other.message for source in other.sources]
                    wait.check(peers, for_message=True, any_will_do=len(receipt.sources) > 1)
        return [receipt.message for receipt in receipts if receipt.message]

    def close(self, has_left: Callable[[int], bool]) -> None:
        with self._sending, self._collecting:
            transport, self.transport = self.transport, None
        if transport:
            transport.close(has_left)


_Item = TypeVar("_Item")


def _take_first(
    queues: dict[tuple[int, int], collections.deque[_Item]], key: tuple[int, int], fits: Callable[[_Item], bool]
) -> _Item | None:
    queue = queues.get(key, collections.deque())
    for index, item in enumerate(queue):
        if fits(item):
            del queue[index]
            if not queue:
                del queues[key]
            return item
    return None
