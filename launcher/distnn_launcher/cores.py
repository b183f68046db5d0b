"""How many cores this process can really use."""

import contextlib
import math
import os
from pathlib import Path


def usable_cores() -> int:
    """Physical cores in the affinity mask, capped by the cgroup's quota."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    physical = len({_core_of(cpu) for cpu in os.sched_getaffinity(0)})
    return max(1, min([physical, *_quotas()]))


def _core_of(cpu: int) -> str:
    try:
        return Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(cpu)


def _quotas(root: Path = Path("/")) -> list[int]:
    """The limits of this process's cgroup and of those above it, in either version of the interface."""
    groups = {Path("/")}
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                groups.update([Path(path), *Path(path).parents])
    quotas = []
    for group in groups:
        for mount, names in (("", ["cpu.max"]), ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])):
            folder = root / "sys/fs/cgroup" / mount / group.relative_to("/")
            with contextlib.suppress(OSError):
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                if quota.isdigit():
                    quotas.append(math.ceil(int(quota) / int(period)))
    return quotas


def threads_for(local_rank: int, local_ranks: int) -> int:
    """A rank's share of the usable cores."""
    each, extra = divmod(usable_cores(), local_ranks)
    return max(1, each + (local_rank < extra))
