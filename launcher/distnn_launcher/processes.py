"""Child processes, with all their descendants, as a stream of events."""

import contextlib
import errno
import fcntl
import os
import selectors
import signal
import struct
import subprocess
import termios
import time
import tty
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

OUT, ERR, STARTED, EXITED, STOPPED, CONTINUED = range(6)
_SWEEP_SECONDS = 0.3

# It outlives a parent that gets SIGKILL, and then ends the process groups that it was last told of.
_GUARDIAN = """
while read -r line; do groups=$line; done
[ -n "$groups" ] || exit
kill -s TERM -- $groups; kill -s CONT -- $groups; sleep 0.5; kill -s KILL -- $groups
"""


class Event(NamedTuple):
    rank: int
    kind: int
    data: bytes = b""  # output; or in decimal a process id, or an exit status, which is negative for a signal


def _terminal(columns: int) -> tuple[int, int]:
    reader, writer = os.openpty()
    tty.setraw(writer)
    fcntl.ioctl(writer, termios.TIOCSWINSZ, struct.pack("HHHH", 24, columns, 0, 0))
    return reader, writer


class Processes:
    """Each child leads a process group: the terminal's signals do not reach it, and its descendants can be ended."""

    def __init__(self) -> None:
        self.running: dict[int, subprocess.Popen] = {}
        self._groups: set[int] = set()
        self._streams = selectors.DefaultSelector()
        quiet = subprocess.DEVNULL
        self._guardian = subprocess.Popen(
            ["/bin/sh", "-c", _GUARDIAN], 0, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
        )

    def start(
        self, rank: int, command: Sequence[str], environment: Mapping[str, str], has_input: bool, columns: int = 0
    ) -> None:
        """With `columns`, the child's standard error is a terminal of that width, so that progress bars show."""
        pipes = {OUT: os.pipe(), ERR: _terminal(columns) if columns else os.pipe()}
        # A terminal stops a background group that reads it, but lets another session do so. Sessions are otherwise
        # avoided, since Linux may share out the cores among them whatever their niceness.
        reads_terminal = has_input and os.isatty(0)
        self.running[rank] = subprocess.Popen(
            command,
            env=environment,
            stdin=None if has_input else subprocess.DEVNULL,
            stdout=pipes[OUT][1],
            stderr=pipes[ERR][1],
            close_fds=False,  # mpiexec talks to a rank through an inherited socket
            start_new_session=reads_terminal,
            process_group=None if reads_terminal else 0,
        )
        self._set_groups(self._groups | {self.running[rank].pid})
        for kind, (reader, writer) in pipes.items():
            os.close(writer)
            self._streams.register(reader, selectors.EVENT_READ, (rank, kind))

    def _set_groups(self, groups: set[int]) -> None:
        if groups != self._groups:
            self._groups = groups
            assert self._guardian.stdin
            with contextlib.suppress(BrokenPipeError):
                self._guardian.stdin.write(" ".join(f"-{group}" for group in groups).encode() + b"\n")

    def _read(self, seconds: float) -> list[Event]:
        events = []
        for key, _ in self._streams.select(seconds):
            try:
                data = os.read(key.fd, 1 << 16)
            except OSError as error:
                if error.errno != errno.EIO:  # which is how a terminal ends
                    raise
                data = b""
            if data:
                rank, kind = key.data
                events.append(Event(rank, kind, data))
            else:
                self._streams.unregister(key.fd)
                os.close(key.fd)
        return events

    def _drain(self) -> list[Event]:
        """What has been written so far. The bound is for descendants that never stop writing."""
        events: list[Event] = []
        for _ in range(64):
            if not (more := self._read(0)):
                break
            events += more
        return events

    def poll(self, seconds: float) -> list[Event]:
        """A child's output comes before its exit."""
        events = self._read(seconds)
        for rank, child in list(self.running.items()):
            pid, status = os.waitpid(child.pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            if pid and (os.WIFSTOPPED(status) or os.WIFCONTINUED(status)):
                events.append(Event(rank, STOPPED if os.WIFSTOPPED(status) else CONTINUED))
            elif pid:
                child.returncode = os.waitstatus_to_exitcode(status)
                del self.running[rank]
                events += [*self._drain(), Event(rank, EXITED, b"%d" % child.returncode)]
        # The number of a group that has emptied may come to be another program's.
        self._set_groups({group for group in self._groups if signal_group(group, 0)})
        return events

    def signal(self, number: int, spared: Collection[int] = ()) -> None:
        for rank, child in self.running.items():
            if rank not in spared:
                signal_rank(child.pid, number)

    def close(self) -> list[Event]:
        """End whatever is left. SIGTERM comes first, so that a resource tracker can remove its files."""
        events = []
        for group in self._groups:
            signal_group(group, signal.SIGTERM)
            signal_group(group, signal.SIGCONT)
        deadline = time.monotonic() + _SWEEP_SECONDS
        while self._groups and time.monotonic() < deadline:
            events += self.poll(0.005)
        for group in self._groups:
            signal_group(group, signal.SIGKILL)
        while self.running:
            events += self.poll(0.005)
        events += self._drain()
        self._set_groups(set())
        self._guardian.communicate()
        for descriptor in list(self._streams.get_map() or ()):
            os.close(self._streams.unregister(descriptor).fd)
        self._streams.close()
        return events


def signal_rank(pid: int, number: int) -> None:
    """SIGUSR1 and SIGUSR2 are for the script alone: they would kill its children, which have no handler."""
    if number in (signal.SIGUSR1, signal.SIGUSR2):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
    else:
        signal_group(pid, number)


def signal_group(group: int, number: int) -> bool:
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True
