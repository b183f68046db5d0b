"""Joining and leaving the job's default group."""

import atexit
import os
from pathlib import Path

from distnn.core.random import default_generator
from distnn.distributed.group import ProcessGroup
from distnn.distributed.zmq_transport import ZmqTransport

_world: ProcessGroup | None = None


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return _world is not None


def init_process_group(backend: str | None = None) -> None:
    """Join the ranks that `distnn launch` started; in a process of its own, make a group of one."""
    global _world
    if _world is not None:
        raise ValueError("trying to initialize the default process group twice!")
    if backend not in (None, "zmq", "gloo"):
        raise ValueError(f"unknown backend {backend!r}; use 'zmq'")
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if size > 1 and "DISTNN_JOB_DIR" not in os.environ:
        raise RuntimeError(f"WORLD_SIZE is {size}, but this process was not started by `distnn launch`")
    _world = ProcessGroup(rank, size, ZmqTransport(rank, Path(os.environ["DISTNN_JOB_DIR"])) if size > 1 else None)
    default_generator.stream = rank
    atexit.register(destroy_process_group)


def destroy_process_group() -> None:
    global _world
    if _world is not None and _world.transport is not None:
        _world.transport.close()
    _world = None


def resolve(group: ProcessGroup | None) -> ProcessGroup:
    if (group := group or _world) is None:
        raise ValueError("Default process group has not been initialized, please make sure to call init_process_group.")
    return group


def get_rank(group: ProcessGroup | None = None) -> int:
    return resolve(group).rank()


def get_world_size(group: ProcessGroup | None = None) -> int:
    return resolve(group).size()


def get_backend(group: ProcessGroup | None = None) -> str:
    resolve(group)
    return "zmq"
