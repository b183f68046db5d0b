"""Messages between the ranks of one host, over ZeroMQ sockets in the job's private folder."""

from pathlib import Path

import numpy as np
import zmq

_LINGER_MS = 10_000


class ZmqTransport:
    """One socket for each direction between two ranks, made when first used."""

    def __init__(self, rank: int, folder: Path) -> None:
        self._rank, self._folder, self._context = rank, folder, zmq.Context()
        self._sockets: dict[tuple[int, int], zmq.Socket] = {}

    def _socket(self, source: int, target: int) -> zmq.Socket:
        if (source, target) not in self._sockets:
            receives = target == self._rank
            socket = self._sockets[source, target] = self._context.socket(zmq.PULL if receives else zmq.PUSH)
            socket.reconnect_ivl = 5
            (socket.bind if receives else socket.connect)(f"ipc://{self._folder}/{source}-{target}")
        return self._sockets[source, target]

    def send(self, peer: int, label: bytes, data: np.ndarray) -> None:
        self._socket(self._rank, peer).send_multipart([label, data.view(np.uint8).data])

    def receive(self, peer: int) -> tuple[bytes, memoryview]:
        label, data = self._socket(peer, self._rank).recv_multipart(copy=False)
        return label.bytes, data.buffer

    def close(self) -> None:
        self._context.destroy(linger=_LINGER_MS)
