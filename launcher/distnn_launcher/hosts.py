"""Read `--hosts`: a list, or a host file as MPICH, Open MPI, PBS or Slurm write it."""

import os
import re
from pathlib import Path

_ENTRY = re.compile(
    r"(?P<host>\w[\w.@-]*)(?:\s*:\s*(?P<count>\d+)|\s+slots\s*=\s*(?P<slots>\d+))?(?:\s+max[-_]slots\s*=\s*\d+)?",
    re.ASCII | re.IGNORECASE,
)


def parse_hosts(given: str, ranks: int) -> dict[str, int]:
    """The ranks on each host. An entry without a count stands for `ranks`, and a repeated host's entries add up."""
    is_file = os.path.exists(given) and not os.path.isdir(given)
    if not is_file and os.sep in given:
        raise ValueError(f"there is no host file {given}")
    lines = Path(given).read_text(encoding="utf-8-sig").splitlines() if is_file else [given]
    hosts: dict[str, int] = {}
    for number, line in enumerate(lines, 1):
        for entry in filter(None, map(str.strip, line.partition("#")[0].split(","))):
            match = _ENTRY.fullmatch(entry)
            count = int(match["count"] or match["slots"] or ranks) if match else 0
            if not (match and count):
                where = f"line {number} of {given}: " if is_file else ""
                raise ValueError(f"{where}{entry!r} is not HOST, HOST:COUNT or HOST slots=COUNT, with a positive COUNT")
            hosts[match["host"]] = hosts.get(match["host"], 0) + count
    if not hosts:
        raise ValueError(f"{given!r} names no host")
    return hosts
