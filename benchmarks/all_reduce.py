"""Time all_reduce beside PyTorch's gloo and bare mpi4py. Every call reduces freshly written float32 data.

    python benchmarks/all_reduce.py [--ranks 2] [--backend zmq]
    cluster/namespace_hosts.sh 2 python benchmarks/all_reduce.py --hosts host0:1,host1:1

"in place" is distnn on a tensor from `shared_zeros`, as gradient buckets are.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import time

import numpy as np

REPEATS_BY_BYTES = {4: 200, 64 << 10: 100, 1 << 20: 40, 25 << 20: 9}


def median_seconds(array, reduce, barrier, rank, size):
    times = []
    for repeat in range(REPEATS_BY_BYTES[array.nbytes]):
        array.fill(rank + repeat)
        barrier()
        start = time.perf_counter()
        reduce()
        times.append(time.perf_counter() - start)
    assert (array == sum(range(repeat, repeat + size))).all(), "wrong sum"
    return statistics.median(times)


def time_mpi4py():
    from mpi4py import MPI

    world = MPI.COMM_WORLD

    def time_one(array):
        return median_seconds(
            array, lambda: world.Allreduce(MPI.IN_PLACE, array), world.Barrier, world.rank, world.size
        )

    return {"mpi4py": [time_one(np.empty(size // 4, np.float32)) for size in REPEATS_BY_BYTES]}


def time_framework(name):
    framework, dist = importlib.import_module(name), importlib.import_module(f"{name}.distributed")
    dist.init_process_group("gloo" if name == "torch" else None)
    place = dist.get_rank(), dist.get_world_size()

    def time_one(tensor):
        return median_seconds(tensor.numpy(), lambda: dist.all_reduce(tensor), dist.barrier, *place)

    makers = {"gloo": framework.empty} if name == "torch" else {name: framework.empty, "in place": dist.shared_zeros}
    results = {column: [time_one(make(size // 4)) for size in REPEATS_BY_BYTES] for column, make in makers.items()}
    dist.destroy_process_group()
    return results


def measure(side, options):
    backend = {"distnn": options.backend, "torch": "zmq", "mpi4py": "mpi"}[side]
    where = ["--hosts", options.hosts] if options.hosts else ["-n", str(options.ranks)]
    command = [
        sys.executable,
        "-m",
        "distnn_launcher",
        "launch",
        *where,
        "--backend",
        backend,
        __file__,
        "--side",
        side,
    ]
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    return json.loads(next(line for line in lines if line.startswith("{")))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--backend", choices=["zmq", "mpi"], default="zmq")
    parser.add_argument("--hosts", help="as for `distnn launch`")
    parser.add_argument("--against", nargs="*", choices=["torch", "mpi4py"], default=["torch", "mpi4py"])
    parser.add_argument("--side", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        results = time_mpi4py() if options.side == "mpi4py" else time_framework(options.side)
        if os.environ["RANK"] == "0":
            print(json.dumps(results))
        return
    columns = {}
    for side in ("distnn", *options.against):
        columns |= measure(side, options)
    print(f"{'bytes':>10}" + "".join(f"{f'{column}, µs':>15}" for column in columns))
    for size, *row in zip(REPEATS_BY_BYTES, *columns.values()):
        print(f"{size:>10}" + "".join(f"{seconds * 1e6:15.1f}" for seconds in row))


if __name__ == "__main__":
    main()
