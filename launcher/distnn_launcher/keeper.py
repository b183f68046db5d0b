"""What mpiexec starts for each rank: it runs the rank, and sends its events to the launcher through mpiexec.

Records have a fixed size that divides the blocks in which mpiexec forwards output, so that no two ranks' get mixed.
"""

import base64
import bisect
import itertools
import json
import os
import re
import signal
import sys
import time
from typing import Any

from distnn_launcher.plan import rank_environment
from distnn_launcher.processes import EXITED, STARTED, Event, Processes
from distnn_launcher.protocol import mpi_variables
from distnn_launcher.verdict import shell_status

RECORD = re.compile(rb"\x1f(\d+) (\d) (\S*) *\n")
_RECORD_BYTES, _DATA_BYTES = 512, 360
_LINGER_SECONDS = 3  # once a keeper has failed, mpiexec kills the others, so the launcher gets to act first


def _send(event: Event) -> None:
    for start in range(0, len(event.data) or 1, _DATA_BYTES):
        record = b"\x1f%d %d %s" % (event.rank, event.kind, base64.b64encode(event.data[start : start + _DATA_BYTES]))
        os.write(2, record.ljust(_RECORD_BYTES - 1) + b"\n")


def pack(*things: Any) -> list[str]:
    """Arguments for a keeper, which mean nothing to mpiexec. It would take a script's `:` to start another program."""
    return [base64.b64encode(json.dumps(thing).encode()).decode() for thing in things]


def main(packed: list[str]) -> int:
    job, counts, columns, *command = (json.loads(base64.b64decode(word)) for word in packed)
    if not (place := mpi_variables()):
        sys.exit("distnn: this mpiexec is neither Open MPI's nor Hydra (MPICH, Intel MPI, MVAPICH)")
    rank, size, local_rank, local_size = map(int, place.values())
    node = bisect.bisect_right(list(itertools.accumulate(counts)), rank)
    child, status, signals = Processes(), 0, []

    def forward(number: int, frame: object) -> None:
        signals.append(number)
        child.signal(number)
        child.signal(signal.SIGCONT)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, forward)
    environment = rank_environment(job, rank, size, local_rank, local_size, node)
    child.start(rank, command, environment, has_input=rank == 0, columns=0 if rank else columns)
    _send(Event(rank, STARTED, b"%d" % child.running[rank].pid))
    while child.running:
        for event in child.poll(0.02):
            _send(event)
            status = int(event.data) if event.kind == EXITED else status
    for event in child.close():
        _send(event)
    deadline = time.monotonic() + _LINGER_SECONDS
    while status and not {signal.SIGINT, signal.SIGTERM} & {*signals} and time.monotonic() < deadline:
        time.sleep(0.01)
    return shell_status(status)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
