"""Scaling and memory of the parallel modes, as ratios from one run.

    python benchmarks/parallel.py [scaling] [bucket] [memory]

Every rank has one thread. `bucket` needs the `mpi` extra and an mpiexec; `memory` needs Linux.
"""

import json
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import distnn
from distnn import distributed as dist
from distnn import nn, parallel
from distnn.nn import functional as F

MEBIBYTE = 1 << 20


def median_seconds(step, prepare=dist.barrier, repeats=15):
    times = []
    for _ in range(3 + repeats):
        prepare()
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times[3:])


def transformer(layers=4):
    return nn.Sequential(*[nn.TransformerEncoderLayer(256, 4, 1024, 0, batch_first=True) for _ in range(layers)])


def training_step(model, inputs, optimizer_class=distnn.optim.AdamW):
    optimizer = optimizer_class(model.parameters())

    def step():
        optimizer.zero_grad()
        if isinstance(model, parallel.Pipeline):
            model.step(inputs, inputs, F.mse_loss)
        else:
            F.mse_loss(model(inputs), inputs).backward()
        optimizer.step()

    return step


def step_seconds(mode):
    """The global batch is the same in every mode."""
    model, inputs = transformer(), distnn.randn(32, 96, 256)
    if mode in ("data", "sharded"):
        model = (parallel.fully_shard if mode == "sharded" else parallel.DistributedDataParallel)(model)
        inputs = inputs.chunk(dist.get_world_size())[dist.get_rank()]
    elif mode == "tensor":
        model = parallel.shard_tensors(model, {"*.self_attn": "heads", "*.linear1": "column", "*.linear2": "row"})
    elif mode != "serial":
        model = parallel.Pipeline(model, microbatches=8, schedule=mode)
    return median_seconds(training_step(model, inputs), repeats=7)


def bucket_seconds(side):
    values = np.ones(25 * MEBIBYTE // 4, np.float32)
    bucket = dist.shared_zeros(values.size) if side == "distnn" else distnn.zeros(values.size)

    def refill():
        bucket.numpy()[:] = values
        dist.barrier()

    if side == "distnn":
        return median_seconds(lambda: dist.all_reduce(bucket, dist.ReduceOp.AVG), refill)
    from mpi4py import MPI

    return median_seconds(lambda: MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, bucket.numpy()), refill)


def resident_mebibytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def peak_mebibytes(mode):
    """The most that any rank's resident memory grows, from building the model through three steps."""

    def run(small):
        if mode in ("whole", "shards"):

            def build():
                return nn.Sequential(*[nn.Linear(width, width) for _ in range(4 if small else 96)])

            width = 128 if small else 768
            model, inputs = parallel.fully_shard(build) if mode == "shards" else build(), distnn.randn(4, width)
        else:
            schedule, microbatches = mode.split()
            model = parallel.Pipeline(transformer(), int(microbatches), schedule)
            inputs = distnn.randn(1, 4 if small else 256, 256).expand(4 * int(microbatches), -1, -1)
        step = training_step(model, inputs)
        for _ in range(3):
            step()

    run(small=True)  # loads the kernels
    before = resident_mebibytes("VmRSS")
    run(small=False)
    grown = distnn.tensor(resident_mebibytes("VmHWM") - before)
    dist.all_reduce(grown, dist.ReduceOp.MAX)
    return grown.item()


def measure(function, argument, ranks, *options):
    command = [sys.executable, "-m", "distnn_launcher", "launch", "-n", str(ranks), *options]
    command += [__file__, "--rank", function.__name__, argument]
    done = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def scaling():
    modes = ["data", "sharded", "tensor", "gpipe", "1f1b", "interleaved", "zero-bubble"]
    rounds = [
        [measure(step_seconds, "serial", 1), *[measure(step_seconds, mode, 2) for mode in modes]] for _ in range(2)
    ]
    serial, *others = map(min, zip(*rounds))
    print(f"one rank: {serial * 1e3:.0f} ms a step")
    for mode, seconds in zip(modes, others):
        print(f"two ranks, {mode}: x{serial / seconds:.2f}")


def bucket():
    ours, theirs = measure(bucket_seconds, "distnn", 2), measure(bucket_seconds, "mpi4py", 2, "--backend", "mpi")
    print(f"25 MiB bucket: {ours * 1e3:.2f} ms, mpi4py {theirs * 1e3:.2f} ms, x{theirs / ours:.1f}")


def memory():
    whole = measure(peak_mebibytes, "whole", 1)
    for ranks in (2, 4):
        shards = measure(peak_mebibytes, "shards", ranks)
        print(f"fully_shard on {ranks} ranks: {shards:.0f} of {whole:.0f} MiB, {shards / whole * ranks:.2f}/N")
    for schedule in ("1f1b", "gpipe"):
        few, many = (measure(peak_mebibytes, f"{schedule} {count}", 2) for count in (4, 16))
        print(f"{schedule}: {few:.0f} MiB with 4 micro-batches, {many:.0f} MiB with 16 of that size")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        dist.init_process_group()
        distnn.manual_seed(0)
        figure = globals()[sys.argv[2]](sys.argv[3])
        if dist.get_rank() == 0:
            print(figure)
    else:
        parts = {part.__name__: part for part in (scaling, bucket, memory)}
        for name in sys.argv[1:] or parts:
            parts.get(name, lambda: sys.exit(__doc__))()
