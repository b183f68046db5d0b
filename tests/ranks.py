"""Run code on several ranks.

Starting a rank costs about a second, so put many checks in one job. In a test file:

    def check_sum():                       # runs on every rank, inside the default process group
        ...

    @pytest.mark.xdist_group("sums")
    @pytest.mark.parametrize("check", checks_in(__file__))
    def test_on_three_ranks(check):
        assert_passed(__file__, check, ranks=3)

One job runs all the file's `check_` functions, and each is then reported as a test of its own. The ranks import the
file, so it should not import PyTorch at the top. The mark keeps pytest-xdist's workers from each starting the job.
"""

import contextlib
import functools
import os
import re
import runpy
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

LAUNCH = [sys.executable, "-m", "distnn_launcher", "launch"]
PATIENCE = 120  # seconds; far more than any job needs, even with an empty compile cache
PREAMBLE = """\
import os, signal, sys, time
import distnn
from distnn import distributed as dist
"""


class Job:
    """A running command. Its output goes to a file, both streams in order. Use it in a `with`."""

    def __init__(self, command, environment=None, **options):
        self._file = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self._token = secrets.token_hex(8)
        environment = os.environ | {"DISTNN_TEST_JOB": self._token} | (environment or {})
        options = {"stdin": subprocess.DEVNULL, "stdout": self._file, "stderr": self._file} | options
        self.process = subprocess.Popen(list(map(str, command)), env=environment, start_new_session=True, **options)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for pid in self.pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.kill()
        self.process.wait()
        self._file.close()

    @property
    def output(self):
        """Without the notice of a cold compile cache, which comes in whichever test runs first."""
        text = Path(self._file.name).read_text(errors="replace")
        return re.sub(r".*distnn: compiling kernels.*\n", "", text)

    def wait_for(self, pattern, count=1):
        """The matches, once there are `count` of them."""
        deadline = time.monotonic() + PATIENCE
        while True:
            has_ended = self.process.poll() is not None
            if len(found := re.findall(pattern, self.output)) >= count:
                return found
            assert not has_ended and time.monotonic() < deadline, f"no {pattern!r} in:\n{self.output}"
            time.sleep(0.02)

    def finish(self):
        """Sets `status`, `text` and `ended`, the moment by `time.time()`."""
        try:
            self.status = self.process.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"the job hangs:\n{self.output}") from None
        self.ended, self.text = time.time(), self.output
        return self

    def pids(self):
        """The living processes that descend from the command, known by a variable that they inherit."""
        found = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if self._token.encode() in path.read_bytes():
                    found.append(int(path.parent.name))
        return found


def run(command, environment=None):
    with Job(command, environment) as job:
        return job.finish()


def write_script(folder, body, name="script.py"):
    """The body can use `os`, `signal`, `sys`, `time`, `distnn` and `dist`."""
    path = Path(folder, name)
    path.write_text(PREAMBLE + textwrap.dedent(body))
    return path


def launch(script, ranks=2, *options, arguments=(), environment=None):
    """The finished job."""
    return run([*LAUNCH, "-n", ranks, *options, script, *arguments], environment)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def checks_in(path):
    return re.findall(r"^def check_(\w+)\(", Path(path).read_text(), re.MULTILINE)


@functools.cache
def _run_checks(path, ranks, backend, hosts):
    environment = {"DISTNN_SECRET": "for tests", "DISTNN_ADDRESS": "127.0.0.1"}
    options = ("--backend", backend, "--tag", "none")
    return launch(__file__, ranks, *options, arguments=[path, *map(str, hosts)], environment=environment)


def assert_passed(path, check, ranks, backend="zmq", hosts=()):
    """`hosts` gives each rank a host number. Ranks of different hosts share no memory, and talk over loopback."""
    job = _run_checks(str(path), ranks, backend, tuple(hosts))
    assert job.text.count(f"passed {check}\n") == ranks and job.status == 0, job.text


def _serve(path, *hosts):
    from distnn import distributed as dist
    from distnn import manual_seed

    if hosts:
        os.environ["GROUP_RANK"] = hosts[int(os.environ["RANK"])]
    dist.init_process_group()
    functions = runpy.run_path(path)
    for name in checks_in(path):
        manual_seed(0)
        functions[f"check_{name}"]()
        dist.barrier()
        print(f"passed {name}")


if __name__ == "__main__":
    _serve(*sys.argv[1:])
