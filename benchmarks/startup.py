"""Time a whole job that starts its ranks, reduces once and exits: `distnn launch` beside torchrun."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = """
import {0}, {0}.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(tensor := {0}.ones(1))
assert tensor.item() == dist.get_world_size()
dist.destroy_process_group()
"""
LAUNCHERS = {"distnn": ["distnn_launcher", "launch"], "torch": ["torch.distributed.run", "--master-addr=127.0.0.1"]}


def seconds(name, ranks):
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "job.py")
        script.write_text(SCRIPT.format(name))
        start = time.perf_counter()
        command = [sys.executable, "-m", *LAUNCHERS[name], f"--nproc-per-node={ranks}", script]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    ours, theirs = (
        statistics.median(seconds(name, options.ranks) for _ in range(options.repeats)) for name in LAUNCHERS
    )
    print(f"{options.ranks} ranks: distnn launch {ours:.2f} s, torchrun {theirs:.2f} s, ratio {ours / theirs:.2f}")
