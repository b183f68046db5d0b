"""What the launcher and its ranks tell each other: variables going in, and notes on standard error coming out."""

import functools
import json
import os
from collections.abc import Callable
from typing import Any

JOB = "DISTNN_JOB"  # a random name, which keeps jobs on one host apart
BACKEND = "DISTNN_BACKEND"
TIMEOUT = "DISTNN_TIMEOUT"
SECRET = "DISTNN_SECRET"
SUPERVISOR = "DISTNN_SUPERVISED"
GRACE_PERIOD = "DISTNN_GRACE_PERIOD"
DEFAULT_TIMEOUT = DEFAULT_GRACE_PERIOD = 60
DEFAULT_PORT = 29500
NOTE_MARK = b"\x1edistnn "

_NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_OPEN_MPI = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE")
_HYDRA = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
_ONE_HOST = ("PMI_RANK", "PMI_SIZE") * 2


def mpi_variables() -> dict[str, str]:
    """What mpiexec says of this process, under torchrun's names; empty if it did not start it."""
    is_srun = os.environ.get("SLURM_STEP_NUM_TASKS") == os.environ.get("PMI_SIZE")  # it can speak PMI too
    for theirs in (_OPEN_MPI, _HYDRA) if is_srun else (_OPEN_MPI, _HYDRA, _ONE_HOST):
        if all(name in os.environ for name in theirs):
            return {ours: os.environ[name] for ours, name in zip(_NAMES, theirs)}
    return {}


def _tell_launcher(descriptor: int, note: dict[str, Any]) -> None:
    with open(descriptor, "wb", closefd=False) as stream:
        stream.write(NOTE_MARK + json.dumps(note).encode() + b"\n")


# Takes this rank's notes, if anyone does. `spawn` puts its own here.
supervisor: Callable[[dict[str, Any]], None] | None = None
if SUPERVISOR in os.environ:
    supervisor = functools.partial(_tell_launcher, os.dup(2))  # a copy, since the script may redirect its own
