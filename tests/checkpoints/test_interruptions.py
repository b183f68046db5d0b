"""Jobs that are killed or pre-empted end as if they had not been."""

import re
import signal
import sys

import pytest

import checkpointed_run
from ranks import launch, run, write_script

SCRIPT = checkpointed_run.__file__
pytestmark = pytest.mark.xdist_group("interruptions")


def results(job):
    assert job.status == 0, job.text
    return sorted(re.findall(r"rank \d ends with \w+", job.text))


def steps(folder):
    return sorted(int(path.parent.name.removeprefix("step-")) for path in folder.glob("*/manifest.json"))


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    found = results(launch(SCRIPT, 2, arguments=[tmp_path_factory.mktemp("undisturbed")]))
    assert len(found) == 2
    return found


def test_a_job_killed_four_times_ends_bit_identical(undisturbed, tmp_path):
    job = launch(SCRIPT, 2, "--max-restarts", 4, arguments=[tmp_path, "kills"])
    assert results(job) == undisturbed
    assert len(re.findall("rank 0 starts from", job.text)) == 5 and "its save never ended" in job.text
    assert steps(tmp_path) == [8, 10, 12] and len(list(tmp_path.glob("*/*"))) == 9


def test_preemption_of_the_job_and_then_of_one_rank(undisturbed, tmp_path):
    for trouble, step in (("preempted", 5), ("one preempted", 7)):
        job = launch(SCRIPT, 2, arguments=[tmp_path, trouble])
        assert job.status == 143 and steps(tmp_path)[-1] == step and "stopping for SIGTERM" in job.text, job.text
    assert results(launch(SCRIPT, 2, arguments=[tmp_path])) == undisturbed


def test_after_a_failure_the_job_just_ends(tmp_path):
    job = launch(SCRIPT, 2, arguments=[tmp_path, "failure"])
    assert job.status == 1 and job.text.rstrip().endswith("a bad batch") and steps(tmp_path) == [2], job.text


def test_the_grace_period_ends_a_process_that_takes_no_step(tmp_path):
    job = run([sys.executable, SCRIPT, tmp_path, "stuck"])
    assert job.status == 143 and "still running 0.2 s after SIGTERM" in job.text and not steps(tmp_path)


def test_sigterm_is_ordinary_in_a_forked_child_and_after_close(tmp_path):
    script = f"""
        checkpoints = distnn.Checkpointer({str(tmp_path)!r})
        if not os.fork():
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        print("child", os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
        checkpoints.close()
        signal.raise_signal(signal.SIGTERM)
    """
    job = run([sys.executable, write_script(tmp_path, script)])
    assert job.status == -signal.SIGTERM and "child -15" in job.text
