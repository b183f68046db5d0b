"""Several hosts: on loopback, and where there is the privilege, as network namespaces."""

import json
import os
import re
import shlex
import shutil
import socket
import sys
import time
from pathlib import Path

import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

from distnn.distributed import sockets
from distnn.distributed.errors import DistError
from ranks import LAUNCH, Job, free_port, run, write_script

CLUSTER = Path(__file__).parents[2] / "cluster"
SETTING = {"DISTNN_SECRET": "for tests", "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}:/usr/sbin"}
ADD_UP = """
import socket
dist.init_process_group()
dist.all_reduce(tensor := distnn.ones(300_000))
print(f"sum {tensor[-1].item():.0f} on {socket.gethostname()}\\n", end="", flush=True)
"""


@pytest.fixture
def namespaces():
    """The start of a command that runs among two hosts."""
    command = [CLUSTER / "namespace_hosts.sh", 2]
    if not shutil.which("ip", path=SETTING["PATH"]) or run([*command, "true"], SETTING).status:
        pytest.skip("needs iproute2, and the privilege to make network namespaces")
    return command


def sums(text):
    return sorted(re.findall(r"sum (\d+) on (\w+)", text))


@pytest.mark.parametrize("backend", ["zmq", "mpi"])
def test_a_cut_link_is_named(tmp_path, namespaces, backend):
    path = write_script(tmp_path, ADD_UP + "while True:\n    dist.all_reduce(tensor.fill_(1))")
    options = ["--backend", backend, "--hosts", "host0,host1", "--timeout", 2]
    over_the_link = {"UCX_TLS": "tcp,self", "FI_PROVIDER": "tcp"}  # or MPICH finds that the hosts share memory
    with Job([*namespaces, *LAUNCH, *options, path], SETTING | over_the_link) as job:
        job.wait_for("sum", 2)
        enter = ["nsenter", f"--net=/proc/{job.process.pid}/ns/net"]
        assert run([*enter, "ip", "link", "set", "host1", "down"], SETTING).status == 0
        cut = time.time()
        job.finish()
    assert sums(job.text) == [("2", "host0"), ("2", "host1")]
    assert job.status != 0 and 1.5 < job.ended - cut < 2 + 4
    assert re.search(r"rank \d on \S+ has died, or the link to it is cut .* no sign of life for 2 s\n$", job.text), (
        job.text
    )


def test_each_hosts_launcher_shows_the_first_failure_and_restarts(tmp_path, namespaces):
    body = "if os.environ['TORCHELASTIC_RESTART_COUNT'] == '0':\n    assert dist.get_rank() == 0\n    dist.barrier()"
    launch = [*LAUNCH, "--nnodes=2", "--master-addr=host0", "--max-restarts=1"]
    path, logs = write_script(tmp_path, ADD_UP + body), [tmp_path / f"log{node}" for node in range(2)]
    first, second = (
        f"$ON_HOST host{node} {shlex.join([*launch, f'--node-rank={node}', str(path)])} >{logs[node]} 2>&1"
        for node in range(2)
    )
    job = run([*namespaces, "sh", "-c", f"{first} & {second} && wait $!"], SETTING)
    for node, text in enumerate(log.read_text() for log in logs):
        assert re.search(r"rank 1 failed:\nTraceback.*AssertionError\ndistnn: restarting", text, re.DOTALL), text
        assert sums(text) == [("2", f"host{node}")] * 2
    assert job.status == 0


def test_the_mpiexec_template(tmp_path, namespaces):
    job = run([*namespaces, CLUSTER / "mpiexec.sh", "host0:2,host1:1", write_script(tmp_path, ADD_UP)], SETTING)
    assert job.status == 0 and sums(job.text) == [("3", "host0"), ("3", "host0"), ("3", "host1")], job.text


def test_the_slurm_templates(tmp_path, namespaces):
    if not shutil.which("slurmctld", path=SETTING["PATH"]):
        pytest.skip("needs Debian's slurm-wlm")
    path = write_script(tmp_path, ADD_UP)
    direct = f"sbatch --output direct.log {CLUSTER}/train.sbatch {path}"
    launched = f"RANKS_PER_NODE=1 sbatch --output launched.log {CLUSTER}/launch.sbatch {path}"
    commands = f"{direct} && {launched} && while squeue --noheader | grep -q .; do sleep 0.2; done"
    with Job([CLUSTER / "local_slurm.sh", "sh", "-c", commands], SETTING, cwd=tmp_path) as job:
        assert job.finish().status == 0, job.text
    assert sums((tmp_path / "direct.log").read_text()) == [("4", "host0")] * 2 + [("4", "host1")] * 2
    assert sums((tmp_path / "launched.log").read_text()) == [("2", "host0"), ("2", "host1")]


def knock(port, kind, frames, server_key, own_keys):
    """Send `frames` to a port on loopback. Returns whether the handshake succeeded."""
    with zmq.Context() as context, context.socket(kind) as client:
        client.linger, client.curve_serverkey = 500, server_key
        client.curve_publickey, client.curve_secretkey = own_keys
        failures = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_DISCONNECTED
        with client.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | failures) as events:
            client.connect(f"tcp://127.0.0.1:{port}")
            assert events.poll(120_000)
            is_admitted = recv_monitor_message(events)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED
            client.disable_monitor()
        for message in frames if is_admitted else ():
            client.send_multipart(message)
    return is_admitted


def test_wrong_keys_and_malformed_frames_are_refused_and_the_job_goes_on(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTNN_SECRET", SETTING["DISTNN_SECRET"])
    keys, port, go = sockets.key_pair(), free_port(), tmp_path / "go"
    body = f"""
print(dist.group.WORLD.team.mailbox.transport.endpoints)
while not os.path.exists({str(go)!r}):
    time.sleep(0.02)
dist.all_reduce(tensor)
assert (tensor.numpy() == 4).all()
"""
    path = write_script(tmp_path, ADD_UP + body)
    options = [*LAUNCH, "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]

    def offer_bad_input(port, kind, frames):
        assert not knock(port, kind, frames, keys[0], zmq.curve_keypair())
        assert knock(port, kind, frames, keys[0], keys)
        with socket.create_connection(("127.0.0.1", port)) as plain:
            plain.sendall(b"GET / HTTP/1.0\r\n\r\n")

    with Job([*options, "--node-rank=0", path], SETTING) as first:
        stranger = run([*options, "--node-rank=1", path], {"DISTNN_SECRET": "another"})
        assert stranger.status == 1 and "refused this process's key" in stranger.text, stranger.text
        offer_bad_input(port, zmq.DEALER, [[b"\xff"], [b"[1]"], [b"a", b"b"], [json.dumps([1, 3, {}]).encode()]])
        first.wait_for("refused a peer", 4)
        with Job([*options, "--node-rank=1", path], SETTING) as second:
            (data_port,) = second.wait_for(r"tcp://127.0.0.1:(\d+)")
            offer_bad_input(int(data_port), zmq.PUSH, [[b""], [b"\x7f" * 40, b"x"], [b"\1" + b"\0" * 7 + b"\x7f" * 24]])
            go.touch()
            assert first.finish().status == second.finish().status == 0, first.text + second.text


def test_the_key_file_is_private(tmp_path, monkeypatch):
    monkeypatch.delenv("DISTNN_SECRET", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    keys = sockets.key_pair()
    (path,) = (tmp_path / ".distnn").iterdir()
    assert sockets.key_pair() == keys and path.stat().st_mode & 0o777 == 0o600
    path.chmod(0o644)
    with pytest.raises(DistError, match="chmod 600"):
        sockets.key_pair()
