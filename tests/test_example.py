"""examples/train.py, run as users run it."""

import gzip
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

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


def test_idx_files_are_read_packed_or_not(tmp_path):
    """A class is one bright row. Downloading is tested with the data sets."""
    for prefix, count, pack, suffix in (("train", 600, gzip.compress, ".gz"), ("t10k", 50, bytes, "")):
        labels = np.arange(count, dtype=np.uint8) % 10
        images = np.broadcast_to(255 * np.eye(12, dtype=np.uint8)[labels, :, None], (count, 12, 12))
        for kind, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (tmp_path / f"{prefix}-{kind}-ubyte{suffix}").write_bytes(pack(header + array.tobytes()))
    done = run(sys.executable, EXAMPLE, "--dataset", "fashion-mnist", "--data", tmp_path, "--epochs", "8")
    assert accuracy(done) > 0.9
