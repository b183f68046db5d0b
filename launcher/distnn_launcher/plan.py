"""What to start, and the environment that each rank gets."""

import dataclasses
import os
import secrets
import socket
from pathlib import Path

from distnn_launcher import protocol
from distnn_launcher.cores import threads_for


@dataclasses.dataclass
class Plan:
    command: list[str]
    ranks: int = 1  # on each host
    backend: str = "zmq"
    timeout: float = protocol.DEFAULT_TIMEOUT
    grace_period: float = protocol.DEFAULT_GRACE_PERIOD
    max_restarts: int = 0
    log_dir: Path | None = None
    tag: str = "others"
    nnodes: int = 1
    node_rank: int = 0
    master_addr: str | None = None
    master_port: int | None = None
    hosts: dict[str, int] = dataclasses.field(default_factory=dict)  # with the ranks on each

    @property
    def world_size(self) -> int:
        return sum(self.hosts.values()) or self.ranks * self.nnodes

    def job_variables(self, restarts: int) -> dict[str, str]:
        """Those that all ranks share."""
        name, several_hosts = secrets.token_hex(8), self.nnodes > 1 or len(self.hosts) > 1
        # No port can be tried on another host. One below those that the kernel hands out is most likely free.
        port = protocol.DEFAULT_PORT if self.nnodes > 1 else 20000 + secrets.randbelow(12000)
        variables = {
            "MASTER_ADDR": self.master_addr or (next(iter(self.hosts)) if several_hosts else "127.0.0.1"),
            "MASTER_PORT": self.master_port or (port if several_hosts else _free_port()),
            "GROUP_WORLD_SIZE": len(self.hosts) or self.nnodes,
            "ROLE_NAME": "default",
            "TORCHELASTIC_RUN_ID": name,
            "TORCHELASTIC_RESTART_COUNT": restarts,
            "TORCHELASTIC_MAX_RESTARTS": self.max_restarts,
            protocol.JOB: name,
            protocol.BACKEND: self.backend,
            protocol.TIMEOUT: f"{self.timeout:f}",
            protocol.GRACE_PERIOD: f"{self.grace_period:f}",
            protocol.SUPERVISOR: 1,
        }
        return {name: str(value) for name, value in variables.items()}


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def rank_environment(job: dict[str, str], rank: int, size: int, local_rank: int, local_size: int, node: int) -> dict:
    defaults = {"OMP_NUM_THREADS": threads_for(local_rank, local_size), "PYTHONFAULTHANDLER": 1}
    identity = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": local_size}
    identity |= {"GROUP_RANK": node, "ROLE_RANK": rank, "ROLE_WORLD_SIZE": size}
    return {name: str(value) for name, value in {**defaults, **os.environ, **job, **identity}.items()}
