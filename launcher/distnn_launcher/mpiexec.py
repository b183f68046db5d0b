"""Start ranks through mpiexec, which knows how to reach a cluster's hosts."""

import base64
import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Collection

import click

from distnn_launcher import keeper, protocol
from distnn_launcher.plan import Plan
from distnn_launcher.processes import ERR, EXITED, STARTED, Event, Processes, signal_rank

MPIEXEC = -1  # in place of a rank, in the events of mpiexec itself


def find_mpiexec(is_local: bool = True) -> list[str]:
    """Like mpi4py with its library, it prefers the one in Python's own environment."""
    if chosen := os.environ.get("DISTNN_MPIEXEC"):
        words = shlex.split(chosen)
        if not shutil.which(words[0]):
            raise click.ClickException(f"DISTNN_MPIEXEC names {words[0]}, which is no program")
        return words
    if found := shutil.which("mpiexec", path=os.path.dirname(sys.executable)) or shutil.which("mpiexec"):
        # MPICH's starter for one host, unlike its usual one, listens on no port.
        return [(is_local and shutil.which(f"{found}.gforker")) or found]
    raise click.ClickException("mpiexec was not found; install an MPI, for instance with `pip install mpi4py mpich`")


def _options(mpiexec: list[str], plan: Plan) -> list[str]:
    options = ["-n", str(plan.world_size)]
    if plan.hosts:
        options += ["-host", ",".join(f"{host}:{count}" for host, count in plan.hosts.items())]
    if mpiexec[0].endswith(".gforker"):
        return options
    version = subprocess.run([mpiexec[0], "--version"], capture_output=True, text=True).stdout
    if "Open MPI" in version or "OpenRTE" in version:
        # It would bind a rank to one core, refuse more ranks than cores, and keep the environment from other hosts.
        options += ["--oversubscribe", "--bind-to", "none"] + ([] if plan.hosts else ["--mca", "btl", "self,vader"])
        for name in (protocol.SECRET, "PYTHONPATH", "OMP_NUM_THREADS"):
            options += ["-x", name] * (name in os.environ)
    return options


class MpiProcesses(Processes):
    """mpiexec is the only child. The ranks' events come from their keepers."""

    def __init__(self, plan: Plan, job: dict[str, str], columns: int) -> None:
        mpiexec, counts = find_mpiexec(not plan.hosts), list(plan.hosts.values()) or [plan.ranks]
        packed = keeper.pack(job, counts, columns, *plan.command)
        command = [*mpiexec, *_options(mpiexec, plan), sys.executable, "-m", keeper.__name__, *packed]
        super().__init__()
        self._plan, self._unfinished = plan, b""
        self._pids: dict[int, int] = {}
        self._statuses: dict[int, int] = {}
        self.start(MPIEXEC, command, os.environ, has_input=True)

    def poll(self, seconds: float) -> list[Event]:
        events = self._unpack(super().poll(seconds))
        for event in events:
            if event.kind == STARTED and not self._plan.hosts:
                self._pids[event.rank] = int(event.data)
                self._set_groups(self._groups | {int(event.data)})
            elif event.kind == EXITED and event.rank != MPIEXEC:
                self._statuses[event.rank] = int(event.data)
                if len(self._statuses) == self._plan.world_size and any(self._statuses.values()):
                    super().signal(signal.SIGTERM)
        return events

    def signal(self, number: int, spared: Collection[int] = ()) -> None:
        """Ranks on other hosts are reached through mpiexec, which can signal only all or none."""
        if len(self._pids) == self._plan.world_size:
            for rank in self._pids.keys() - self._statuses.keys() - set(spared):
                signal_rank(self._pids[rank], number)
        elif not spared:
            super().signal(number)

    def _unpack(self, events: list[Event]) -> list[Event]:
        unpacked = []
        for event in events:
            if (event.rank, event.kind) != (MPIEXEC, ERR):
                unpacked.append(event)
                continue
            whole, newline, self._unfinished = (self._unfinished + event.data).rpartition(b"\n")
            for rank, kind, data in keeper.RECORD.findall(whole + newline):
                unpacked.append(Event(int(rank), int(kind), base64.b64decode(data)))
            if rest := keeper.RECORD.sub(b"", whole + newline):
                unpacked.append(Event(MPIEXEC, ERR, rest))
        return unpacked
