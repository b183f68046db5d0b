"""examples/gpt.py, run as users run it."""

import math
import re
import sys
from pathlib import Path

import pytest

from ranks import launch, run

EXAMPLE = Path(__file__).parents[1] / "examples" / "gpt.py"
SMALL = "--steps 60 --batch-size 7 --context 8 --layers 2 --heads 3 --width 48 --sample 20".split()
TEXT = "naïve foxes jump\nover lazy dogs\n" * 20
LOSS = r"loss (\d\.\d+)\n"

pytestmark = pytest.mark.xdist_group("gpt example")


def train_alone(path, content):
    path.write_bytes(content)
    return run([sys.executable, EXAMPLE, "--text", path, *SMALL])


def losses(job):
    assert job.status == 0, job.text
    return list(map(float, re.findall(LOSS, job.text)))


@pytest.fixture(scope="module")
def serial(tmp_path_factory):
    return train_alone(tmp_path_factory.mktemp("gpt") / "clean.txt", TEXT.encode())


def test_it_learns_and_samples(serial):
    by_frequency = -sum(math.log(TEXT.count(character) / len(TEXT)) for character in TEXT) / len(TEXT)
    assert losses(serial)[-1] < by_frequency - 1  # it must use the context
    assert len(re.split(LOSS, serial.text)[-1]) == len("n") + 20 + len("\n")


def test_a_byte_order_mark_and_crlf_change_nothing(serial, tmp_path):
    job = train_alone(tmp_path / "notepad.txt", TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert job.text == serial.text


@pytest.mark.parametrize("arrangement", ["--tensor 2 --shard", "--data 1 --pipeline 2 --tensor 2"])
def test_four_ranks_train_the_same_model(serial, tmp_path, arrangement):
    (path := tmp_path / "clean.txt").write_bytes(TEXT.encode())
    job = launch(EXAMPLE, 4, "--tag", "none", arguments=["--text", path, *SMALL, *arrangement.split()])
    assert losses(job) == pytest.approx(losses(serial), abs=2e-3)
    assert re.split(LOSS, job.text)[-1] == re.split(LOSS, serial.text)[-1]


@pytest.mark.parametrize(("content", "reason"), [(b"caf\xe9 au lait", "as UTF-8 text"), (b"short", "has 5 characters")])
def test_an_unusable_file_is_explained(tmp_path, content, reason):
    job = train_alone(tmp_path / "bad.txt", content)
    assert job.status == 1 and reason in job.text and "Traceback" not in job.text
