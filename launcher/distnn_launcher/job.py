"""Start a job's ranks, and end them all together."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence

from distnn_launcher.cores import usable_cores

_POLL_SECONDS = 0.02
_GRACE_SECONDS = 1


def _environment(rank: int, ranks: int, folder: str) -> dict[str, str]:
    each, extra = divmod(usable_cores(), ranks)
    identity = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": ranks,
        "LOCAL_WORLD_SIZE": ranks,
        "DISTNN_JOB_DIR": folder,
    }
    threads = {"OMP_NUM_THREADS": max(1, each + (rank < extra))}
    return {name: str(value) for name, value in (threads | os.environ | identity).items()}


def _first_failure(processes: Sequence[subprocess.Popen]) -> int:
    while True:
        codes = [process.poll() for process in processes]
        for rank, code in enumerate(codes):
            if code:
                how = f"exited with status {code}" if code > 0 else f"was killed by {signal.Signals(-code).name}"
                print(f"distnn: rank {rank} {how}; ending the job", file=sys.stderr)
                return code if code > 0 else 128 - code
        if None not in codes:
            return 0
        time.sleep(_POLL_SECONDS)


def _end(processes: Sequence[subprocess.Popen]) -> None:
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + _GRACE_SECONDS
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(deadline - time.monotonic())
        process.kill()
        process.wait()


def run_job(command: Sequence[str], ranks: int) -> int:
    """Returns the job's exit status."""
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    processes: list[subprocess.Popen] = []
    with tempfile.TemporaryDirectory(prefix="distnn-") as folder:
        try:
            for rank in range(ranks):
                stdin = subprocess.DEVNULL if rank else None
                processes.append(subprocess.Popen(command, env=_environment(rank, ranks, folder), stdin=stdin))
            return _first_failure(processes)
        finally:
            _end(processes)
