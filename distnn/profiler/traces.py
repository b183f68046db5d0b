"""Chrome traces, which Perfetto and chrome://tracing open. Each rank is a process in them."""

import contextlib
import fcntl
import gzip
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from distnn.distributed.environment import Place
from distnn.profiler.events import Event

Entry = dict[str, Any]


def trace_entries(events: Iterable[Event], rank: int) -> list[Entry]:
    entries: list[Entry] = [{"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}}]
    threads = {}
    for event in events:
        threads[event.thread] = "communication" if event.is_async else "main"
        details = {
            "Input Dims": event.input_shapes,
            "Call stack": event.stack,
            "Bytes": event.self_cpu_memory_usage,
            "flops": event.flops,
        }
        entry = {"ph": "X", "name": event.name, "cat": event.category, "pid": rank, "tid": event.thread}
        # Whole microseconds: a double cannot hold finer parts of the time of day, and rounding would break the nesting.
        start, end = event.start_ns // 1000, event.end_ns // 1000
        entries.append(entry | {"ts": start, "dur": end - start, "args": {k: v for k, v in details.items() if v}})
    for thread, name in threads.items():
        entries.append({"ph": "M", "name": "thread_name", "pid": rank, "tid": thread, "args": {"name": name}})
    return entries


def write_trace(path: str | os.PathLike[str], entries: list[Entry], place: Place, metadata: dict[str, Any]) -> None:
    """Replace the file, but for what other ranks of this job have put there. No rank waits for another to come."""
    is_compressed, job = os.fspath(path).endswith(".gz"), {"job": place.job, "world_size": place.size}
    own_ranks = {entry["pid"] for entry in entries}
    with open(path, "a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if len(own_ranks) < place.size:
            file.seek(0)
            with contextlib.suppress(ValueError, LookupError, TypeError, EOFError, gzip.BadGzipFile):  # not a trace
                earlier = json.loads(gzip.decompress(file.read()) if is_compressed else file.read())
                if earlier["distributedInfo"] == job:
                    entries = [entry for entry in earlier["traceEvents"] if entry["pid"] not in own_ranks] + entries
        trace = metadata | {"displayTimeUnit": "ms", "distributedInfo": job, "traceEvents": entries}
        content = json.dumps(trace).encode()
        file.truncate(0)
        file.write(gzip.compress(content) if is_compressed else content)


def tensorboard_trace_handler(
    dir_name: str | os.PathLike[str], worker_name: str | None = None, use_gzip: bool = False
) -> Callable[[Any], None]:
    """An `on_trace_ready` that writes `<worker_name>.<step>.pt.trace.json`. By default, all ranks share each file."""

    def export(profiler: Any) -> None:
        Path(dir_name).mkdir(parents=True, exist_ok=True)
        name = f"{worker_name or 'step'}.{profiler.step_num}.pt.trace.json{'.gz' * use_gzip}"
        profiler.export_chrome_trace(Path(dir_name, name))

    return export
