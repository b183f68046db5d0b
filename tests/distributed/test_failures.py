"""A broken job ends soon, and says why. Deadlines count from the moment of the fault, which the faulty rank prints."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from ranks import LAUNCH, Job, free_port, launch, run, write_script

MPIEXEC = shutil.which("mpiexec", path=os.path.dirname(sys.executable))
BACKENDS = pytest.mark.parametrize("backend", ["zmq", "mpi"])
SCRIPT = """
def fault():
    print("fault at", time.time(), flush=True)

dist.init_process_group()
rank, tensor = dist.get_rank(), distnn.zeros(3)
dist.all_reduce(tensor)
"""
ONE_FAILS = """
if rank == 1:
    time.sleep(0.2)
    fault()
    {}
dist.all_reduce(tensor)
print("got a result")
"""
ENDINGS = {
    "raises": ("raise KeyError('boom')", r"rank 1 failed:\nTraceback .*script.py.*\nKeyError: 'boom'"),
    "is killed": ("os.kill(os.getpid(), signal.SIGKILL)", r"rank 1 was killed by SIGKILL[^\n]*"),
    "exits": (
        "sys.exit()",
        r"rank 0 was waiting for rank 1 in all_reduce.*py:\d+: dist.all_reduce\(tensor\)\nrank 1 has exited",
    ),
}


def script(folder, body):
    return write_script(folder, SCRIPT + body)


def assert_ended(job, seconds, last_words):
    assert job.status != 0 and "got a result" not in job.text, job.text
    assert re.search(f"distnn: {last_words}\n$", job.text, re.DOTALL), job.text
    assert job.ended - max(map(float, re.findall(r"fault at (\S+)", job.text))) < seconds, job.text


@BACKENDS
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_rank_ends_while_others_wait(tmp_path, backend, ending):
    action, last_words = ENDINGS[ending]
    job = launch(script(tmp_path, ONE_FAILS.format(action)), 2, "--backend", backend)
    assert_ended(job, 2, last_words)
    assert job.text.count("Traceback") <= 1


def test_a_rank_exits_without_finalizing_mpi(tmp_path):
    job = launch(script(tmp_path, ONE_FAILS.format("os._exit(0)")), 2, "--backend", "mpi")
    assert_ended(job, 2, "rank 1 exited without finalizing MPI, as os._exit does")


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_rank_ends_under_bare_mpiexec(tmp_path, ending):
    job = run([MPIEXEC, "-n", 2, sys.executable, script(tmp_path, ONE_FAILS.format(ENDINGS[ending][0]))])
    assert job.status != 0 and "got a result" not in job.text
    assert job.ended - float(re.findall(r"fault at (\S+)", job.text)[0]) < 2
    if ending != "is killed":  # then mpiexec kills the others at once, and tells the story itself
        assert re.search(f"distnn: {ENDINGS[ending][1]}\n", job.text, re.DOTALL), job.text
    assert job.text.count("Traceback") <= 1


def test_a_rank_raises_before_joining_under_bare_mpiexec(tmp_path):
    path = write_script(tmp_path, "assert os.environ['PMI_RANK'] == '0'\ndist.init_process_group()")
    job = run([MPIEXEC, "-n", 2, sys.executable, path])
    assert job.status != 0 and re.search("rank 1 failed:.*AssertionError", job.text, re.DOTALL), job.text


def test_the_first_failure_wins_over_those_that_it_causes(tmp_path):
    body = """
try:
    if rank == 2:
        fault()
        raise KeyError("boom")
    dist.recv(tensor, rank + 1)
finally:
    dist.destroy_process_group()
    time.sleep(0.3 * (rank == 2))
"""
    job = launch(script(tmp_path, body), 3)
    assert_ended(job, 2, r"rank 2 failed:\nTraceback.*KeyError: 'boom'")
    assert job.text.count("Traceback") == 1


def test_ranks_started_by_hand_notice_a_killed_one(tmp_path):
    command = [sys.executable, script(tmp_path, ONE_FAILS.format(ENDINGS["is killed"][0]))]
    place = {"WORLD_SIZE": "2", "MASTER_ADDR": "localhost", "MASTER_PORT": str(free_port())}
    with Job(command, place | {"RANK": "0"}) as first, Job(command, place | {"RANK": "1"}) as second:
        first.finish()
        first.text = second.finish().text + first.text
    assert_ended(first, 2, "rank 0 was waiting for rank 1 .*\nrank 1 has died")


def test_a_rank_that_never_joins(tmp_path):
    body = "if os.environ['RANK'] == '0':\n    print('fault at', time.time())\n    dist.init_process_group()"
    job = launch(write_script(tmp_path, body), 2)
    assert_ended(job, 5, "rank 1 has exited, but rank 0 waits for it in init_process_group")


@BACKENDS
def test_a_busy_rank_is_not_named_but_a_stopped_one_is(tmp_path, backend):
    body = """
import ctypes
if rank == 1:
    ctypes.PyDLL(None).sleep(3)  # keeps the GIL
dist.barrier()
""" + ONE_FAILS.format("os.kill(os.getpid(), signal.SIGSTOP)")
    job = launch(script(tmp_path, body), 2, "--backend", backend, "--timeout", 1.5)
    assert_ended(job, 1.5 + 3, r".*rank 1 is stopped.* no sign of life for 1.5 s")
    assert job.ended - float(re.findall(r"fault at (\S+)", job.text)[0]) > 1.5


def test_heartbeats_alone_find_a_stopped_rank(tmp_path):
    path = script(tmp_path, ONE_FAILS.format("os.kill(os.getpid(), signal.SIGSTOP)"))
    job = run([MPIEXEC, "-n", 2, sys.executable, path], {"DISTNN_TIMEOUT": "1.5"})
    assert job.status != 0 and "rank 1 is stopped or frozen: it has given no sign of life for 1.5 s" in job.text


@BACKENDS
def test_both_in_recv(tmp_path, backend):
    job = launch(script(tmp_path, "fault()\ndist.recv(tensor, 1 - rank)"), 2, "--backend", backend)
    line = r"in recv of float32 \[3\], at \S+script.py:\d+: dist.recv\(tensor, 1 - rank\)"
    assert_ended(job, 10, f".*deadlock.*\n  rank 0 waits for rank 1 {line}\n  rank 1 waits for rank 0 {line}")


@BACKENDS
def test_groups_entered_in_opposite_order(tmp_path, backend):
    body = """
first, second = dist.new_group(), dist.new_group()
fault()
if rank == 0:
    dist.all_reduce(tensor, group=first)
else:
    dist.barrier(second, async_op=True).wait()
"""
    job = launch(script(tmp_path, body), 2, "--backend", backend)
    assert_ended(job, 10, r".*rank 0 waits for rank 1 in all_reduce.*group=first\)\n.*rank 0 in barrier.*\.wait\(\)")


def test_a_chain_of_waits_that_ends_at_a_busy_rank_is_no_deadlock(tmp_path):
    body = """
if rank == 0:
    dist.recv(tensor)  # from rank 1, which waits for this one, or from rank 2
    dist.send(tensor, 1)
elif rank == 1:
    dist.recv(tensor, 0)
else:
    work = dist.barrier(async_op=True)  # waits for both, while this rank goes on
    time.sleep(4)
    dist.send(tensor, 0)
if rank < 2:
    dist.barrier()
"""
    job = launch(script(tmp_path, body), 3)
    assert job.status == 0, job.text


@pytest.mark.parametrize("wait", ["dist.recv(tensor, 1)", "dist.all_reduce(tensor)"])
def test_a_signal_handler_can_leave_but_not_communicate_during_a_wait(tmp_path, wait):
    body = f"""
def handler(number, frame):
    try:
        {wait}
    except dist.DistError as error:
        print(error)
    dist.destroy_process_group()
    sys.exit("left")

if rank == 0:
    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    {wait}
time.sleep(600)
"""
    job = launch(script(tmp_path, body), 2)
    assert "In a signal handler, set a flag" in job.text and job.text.endswith("left\n"), job.text


@BACKENDS
def test_an_uncaught_disagreement_shows_both_sides(tmp_path, backend):
    body = "fault()\ndist.all_reduce(tensor[rank:])\nprint('got a result')"
    job = launch(script(tmp_path, body), 2, "--backend", backend)
    line = r"at \S+script.py:\d+: dist.all_reduce\(tensor\[rank:\]\)"
    assert_ended(job, 2, rf".*rank 0: all_reduce\(SUM\) of float32 \[3\], {line}\n.*rank 1: .* \[2\], {line}")


WITH_WORKERS = """
import multiprocessing
def stubborn_worker():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(600)
multiprocessing.get_context("fork").Process(target=stubborn_worker, daemon=True).start()
print("ready")
while True:
    time.sleep(0.1 * rank)
    dist.all_reduce(tensor)
"""


def inodes_of_sockets(pids):
    links = [os.readlink(path) for pid in pids for path in Path(f"/proc/{pid}/fd").iterdir() if path.is_symlink()]
    return {link[8:-1] for link in links if link.startswith("socket:")}


def table(name):
    return [line.split() for line in Path("/proc/net", name).read_text().splitlines()[1:]]


@BACKENDS
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_job_listens_on_no_outside_address_and_leaves_nothing(tmp_path, backend, number):
    (scratch := tmp_path / "scratch").mkdir()
    command = [*LAUNCH, "-n", 2, "--backend", backend, script(tmp_path, WITH_WORKERS)]
    with Job(command, {"TMPDIR": str(scratch)}) as job:
        job.wait_for("ready", 2)
        maps = "".join(Path(f"/proc/{pid}/maps").read_text() for pid in job.pids())
        sockets = inodes_of_sockets(job.pids())
        listeners = [row[1] for row in table("tcp") + table("tcp6") if row[9] in sockets and row[3] == "0A"]
        assert all(backend == "mpi" and address.startswith("0100007F:") for address in listeners), listeners
        os.killpg(job.process.pid, number)  # as a terminal does
        job.finish()
        deadline = time.monotonic() + 5
        # A dying process loses its environment, by which it is found, a moment before its sockets.
        while (job.pids() or sockets & {row[6] for row in table("unix")}) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not job.pids()
    assert not sockets & {row[6] for row in table("unix")}
    assert not [path for path in re.findall(r"/dev/shm/\S+", maps) if os.path.exists(path)]
    assert not list(scratch.iterdir())
    if number == signal.SIGINT:
        assert job.status == 130 and job.text.endswith("ready\ndistnn: the job was ended by SIGINT\n"), job.text


@BACKENDS
def test_a_small_dev_shm(tmp_path, backend):
    enter = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*enter, "true"], capture_output=True).returncode:
        pytest.skip("needs the privilege to make a mount namespace")
    body = """
for large in (distnn.empty(25_000_000), dist.shared_zeros(25_000_000)):
    dist.all_reduce(large.fill_(1))
    assert (large.numpy() == 2).all()
"""
    job = run([*enter, *LAUNCH, "-n", 2, "--backend", backend, script(tmp_path, body)])
    assert job.status == 0, job.text
