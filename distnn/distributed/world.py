"""Joining and leaving the job, and making groups of its ranks."""

import datetime
import multiprocessing.util
import operator
import os
import sys
from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import Any

from distnn.core.random import default_generator
from distnn.distributed import failure
from distnn.distributed.environment import find_place
from distnn.distributed.job import Job, is_mpi_available
from distnn.distributed.process_group import ProcessGroup
from distnn.distributed.work import seconds
from distnn_kernels.cpu.jit.threads import get_num_threads, set_num_threads
from distnn_launcher import protocol
from distnn_launcher.cores import usable_cores


class GroupMember:
    """Also known as `group`."""

    WORLD: ProcessGroup | None = None
    NON_GROUP_MEMBER: Any = -100  # what `new_group` gives the ranks that it leaves out


class Backend(str):
    """`Backend(name)` is the back end's own name."""

    ZMQ, GLOO, MPI, NCCL = "zmq", "gloo", "mpi", "nccl"

    def __new__(cls, name: str) -> Any:
        known = {"zmq": "zmq", "gloo": "zmq", "cpu:gloo": "zmq", "mpi": "mpi"}
        if not isinstance(name, str) or name.lower() not in known:
            raise ValueError(f"the back end {name!r} is not available; use 'zmq' (also called 'gloo') or 'mpi'")
        return known[name.lower()]


_job: Job | None = None
_latest_job: Job | None = None  # it outlives its group, since an exception may follow a `finally` that destroys that

_is_under_bare_mpiexec = protocol.mpi_variables().get("WORLD_SIZE", "1") != "1" and not protocol.supervisor
if _is_under_bare_mpiexec and sys.excepthook is sys.__excepthook__:
    sys.excepthook = failure.show_early_failure


def is_available() -> bool:
    return True


def is_gloo_available() -> bool:
    return True


def is_nccl_available() -> bool:
    return False


def is_torchelastic_launched() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def is_initialized() -> bool:
    return _job is not None


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: datetime.timedelta | None = None,
    world_size: int = -1,
    rank: int = -1,
    store: None = None,
    group_name: str = "",
    pg_options: Any = None,
    device_id: Any = None,
) -> None:
    """Join the ranks that `distnn launch`, `spawn`, mpiexec or srun started. Alone, make a group of one.

    A rank waits for a live peer for as long as it takes, unless `timeout` sets a limit.
    """
    global _job, _latest_job
    if _job is not None:
        raise ValueError("trying to initialize the default process group twice!")
    if store is not None:
        raise ValueError("distnn has no stores; pass init_method='tcp://HOST:PORT' or 'file:///PATH'")
    place = find_place(init_method, operator.index(rank), operator.index(world_size))
    usual = "mpi" if place.starter == "mpiexec" and is_mpi_available() else "zmq"
    backend = Backend(backend or os.environ.get(protocol.BACKEND) or usual)
    supervisor = protocol.supervisor if place.size > 1 else None
    if supervisor:
        supervisor({"event": "joining"})
    job = Job(place, backend, seconds(timeout))
    if supervisor:
        supervisor({"event": "joined", "backend": backend})
        if backend == "mpi":
            multiprocessing.util.Finalize(None, supervisor, [{"event": "exiting"}], exitpriority=0)
    if _latest_job is None:
        _install_hooks()
    # Unlike `atexit`, this also runs in the children of `multiprocessing`.
    multiprocessing.util.Finalize(None, _leave_at_exit, exitpriority=0)
    _job = _latest_job = job
    GroupMember.WORLD = job.make_group(range(place.size), None)
    default_generator.stream = place.rank
    if "OMP_NUM_THREADS" not in os.environ and get_num_threads() == usable_cores():
        set_num_threads(max(1, int(usable_cores() * job.core_share)))
    if place.starter:
        local_rank = job.hosts[: place.rank].count(job.hosts[place.rank])
        os.environ.update(RANK=str(place.rank), WORLD_SIZE=str(place.size))
        os.environ.setdefault("LOCAL_RANK", str(local_rank))


def _install_hooks() -> None:
    earlier = sys.__excepthook__ if sys.excepthook is failure.show_early_failure else sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        job = _latest_job
        is_rank = job is not None and job.place.size > 1 and job.pid == os.getpid() and not sys.flags.inspect
        if not is_rank or earlier is not sys.__excepthook__:
            earlier(kind, error, trace)
        if is_rank and job:
            abandon(job.place.rank, error, shares_output=bool(job.place.starter))

    def disown() -> None:
        for group in _job.groups if _job else ():
            group.unusable = "this process was forked from the one that joined it"

    sys.excepthook = excepthook
    os.register_at_fork(after_in_child=disown)


def abandon(rank: int, error: BaseException, shares_output: bool = False) -> None:
    """End the job, because `error` ends this rank."""
    failure.show(rank, error, shares_output)
    _leave(error, is_fatal=True)
    failure.abort_mpi_at_exit()


def _leave(error: BaseException | None, is_fatal: bool) -> None:
    global _job
    job, _job, GroupMember.WORLD = _job, None, None
    if job and job.pid == os.getpid():
        rank = job.place.rank
        culprit, cause = failure.describe(rank, error) if error else (rank, f"rank {rank} has exited")
        job.leave(culprit, cause, is_fatal)


def _leave_at_exit() -> None:
    if _job is not None and _job.pid == os.getpid():
        destroy_process_group()


def destroy_process_group(group: ProcessGroup | None = None) -> None:
    """Leave the job, or only `group`. It waits for this rank's pending operations, and not for the other ranks."""
    if group == GroupMember.NON_GROUP_MEMBER:
        return
    group, job, error = resolve(group), current_job(), sys.exc_info()[1]
    if group is not GroupMember.WORLD:
        group.finish_pending()
        group.close()
        job.groups = [other for other in job.groups if other is not group]
        return
    try:
        for each in () if error else job.groups:
            each.finish_pending()
    finally:
        _leave(error, is_fatal=False)


def current_job() -> Job:
    if _job is None:
        raise ValueError("Default process group has not been initialized, please make sure to call init_process_group.")
    return _job


def resolve(group: ProcessGroup | None) -> ProcessGroup:
    group = GroupMember.WORLD if group is None else group
    if type(group) is not ProcessGroup:
        rank = current_job().place.rank
        if group == GroupMember.NON_GROUP_MEMBER:
            raise ValueError(f"rank {rank} is not a member of this group")
        raise TypeError(f"group must be a ProcessGroup or None, not {group!r}")
    return group


def new_group(
    ranks: Iterable[int] | None = None,
    timeout: datetime.timedelta | None = None,
    backend: str | None = None,
    pg_options: Any = None,
    use_local_synchronization: bool = False,
    group_desc: str | None = None,
    device_id: Any = None,
    sort_ranks: bool = True,
) -> ProcessGroup:
    """A group of some of the world's ranks, over the world's back end. Only its members need to call this."""
    job = current_job()
    if backend is not None:
        Backend(backend)
    members = list(range(job.place.size)) if ranks is None else [operator.index(rank) for rank in ranks]
    if len(set(members)) < len(members) or not all(0 <= rank < job.place.size for rank in members):
        raise ValueError(f"a group needs distinct ranks from 0 to {job.place.size - 1}, but got {members}")
    if job.place.rank not in members:
        return GroupMember.NON_GROUP_MEMBER
    resolve(None).check_usable()
    return job.make_group(sorted(members) if sort_ranks else members, seconds(timeout))


def new_subgroups_by_enumeration(
    ranks_per_subgroup_list: Sequence[Sequence[int]],
    timeout: datetime.timedelta | None = None,
    backend: str | None = None,
) -> tuple[ProcessGroup | None, list[ProcessGroup]]:
    """This rank's group, and all the groups."""
    listed = [rank for ranks in ranks_per_subgroup_list for rank in ranks]
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"each rank may be in one subgroup, but got {ranks_per_subgroup_list}")
    groups = [new_group(ranks, timeout, backend) for ranks in ranks_per_subgroup_list]
    return next((group for group in groups if isinstance(group, ProcessGroup)), None), groups


def new_subgroups(
    group_size: int,
    group: ProcessGroup | None = None,
    timeout: datetime.timedelta | None = None,
    backend: str | None = None,
) -> tuple[ProcessGroup | None, list[ProcessGroup]]:
    """Cut `group` into runs of `group_size` ranks."""
    ranks = get_process_group_ranks(group)
    if group_size <= 0 or len(ranks) % group_size:
        raise ValueError(f"a group of {len(ranks)} ranks cannot be cut into groups of {group_size}")
    runs = [ranks[start : start + group_size] for start in range(0, len(ranks), group_size)]
    return new_subgroups_by_enumeration(runs, timeout, backend)


def get_rank(group: ProcessGroup | None = None) -> int:
    return -1 if group == GroupMember.NON_GROUP_MEMBER else resolve(group).rank()


def get_world_size(group: ProcessGroup | None = None) -> int:
    return -1 if group == GroupMember.NON_GROUP_MEMBER else resolve(group).size()


def get_backend(group: ProcessGroup | None = None) -> str:
    return resolve(group).backend


def get_process_group_ranks(group: ProcessGroup | None) -> list[int]:
    return list(resolve(group).ranks)


def get_group_rank(group: ProcessGroup | None, global_rank: int) -> int:
    ranks = resolve(group).ranks
    if global_rank not in ranks:
        raise ValueError(f"rank {global_rank!r} is not in the group of ranks {list(ranks)}")
    return ranks.index(global_rank)


def get_global_rank(group: ProcessGroup | None, group_rank: int) -> int:
    ranks = resolve(group).ranks
    if not 0 <= group_rank < len(ranks):
        raise ValueError(f"a group of {len(ranks)} ranks has no rank {group_rank}")
    return ranks[group_rank]


def get_node_local_rank(fallback_rank: int | None = None) -> int:
    if (local_rank := os.environ.get("LOCAL_RANK", fallback_rank)) is None:
        raise RuntimeError("LOCAL_RANK is not set; pass fallback_rank")
    return int(local_rank)
