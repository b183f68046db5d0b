"""ZeroMQ sockets that admit only the job's own ranks.

On one host they are abstract Unix sockets, which leave no file, and the kernel vouches for the peer's user. Between
hosts they are TCP under CURVE, and both ends hold one key pair, derived from a shared secret.
"""

import contextlib
import functools
import hashlib
import os
import secrets
import sys
import tempfile
import threading
from pathlib import Path

import zmq
from zmq.utils import z85

from distnn.distributed.errors import DistError
from distnn_launcher.protocol import SECRET

HAS_LOCAL_SOCKETS = sys.platform == "linux"
FRAME_BYTES = 1 << 20


def _secret() -> bytes:
    if secret := os.environ.get(SECRET):
        return os.fsencode(secret)
    path = Path.home() / ".distnn" / "secret"
    if not path.exists():
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, contextlib.suppress(FileExistsError):
            print(secrets.token_hex(32), file=draft, flush=True)
            os.link(draft.name, path)  # of several ranks that try at once, one wins, with a whole file
    if path.stat().st_mode & 0o077:
        raise DistError(f"other users can reach the key in {path}; run `chmod 600 {path}`")
    if not (stored := path.read_bytes().strip()):
        raise DistError(f"the key file {path} is empty; delete it to have a new key made")
    return stored


@functools.cache
def _derive(secret: bytes) -> tuple[bytes, bytes]:
    private = z85.encode(hashlib.pbkdf2_hmac("sha256", secret, b"distnn curve key", 50_000))
    return zmq.curve_public(private), private


def key_pair() -> tuple[bytes, bytes]:
    """The public key and the private one."""
    return _derive(_secret())


def _authenticate(requests: zmq.Socket, public_key: bytes) -> None:
    """A ZAP handler (ZeroMQ RFC 27). Without one, CURVE admits a client with any key."""
    with requests, contextlib.suppress(zmq.ContextTerminated):
        while True:
            version, number, _, _, _, mechanism, *credentials = requests.recv_multipart()
            admitted = mechanism == b"CURVE" and credentials == [public_key]
            requests.send_multipart([version, number, b"200" if admitted else b"400", b"", b"", b""])


class Sockets:
    """A ZeroMQ context, with an I/O thread of its own."""

    def __init__(self) -> None:
        self._context, self._authenticates = zmq.Context(), False
        self._context.max_sockets = self._context.get(zmq.SOCKET_LIMIT)

    def open(self, kind: int) -> zmq.Socket:
        socket = self._context.socket(kind)
        # A full queue would drop messages or stop heartbeats. CURVE adds some bytes to a frame.
        socket.hwm, socket.linger, socket.maxmsgsize = 0, 0, FRAME_BYTES + 1024
        socket.backlog = 4096
        return socket

    def listen_locally(self, socket: zmq.Socket, name: str | None = None) -> str:
        """Call this before `listen`, whose settings stay on the socket."""
        endpoint = local_endpoint(name or secrets.token_hex(12))
        socket.setsockopt(zmq.IPC_FILTER_UID, os.getuid())
        socket.bind(endpoint)
        return endpoint

    def listen(self, socket: zmq.Socket, interface: str, port: int = 0) -> int:
        """Returns the port."""
        public, private = key_pair()
        if not self._authenticates:
            self._authenticates, requests = True, self.open(zmq.REP)
            requests.bind("inproc://zeromq.zap.01")
            arguments = (requests, z85.decode(public))
            threading.Thread(target=_authenticate, args=arguments, name="distnn-keys", daemon=True).start()
        socket.curve_secretkey, socket.curve_server = private, True
        socket.bind(f"tcp://{interface}:{port or '*'}")
        return int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def connect(self, socket: zmq.Socket, endpoint: str) -> None:
        """A socket takes its local endpoints first, since the settings for the others stay on it."""
        if endpoint.startswith("tcp:"):
            socket.curve_publickey, socket.curve_secretkey = public, _ = key_pair()
            socket.curve_serverkey = public
        socket.connect(endpoint)

    def close(self) -> None:
        """Once every socket is closed. It blocks while they linger."""
        self._context.term()


def local_endpoint(name: str) -> str:
    return f"ipc://@distnn-{os.getuid()}-{name}"
