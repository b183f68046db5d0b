"""Work out a process's place in its job, from its arguments and from whatever started it."""

import dataclasses
import os
import re
from urllib.parse import parse_qsl, unquote, urlsplit

from distnn_launcher.protocol import DEFAULT_PORT, DEFAULT_TIMEOUT, JOB, TIMEOUT, mpi_variables


@dataclasses.dataclass
class Place:
    rank: int = 0
    size: int = 1
    local_size: int | None = None  # how many ranks this host has, if the starter says
    starter: str = ""  # "mpiexec" or "srun"; these merge the ranks' output
    job: str = ""  # tells jobs on one host apart
    # Where the ranks meet: at a file, or at rank 0's address.
    path: str | None = None
    host: str | None = None
    port: int = DEFAULT_PORT


def liveness_timeout() -> float:
    """For how many seconds a rank may give no sign of life."""
    text = os.environ.get(TIMEOUT, str(DEFAULT_TIMEOUT))
    if not re.fullmatch(r"\d+\.?\d*", text) or not float(text):
        raise ValueError(f"{TIMEOUT} must be a positive number of seconds, but is {text!r}")
    return float(text)


def _number(name: str) -> int | None:
    text = os.environ.get(name)
    if text is not None and not text.strip().isdecimal():
        raise ValueError(f"the environment variable {name} must be a whole number, but is {text!r}")
    return None if text is None else int(text)


def first_host(nodelist: str) -> str:
    """The first name of a Slurm list such as `rack[1-2]-n[03,07-09],spare`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodelist).split(",")[0]


def _from_starter() -> Place | None:
    if JOB in os.environ or "TORCHELASTIC_RUN_ID" in os.environ:
        return None  # a nearer starter, which sets RANK, has the last word
    if found := mpi_variables():
        rank, size, local_size = (int(found[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"))
        place = Place(rank, size, local_size, "mpiexec")
    elif tasks := _number("SLURM_STEP_NUM_TASKS"):  # a batch script's own shell is no step
        job, step = _number("SLURM_JOB_ID") or 0, _number("SLURM_STEP_ID") or 0
        local = tasks if _number("SLURM_STEP_NUM_NODES") == 1 else None
        place = Place(_number("SLURM_PROCID") or 0, tasks, local, "srun", f"slurm{job}.{step}")
        place.host = first_host(os.environ.get("SLURM_STEP_NODELIST", ""))
        place.port = 20000 + (job * 61 + step) % 12000  # below the ports that the kernel hands out
    else:
        return None
    for name, actual in (("WORLD_SIZE", place.size), ("RANK", place.rank)):
        if _number(name) not in (None, actual):
            raise ValueError(f"{name} is {os.environ[name]}, but {place.starter} says that it is {actual}")
    return place


def find_place(init_method: str | None, rank: int, size: int) -> Place:
    """`rank` and `size` are -1 unless the caller gave them."""
    url = urlsplit(init_method or "env://")
    query = dict(parse_qsl(url.query))
    place = _from_starter()
    known_rank, known_size = (place.rank, place.size) if place else (_number("RANK"), _number("WORLD_SIZE"))
    place = place or Place(local_size=_number("LOCAL_WORLD_SIZE"), job=os.environ.get(JOB, ""))
    rank = int(query.get("rank", -1 if known_rank is None else known_rank)) if rank == -1 else rank
    size = int(query.get("world_size", -1 if known_size is None else known_size)) if size == -1 else size
    if size == -1 and (rank > 0 or url.scheme != "env"):
        raise ValueError("the world size is unknown: pass world_size, or set WORLD_SIZE")
    if rank == -1 and size > 1:
        raise ValueError(f"the world size is {size}, but this process's rank is unknown: pass rank, or set RANK")
    place.rank, place.size = 0 if rank == -1 else rank, 1 if size == -1 else size
    if not 0 <= place.rank < place.size:
        raise ValueError(f"rank {place.rank} is not in a world of size {place.size}")

    if url.scheme == "env":
        place.host, place.port = os.environ.get("MASTER_ADDR", place.host), _number("MASTER_PORT") or place.port
    elif url.scheme == "tcp" and url.hostname and url.port:
        place.host, place.port = url.hostname, url.port
    elif url.scheme == "file" and url.path:
        place.path = unquote(url.path)
    else:
        raise ValueError(f"init_method must be 'env://', 'tcp://HOST:PORT' or 'file:///PATH', not {init_method!r}")
    return place
