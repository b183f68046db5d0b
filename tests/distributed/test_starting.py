"""The ways in which ranks find each other."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from distnn import distributed as dist
from distnn.distributed.environment import find_place, first_host
from ranks import LAUNCH, Job, assert_passed, free_port, launch, run, write_script

MPIEXEC = shutil.which("mpiexec", path=os.path.dirname(sys.executable))
ADD_UP = """
def add_up(*args, **kwargs):
    dist.init_process_group(*args, **kwargs)
    tensor = distnn.tensor([dist.get_rank() + 1])
    dist.all_reduce(tensor)
    assert distnn.default_generator.stream == dist.get_rank()
    print(f"sum {tensor.item()} by {dist.get_backend()}\\n", end="", flush=True)
    dist.destroy_process_group()
"""


def test_alone_it_is_a_group_of_one():
    with pytest.raises(ValueError, match="not been initialized"):
        dist.get_rank()
    with pytest.raises(ValueError, match="'nccl' is not available"):
        dist.init_process_group("nccl")
    dist.init_process_group("gloo")
    assert (dist.get_rank(), dist.get_world_size(), dist.get_backend()) == (0, 1, "zmq")
    dist.destroy_process_group()
    assert not dist.is_initialized() and dist.group.WORLD is None


def test_each_init_method_in_turn(tmp_path):
    port, meeting = free_port(), tmp_path / "meeting"
    body = f"""
rank = int(sys.argv[1])
if rank == 0:  # ranks meet whatever groups each has had before
    add_up()
add_up("gloo", "tcp://127.0.0.1:{port}", rank=rank, world_size=2)
add_up(init_method=f"file://{meeting}?rank={{rank}}&world_size=2")
os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="localhost", MASTER_PORT="{port}")
add_up(init_method="env://")
"""
    command = [sys.executable, write_script(tmp_path, ADD_UP + body)]
    with Job([*command, 0]) as first, Job([*command, 1]) as second:
        assert first.finish().text.count("sum 3") == second.finish().text.count("sum 3") == 3, first.text + second.text
    assert not meeting.exists()


def test_bare_mpiexec_with_either_back_end(tmp_path):
    job = run([MPIEXEC, "-n", 2, sys.executable, write_script(tmp_path, ADD_UP + "add_up()\nadd_up('gloo')")])
    assert job.status == 0 and job.text.count("sum 3 by mpi") == job.text.count("sum 3 by zmq") == 2, job.text


def test_a_size_that_disagrees_with_mpi_is_refused(tmp_path):
    job = launch(write_script(tmp_path, "dist.init_process_group('mpi')"), 2)
    assert job.status == 1 and re.search(r"rank \d of 2, but MPI makes it rank 0 of 1", job.text), job.text


@pytest.mark.parametrize("backend", ["zmq", "mpi"])
def test_two_jobs_at_once_do_not_meet(tmp_path, backend):
    body = """
os.environ["MASTER_PORT"] = "29500"
rank, value = int(os.environ["RANK"]), int(sys.argv[1])
open(f"{__file__}.{value}.{rank}", "w").close()
while len(os.listdir(os.path.dirname(__file__))) < 5:
    time.sleep(0.01)
dist.init_process_group()
dist.all_reduce(tensor := distnn.tensor(value))
assert tensor.item() == 2 * value
"""
    command = [*LAUNCH, "-n", 2, "--backend", backend, write_script(tmp_path, body)]
    with Job([*command, 1]) as first, Job([*command, 10]) as second:
        assert first.finish().status == second.finish().status == 0, first.text + second.text


def test_spawn(tmp_path):
    body = """
import distnn.multiprocessing as mp

def work(rank, ending):
    if not ending:
        return add_up()
    dist.init_process_group()
    if rank == 1:
        exec(ending)
    dist.barrier()

if __name__ == "__main__":
    mp.spawn(work, ("",), nprocs=2)
    context = mp.spawn(work, ("time.sleep(0.3); dist.barrier(); sys.exit()",), 2, join=False, start_method="fork")
    assert not context.join(0.01) and context.join()
    for ending in ("1 / 0", "os.kill(os.getpid(), 9)", "sys.exit(3)", "sys.exit()"):
        try:
            mp.spawn(work, (ending,), nprocs=3, start_method="fork")
        except mp.ProcessException as error:
            print(type(error).__name__, error.error_index, getattr(error, "exit_code", ""), str(error).splitlines()[-1])
        assert not mp.active_children()
"""
    job = run([sys.executable, write_script(tmp_path, ADD_UP + body)])
    expected = [
        "sum 3 by zmq\nsum 3 by zmq",
        "ProcessRaisedException 1  ZeroDivisionError: division by zero",
        "ProcessExitedException 1 -9 rank 1 was killed by SIGKILL.*",
        "ProcessExitedException 1 3 rank 1 exited with status 3",
        "ProcessExitedException 1 0 rank 1 called sys.exit",
    ]
    assert job.status == 0 and re.search("\n".join(expected), job.text), job.text


def test_open_mpi(monkeypatch):
    if not (mpiexec := shutil.which("mpiexec.openmpi")):
        pytest.skip("needs Debian's openmpi-bin")
    monkeypatch.setenv("DISTNN_MPIEXEC", f"{mpiexec} --allow-run-as-root --mca oob_tcp_if_include lo")
    monkeypatch.setenv("MPI4PY_LIBMPI", "libmpi.so.40")
    checks = Path(__file__).with_name("test_collectives.py")
    assert_passed(checks, "bad_arguments", 2, "mpi", hosts=(0, 1))  # the last check, so all the others too


SLURM_STEP = {"SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NODELIST": "n[07-08]", "SLURM_JOB_ID": "9"}
HYDRA = {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, (0, 1, "")),  # the batch script's own shell
        (SLURM_STEP, (3, 4, "srun")),
        (SLURM_STEP | {"PMI_RANK": "3", "PMI_SIZE": "4"}, (3, 4, "srun")),
        (SLURM_STEP | HYDRA, (1, 2, "mpiexec")),
        (SLURM_STEP | {"RANK": "7", "WORLD_SIZE": "8", "DISTNN_JOB": "x"}, (7, 8, "")),
        (HYDRA | {"WORLD_SIZE": "4"}, "WORLD_SIZE is 4, but mpiexec says that it is 2"),
        ({"WORLD_SIZE": "2"}, "rank is unknown"),
        ({"RANK": "1"}, "world size is unknown"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "rank 2 is not in a world of size 2"),
        ({"RANK": "one"}, "RANK must be a whole number"),
    ],
)
def test_reading_the_environment(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", variables)
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            find_place(None, -1, -1)
    else:
        place = find_place(None, -1, -1)
        assert (place.rank, place.size, place.starter) == expected


def test_slurm_node_lists():
    lists = ["solo", "a,b", "n[07-09,12]", "rack[1-2]-n[3,5],spare"]
    assert list(map(first_host, lists)) == ["solo", "a", "n07", "rack1-n3"]
