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

from distnn_launcher.plan import rank_environment
from distnn_launcher.processes import EXITED, Event, Processes
from distnn_launcher.protocol import mpi_variables

RECORD = re.compile(rb"\x1f(\d+) (\d) (\S*) *\n")
_RECORD_BYTES, _DATA_BYTES = 512, 360
_LAST_WORDS_SECONDS = 0.3  # once a keeper has failed, mpiexec kills the others


def _send(event: Event) -> None:
    for start in range(0, len(event.data) or 1, _DATA_BYTES):
        record = b"\x1f%d %d %s" % (event.rank, event.kind, base64.b64encode(event.data[start : start + _DATA_BYTES]))
        os.write(2, record.ljust(_RECORD_BYTES - 1) + b"\n")


def main(settings: str, *command: str) -> int:
    job, counts, columns = json.loads(base64.urlsafe_b64decode(settings))
    if not (place := mpi_variables()):
        sys.exit("distnn: this mpiexec is neither Open MPI's nor Hydra (MPICH, Intel MPI, MVAPICH)")
    rank, size, local_rank, local_size = map(int, place.values())
    node = bisect.bisect_right(list(itertools.accumulate(counts)), rank)
    child, status = Processes(), 0
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda number, frame: child.signal(number))
    environment = rank_environment(job, rank, size, local_rank, local_size, node)
    child.start(rank, command, environment, has_input=rank == 0, columns=0 if rank else columns)
    while child.running:
        for event in child.poll(0.02):
            _send(event)
            status = int(event.data) if event.kind == EXITED else status
    for event in child.close():
        _send(event)
    if status:
        time.sleep(_LAST_WORDS_SECONDS)
    return 128 - status if status < 0 else status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
