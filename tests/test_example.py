"""examples/train.py, run as users run it."""

import functools
import gzip
import http.server
import re
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

EXAMPLE = Path(__file__).parents[1] / "examples" / "train.py"
DISTNN = Path(sys.executable).with_name("distnn")


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


def accuracy(done):
    assert done.returncode == 0, done.stderr
    return float(re.fullmatch(r"test accuracy (\d\.\d{3})", done.stdout.splitlines()[-1])[1])


def test_four_ranks_learn_the_digits():
    assert accuracy(run(DISTNN, "launch", "-n", "4", EXAMPLE)) >= 0.97


def test_four_ranks_reach_the_weights_of_one_process(tmp_path):
    script = tmp_path / "keep_weights.py"
    script.write_text(f"""
import runpy, sys
import numpy as np
import distnn
from distnn import distributed as dist

example = runpy.run_path({str(EXAMPLE)!r})
dist.init_process_group()
distnn.manual_seed(dist.get_rank())  # the wrapper must make the replicas equal
data = example["as_dataset"](*[part[:258] for part in example["load_digits"]()[0]])  # the last batch holds 2
loader = example["DistributedLoader"](data, 64, shuffle=True)
model = example["DistributedDataParallel"](example["network"](8, dropout=0), loader=loader)
optimizer = distnn.optim.SGD(model.parameters(), lr=0.2)  # Adam would hide a wrong scale
for epoch in range(3):
    for images, labels in loader:
        optimizer.zero_grad()
        distnn.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
weights = np.concatenate([parameter.detach().numpy().ravel() for parameter in model.parameters()])
np.save(f"{{sys.argv[1]}}-{{dist.get_rank()}}", weights)
""")
    for command in (
        [sys.executable, script, tmp_path / "one"],
        [DISTNN, "launch", "-n", "4", script, tmp_path / "four"],
    ):
        done = run(*command)
        assert done.returncode == 0, done.stderr
    first, *others = (np.load(tmp_path / f"four-{rank}.npy") for rank in range(4))
    assert all(np.array_equal(first, other) for other in others)
    np.testing.assert_allclose(first, np.load(tmp_path / "one-0.npy"), rtol=0, atol=2e-6)


@pytest.fixture
def mirror(tmp_path):
    """A local server of IDX files in which a class is one bright row."""
    folder = tmp_path / "mirror"
    folder.mkdir()
    for prefix, count in (("train", 600), ("t10k", 50)):
        labels = np.arange(count, dtype=np.uint8) % 10
        images = np.broadcast_to(255 * np.eye(12, dtype=np.uint8)[labels, :, None], (count, 12, 12))
        for kind, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (folder / f"{prefix}-{kind}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield folder, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_missing_idx_files_are_downloaded_and_unpacked_ones_are_read(tmp_path, mirror):
    (source, url), data = mirror, tmp_path / "my data"
    data.mkdir()
    (data / "t10k-labels-idx1-ubyte").write_bytes(gzip.decompress((source / "t10k-labels-idx1-ubyte.gz").read_bytes()))
    done = run(sys.executable, EXAMPLE, "--dataset", "fashion-mnist", "--data", data, "--mirror", url, "--epochs", "8")
    assert accuracy(done) > 0.9 and done.stdout.count("downloading") == 3


def test_a_truncated_download_is_named_and_not_kept(tmp_path, mirror):
    (source, url), data = mirror, tmp_path / "data"
    damaged = source / "train-images-idx3-ubyte.gz"
    damaged.write_bytes(damaged.read_bytes()[:-30])
    done = run(sys.executable, EXAMPLE, "--dataset", "fashion-mnist", "--data", data, "--mirror", url)
    assert done.returncode and "train-images-idx3-ubyte.gz is not a whole IDX file" in done.stderr
    assert not list(data.glob("*"))
