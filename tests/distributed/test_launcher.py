"""`distnn launch` as a supervisor of any script. These ranks do not import distnn, and so start quickly."""

import fcntl
import json
import os
import re
import signal
import struct
import subprocess
import sys
import termios
import textwrap
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from distnn_launcher.cli import main
from distnn_launcher.cores import usable_cores
from distnn_launcher.hosts import parse_hosts
from distnn_launcher.verdict import Verdict
from ranks import LAUNCH, Job, launch, run

BACKENDS = pytest.mark.parametrize("backend", ["zmq", "mpi"])


@pytest.fixture
def script(tmp_path):
    def write(body):
        path = tmp_path / "plain.py"
        path.write_text("import json, os, signal, sys, time\nrank = int(os.environ['RANK'])\n" + textwrap.dedent(body))
        return path

    return write


@BACKENDS
def test_variables_and_arguments(script, backend, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    path = script("print(json.dumps(dict(os.environ, ARGUMENTS=sys.argv[1:])))")
    arguments = ["-n", "5", "--help", "two words", "", ":", "echo", "$HOME"]
    job = launch(path, 3, "--backend", backend, "--tag", "none", arguments=arguments)
    seen = sorted(map(json.loads, job.text.splitlines()), key=lambda variables: variables["RANK"])
    assert [(each["RANK"], each["LOCAL_RANK"]) for each in seen] == [(str(rank),) * 2 for rank in range(3)]
    common = {"WORLD_SIZE": "3", "LOCAL_WORLD_SIZE": "3", "GROUP_RANK": "0", "MASTER_ADDR": "127.0.0.1"}
    assert all(each == each | common | {"ARGUMENTS": arguments} for each in seen)
    assert len({each["MASTER_PORT"] for each in seen}) == 1
    assert sum(int(each["OMP_NUM_THREADS"]) for each in seen) == max(3, usable_cores())


def test_a_module_with_torchruns_spelling(script):
    folder = script("print('rank', rank, __name__)").parent
    with Job([*LAUNCH, "--standalone", "--nproc_per_node=2", "--tag=all", "-m", "plain"], cwd=folder) as job:
        assert sorted(job.finish().text.splitlines()) == ["[rank 0] rank 0 __main__", "[rank 1] rank 1 __main__"]


@BACKENDS
def test_lines_stay_whole_and_the_last_ones_are_kept(script, tmp_path, backend):
    path = script("""
        for number in range(200):
            for _ in range(7):
                os.write(1, b"%d" % rank * 100)
            os.write(1, b" %d\\n" % number)
        os.write(2, b"unfinished \\xff")
        os._exit(0)
    """)
    job = launch(path, 3, "--backend", backend, "--log-dir", tmp_path / "logs")
    assert job.status == 0
    for rank in range(3):
        tag, lines = f"[rank {rank}] " if rank else "", [f"{str(rank) * 700} {number}" for number in range(200)]
        lines.append("unfinished \ufffd")
        assert [line for line in job.text.splitlines() if line.startswith(tag or ("0", "u"))] == [
            tag + x for x in lines
        ]
        assert (tmp_path / f"logs/rank{rank}.log").read_text(errors="replace").splitlines() == lines


@BACKENDS
def test_rank_zero_has_the_terminal_for_its_progress_bar(script, tmp_path, backend):
    path = script(f"""
        def wait_for(name):
            while not os.path.exists({str(tmp_path)!r} + "/" + name):
                time.sleep(0.01)
        if rank == 0:
            print(f"\\rbar {{os.get_terminal_size(2).columns}}", end="", file=sys.stderr)
        else:
            wait_for("shown")
            print("news")
        wait_for("redrawn")
    """)
    screen, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 93, 0, 0))
    with Job([*LAUNCH, "-n", 2, "--backend", backend, path], stdout=terminal, stderr=terminal) as job:
        os.close(terminal)
        shown = b""
        for count, name in enumerate(["shown", "redrawn"], 1):
            while shown.count(b"bar 93") < count:
                shown += os.read(screen, 1000)
            (tmp_path / name).touch()
        assert job.finish().status == 0
    os.close(screen)
    assert shown.startswith(b"\rbar 93\r\x1b[K[rank 1] news\r\n\rbar 93")


def test_a_progress_bar_moves_in_a_log_too(script, tmp_path):
    path = script(f"""
        print("\\rbar 1" * (rank == 0), end="", file=sys.stderr)
        while not os.path.exists({str(tmp_path / "shown")!r}):
            time.sleep(0.01)
        print("news\\n" * rank, end="")
    """)
    with Job([*LAUNCH, "-n", 2, path]) as job:
        job.wait_for("bar 1")
        (tmp_path / "shown").touch()
        assert job.finish().text.endswith("bar 1\n[rank 1] news\n")


def test_only_rank_zero_reads_the_input(script):
    command = [*LAUNCH, "-n", "2", script("print(repr(sys.stdin.read()))")]
    output = subprocess.run(command, input="typed", capture_output=True, text=True).stdout
    assert sorted(output.splitlines()) == ["'typed'", "[rank 1] ''"]


@BACKENDS
@pytest.mark.parametrize(
    ("action", "status", "last_words"),
    [
        ("1 / 0", 1, "exited with status 1:\nTraceback.*ZeroDivisionError: division by zero"),
        ("sys.exit('no such data')", 1, "exited with status 1:\nno such data"),
        ("os._exit(7)", 7, "exited with status 7"),
        ("import ctypes; ctypes.string_at(0)", 139, "was killed by SIGSEGV:\nFatal Python error.*plain.py.*"),
    ],
)
def test_the_failure_is_printed_last(script, backend, action, status, last_words):
    path = script(f"""
        import resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if rank == 1:
            print("fault at", time.time())
            {action}
        while True:
            print("chatter", file=sys.stderr)
            time.sleep(0.05)
    """)
    with Job([*LAUNCH, "-n", 2, "--backend", backend, path]) as job:
        job.finish()
    assert job.status == status and re.search(f"distnn: rank 1 {last_words}\n$", job.text, re.DOTALL), job.text
    assert job.ended - float(re.findall(r"fault at (\S+)", job.text)[0]) < 2


def test_an_exit_is_a_failure_only_while_another_rank_waits_to_join():
    verdict = Verdict()
    for event in ("joining", "joined"):
        verdict.take_note(0, {"event": event, "backend": "zmq"})
    verdict.take_exit(1, 0)  # it had redirected its standard error, and its notes with it
    assert not verdict.failures
    verdict.take_note(0, {"event": "joining"})
    assert verdict.cause().text == "rank 1 has exited, but rank 0 waits for it in init_process_group"


@BACKENDS
def test_restarts(script, backend):
    path = script("sys.exit(rank and 2 - int(os.environ['TORCHELASTIC_RESTART_COUNT']))")
    job = launch(path, 2, "--backend", backend, "--max-restarts", 3)
    assert job.status == 0 and re.findall(r"restarting the job \((\d)", job.text) == ["1", "2"]
    assert launch(path, 2, "--backend", backend, "--max-restarts", 1).status == 1


@BACKENDS
def test_signals_are_forwarded_and_handlers_get_time(script, backend):
    path = script("""
        import subprocess
        child = subprocess.Popen(["sleep", "600"])
        signal.signal(signal.SIGUSR1, lambda *_: (time.sleep(0.05), print("got USR1", child.poll())))
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1.3), print("saved"), sys.exit()))
        print("ready")
        time.sleep(600)
    """)
    with Job([*LAUNCH, "-n", 2, "--backend", backend, "--max-restarts", 1, path]) as job:
        job.wait_for("ready", 2)
        job.process.send_signal(signal.SIGUSR1)
        assert job.wait_for(r"got USR1 (\S+)", 2) == ["None"] * 2
        job.process.terminate()
        assert job.finish().status == 143 and job.text.count("saved") == job.text.count("ready") == 2, job.text


def test_suspending_the_job_is_no_failure_and_a_second_interrupt_kills(script):
    path = script("signal.signal(signal.SIGINT, lambda *_: print('deaf'))\nprint('pid', os.getpid())\ntime.sleep(600)")
    with Job([*LAUNCH, "--timeout", 0.2, path]) as job:
        (pid,) = job.wait_for(r"pid (\d+)")
        job.process.send_signal(signal.SIGTSTP)
        os.waitpid(job.process.pid, os.WUNTRACED)
        time.sleep(0.5)
        assert "(stopped)" in Path(f"/proc/{pid}/status").read_text()
        job.process.send_signal(signal.SIGCONT)
        job.process.send_signal(signal.SIGINT)
        job.wait_for("deaf")
        job.process.send_signal(signal.SIGINT)
        start = time.time()
        assert job.finish().status == 130 and job.ended - start < 3 and not job.pids()


def test_a_closed_output_ends_the_job(script):
    with Job([*LAUNCH, script("while True: print('y')")], stdout=subprocess.PIPE) as job:
        assert job.process.stdout.readline() == b"y\n"
        job.process.stdout.close()
        assert job.finish().status != 0 and not job.pids()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.py", "there is no file absent.py"),
        ("-n 0 -m x", "0 is not in the range"),
        ("--timeout 0 -m x", "--timeout"),
        ("--nnodes 2 --node-rank 0 -m x", "needs --node-rank, and --master-addr"),
        ("--nnodes 2 --node-rank 2 --master-addr localhost -m x", "less than --nnodes"),
        ("--nnodes 2 --backend mpi -m x", "use --hosts without --nnodes"),
        ("--hosts localhost:none -m x", "'localhost:none' is not HOST"),
        ("--hosts no/such/file -m x", "there is no host file"),
        ("--log-dir /dev/null/logs -m x", "--log-dir"),
    ],
)
def test_bad_options(arguments, message):
    result = CliRunner().invoke(main, ["launch", *arguments.split()])
    assert result.exit_code == 2 and message in result.output


@pytest.mark.parametrize(
    "content",
    [
        "a:2\nb.example:3\n",
        "\ufeffa slots=2\r\n\r\n# spare\r\nb.example\tslots = 3 max_slots=8  # big\r\n",
        "a\na\nb.example\nb.example\nb.example",
        " a : 2 , b.example:3,",
    ],
)
def test_host_files(tmp_path, content):
    (path := tmp_path / "hosts").write_bytes(content.encode())
    assert parse_hosts(str(path), 1) == {"a": 2, "b.example": 3}


def test_host_lists_and_bad_host_files(tmp_path):
    assert parse_hosts("a,b:1", 4) == {"a": 4, "b": 1}
    for content, message in [("a\nb 4\n", "line 2 of .*'b 4'"), ("a:0", "positive"), ("# none", "names no host")]:
        (path := tmp_path / "hosts").write_text(content)
        with pytest.raises(ValueError, match=message):
            parse_hosts(str(path), 1)


def test_doctor():
    job = run([sys.executable, "-m", "distnn_launcher", "doctor"])
    assert job.status == 0 and job.text.count("works, through shared memory") == 2, job.text
    assert all(re.search(f"^{topic} ", job.text, re.MULTILINE) for topic in ("CPU", "threads", "GPUs", "cache", "MPI"))
