"""Messages over ZeroMQ: one inbox, and a socket to each peer, made when first used."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import zmq

from distnn.distributed.sockets import FRAME_BYTES, Sockets
from distnn_kernels import cpu


class ZmqTransport:
    def __init__(self, linger_seconds: float) -> None:
        self._sockets, self._linger_ms = Sockets(), min(int(linger_seconds * 1000), 2**31 - 1)
        self._inbox = self._sockets.open(zmq.PULL)
        self._outboxes: dict[int, zmq.Socket] = {}
        self.endpoints: Sequence[str] = ()

    def listen(self, bind: Callable[[Sockets, zmq.Socket], Any]) -> Any:
        return bind(self._sockets, self._inbox)

    def post(self, peer: int, envelope: bytes, payload: np.ndarray) -> None:
        if (outbox := self._outboxes.get(peer)) is None:
            outbox = self._outboxes[peer] = self._sockets.open(zmq.PUSH)
            self._sockets.connect(outbox, self.endpoints[peer])
        frames = [payload.data[start : start + FRAME_BYTES] for start in range(0, payload.size or 1, FRAME_BYTES)]
        outbox.send(envelope, zmq.SNDMORE)
        for frame in frames[:-1]:
            outbox.send(frame, zmq.SNDMORE)
        outbox.send(frames[-1])

    def collect(self, seconds: float) -> tuple[bytes, np.ndarray] | None:
        self._inbox.rcvtimeo = int(seconds * 1000)
        try:
            frames = [self._inbox.recv(copy=False)]
        except zmq.Again:
            return None
        while frames[-1].more:
            frames.append(self._inbox.recv(copy=False))
        parts = [np.frombuffer(frame.buffer, np.uint8) for frame in frames[1:]]
        if len(parts) == 1:
            return frames[0].bytes, parts[0]
        whole = cpu.empty((sum(map(len, parts)),), np.dtype(np.uint8))
        return frames[0].bytes, np.concatenate(parts, out=whole) if parts else whole

    def close(self, has_left: Callable[[int], bool]) -> None:
        self._inbox.close()
        for peer, outbox in self._outboxes.items():
            outbox.close(0 if has_left(peer) else self._linger_ms)
        lingering = threading.Thread(target=self._sockets.close, daemon=True)
        lingering.start()
        while lingering.is_alive() and not all(map(has_left, self._outboxes)):
            lingering.join(0.02)
