"""Image datasets, on small files that the tests write, and downloads from a local server."""

import concurrent.futures
import gzip
import hashlib
import http.server
import os
import pickle
import re
import sys
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import distnn
from distnn.utils.data import DataLoader, Subset, default_collate
from distnn.vision import datasets, transforms
from ranks import LAUNCH, run

EXAMPLE = Path(__file__).parents[1] / "examples" / "cifar.py"
IMAGES = np.random.default_rng(0).integers(256, size=(12, 5, 7), dtype=np.uint8)


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


def write_idx(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for part, count in (("train", 12), ("t10k", 4)):
        for kind, array in (("images-idx3", IMAGES[:count]), ("labels-idx1", np.arange(count, dtype=np.uint8) % 10)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (folder / f"{part}-{kind}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))
    return folder


def write_cifar(root, count=2):
    """An image of class k is noise in which channel k is bright."""
    folder, labels = root / "cifar-10-batches-py", [index % 3 for index in range(count)]
    folder.mkdir()
    for seed, name in enumerate([*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]):
        planes = np.random.default_rng(seed).integers(128, size=(count, 3, 1024), dtype=np.uint8)
        planes[range(count), labels] += 128
        (folder / name).write_bytes(pickle.dumps({b"data": planes.reshape(count, -1), b"labels": labels}))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": ["red", "green", "blue"]}, 2))
    return folder


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `server.folder`, and stands in for every dataset's addresses. `server.asked` lists the requests."""
    folder, asked = write_idx(tmp_path / "served"), []
    with tarfile.open(archive := folder / "cifar.tar.gz", "w:gz") as members:
        members.add(write_cifar(folder), "cifar-10-batches-py")
        members.add(folder / "t10k-labels-idx1-ubyte.gz", "unrelated")

    class Handler(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=folder)

        def log_request(self, code):
            asked.append(self.path)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        url = f"http://127.0.0.1:{running.server_port}/"
        monkeypatch.setattr(datasets.MNIST, "mirrors", [f"{url}gone/", url])
        monkeypatch.setattr(datasets.MNIST, "resources", [(n, md5(folder / n)) for n, _ in datasets.MNIST.resources])
        monkeypatch.setattr(datasets.CIFAR10, "url", url + archive.name)
        monkeypatch.setattr(datasets.CIFAR10, "tgz_md5", md5(archive))
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        running.folder, running.asked = folder, asked
        yield running
        running.shutdown()


def test_mnist_is_downloaded_once_from_the_first_mirror_that_has_it(tmp_path, server, capsys):
    with concurrent.futures.ThreadPoolExecutor() as ranks:
        loaded = list(ranks.map(lambda _: datasets.MNIST(tmp_path / "my data", download=True), range(3)))
    test = datasets.MNIST(tmp_path / "my data", train=False, download=True)
    assert len(server.asked) == len(set(server.asked)) == 8 and "100%" in capsys.readouterr().err
    assert all(np.array_equal(dataset.data, IMAGES) for dataset in loaded)
    assert (tmp_path / "my data/MNIST/raw/train-images-idx3-ubyte").is_file()
    image, target = test[3]
    assert (len(test), image.mode, target, type(target)) == (4, "L", 3, int) and np.array_equal(image, IMAGES[3])


def test_cifar_is_downloaded_and_only_its_own_files_are_unpacked(tmp_path, server):
    train, test = (datasets.CIFAR10(str(tmp_path / "data"), train, download=True) for train in (True, False))
    assert server.asked == ["/cifar.tar.gz"] and not (tmp_path / "data/unrelated").exists()
    assert (train.data.shape, train.targets, test.class_to_idx["blue"]) == ((10, 32, 32, 3), [0, 1] * 5, 2)
    assert (np.asarray(test[1][0]) >= 128).all((0, 1)).tolist() == [False, True, False]


def test_a_wrong_checksum_is_named_and_nothing_is_kept(tmp_path, server):
    (server.folder / "cifar.tar.gz").write_bytes(b"<html>")
    with pytest.raises(RuntimeError, match=r"cifar\.tar\.gz: its MD5 checksum is"):
        datasets.CIFAR10(tmp_path / "data", download=True)
    assert not [path for path in (tmp_path / "data").rglob("*") if path.is_file() and path.suffix != ".lock"]


def test_cifar100(tmp_path):
    (folder := tmp_path / "cifar-100-python").mkdir()
    (folder / "meta").write_bytes(pickle.dumps({"fine_label_names": ["apple", "bear"]}))
    (folder / "test").write_bytes(pickle.dumps({"data": np.zeros((1, 3072), np.uint8), "fine_labels": [1]}))
    dataset = datasets.CIFAR100(tmp_path, train=False)
    assert dataset.classes[dataset[0][1]] == "bear"


def test_missing_and_damaged_files_are_named(tmp_path):
    with pytest.raises(RuntimeError, match=r"no .*train-images-idx3-ubyte\. You can use download=True"):
        datasets.FashionMNIST(tmp_path)
    damaged = write_idx(tmp_path / "FashionMNIST/raw") / "train-images-idx3-ubyte.gz"
    damaged.write_bytes(damaged.read_bytes()[:-30])
    with pytest.raises(RuntimeError, match=r"train-images-idx3-ubyte\.gz is not a whole IDX file"):
        datasets.FashionMNIST(tmp_path)

    class Runs:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (write_cifar(tmp_path) / "data_batch_2").write_bytes(pickle.dumps(Runs()))
    with pytest.raises(pickle.UnpicklingError, match="mkdir"):
        datasets.CIFAR10(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def pictures(tmp_path):
    image = Image.fromarray(IMAGES[:3].transpose(1, 2, 0))
    for name, mode in {
        "b/1.PNG": "RGBA",
        "b/deep/0.png": "P",
        "b/2.JPEG": "L",
        "a/x.png": "LA",
        "a/y.bmp": "1",
    }.items():
        (path := tmp_path / "pictures" / name).parent.mkdir(parents=True, exist_ok=True)
        image.convert(mode).save(path, **({"transparency": b"\0\x80"} if mode == "P" else {}))
    for stray in ("notes.txt", "a/Thumbs.db", "a/._x.png", ".ipynb_checkpoints/z.png"):
        (path := tmp_path / "pictures" / stray).parent.mkdir(exist_ok=True)
        path.write_text("no image")
    return tmp_path / "pictures"


@pytest.mark.filterwarnings("error")
def test_image_folder_reads_every_mode_and_passes_over_stray_files(pictures):
    dataset = datasets.ImageFolder(pictures)
    assert [Path(path).name for path, _ in dataset.imgs] == ["x.png", "y.bmp", "1.PNG", "2.JPEG", "0.png"]
    assert (dataset.classes, dataset.targets) == (["a", "b"], [0, 0, 1, 1, 1])
    assert {(image.mode, image.size) for image, _ in dataset} == {("RGB", (7, 5))}


def test_image_folder_names_what_is_wrong(pictures):
    with pytest.raises(FileNotFoundError, match="class folder"):
        datasets.ImageFolder(pictures / "a")
    (pictures / "c").mkdir()
    with pytest.raises(FileNotFoundError, match="class c"):
        datasets.ImageFolder(pictures)
    Image.new("RGB", (9, 9)).save(pictures / "c/large.png")
    with pytest.raises(RuntimeError, match=r"equal size.*\(9, 9, 3\)"):
        next(iter(DataLoader(datasets.ImageFolder(pictures, transforms.ToTensor()), 6)))
    (pictures / "b/1.PNG").write_bytes((pictures / "b/1.PNG").read_bytes()[:70])
    with pytest.raises(OSError, match=r"1\.PNG"):
        datasets.ImageFolder(pictures)[2]


@pytest.mark.parametrize(
    "transform",
    [
        transforms.ToTensor(),
        transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.3, 0.7)]),
        transforms.Compose([transforms.RandomCrop(4, 1), transforms.ToTensor(), transforms.Normalize([0.1], [2])]),
        transforms.Compose([transforms.ToTensor(), transforms.RandomHorizontalFlip()]),
    ],
)
def test_a_batch_is_exactly_its_samples(tmp_path, pictures, transform):
    write_idx(tmp_path / "MNIST/raw")
    write_cifar(tmp_path)
    options = {"transform": transform, "target_transform": lambda target: target + distnn.rand(())}
    for kind, root in ((datasets.MNIST, tmp_path), (datasets.CIFAR10, tmp_path), (datasets.ImageFolder, pictures)):
        dataset, batches = Subset(kind(root, **options), distnn.tensor([4, 0, 2])), []
        for collate in (default_collate, lambda samples: default_collate(samples)):
            distnn.manual_seed(1)
            batches.append(next(iter(DataLoader(dataset, 3, collate_fn=collate))))
        assert all(distnn.equal(*pair) and pair[0].is_contiguous() for pair in zip(*batches))


def test_fake_data_depends_only_on_the_index():
    state = distnn.get_rng_state()
    image, target = datasets.FakeData(5, (3, 4, 6), 1000, random_offset=2)[1]
    torch.manual_seed(3)
    assert np.array_equal(image, torch.randn(3, 4, 6).mul(255).long().byte().permute(1, 2, 0))
    assert target == torch.randint(1000, (1,)).item() and distnn.equal(state, distnn.get_rng_state())


@pytest.mark.parametrize(
    ("starter", "workers"), [([sys.executable], 0), ([*LAUNCH, "-n", 2], 1)], ids=["alone", "two ranks"]
)
def test_the_example_learns_and_logs(tmp_path, starter, workers):
    write_cifar(tmp_path, 13)  # with the files there, nothing is downloaded
    options = ["--epochs", 12, "--batch-size", 16, "--width", 4, "--workers", workers]
    job = run([*starter, EXAMPLE, "--data", tmp_path, "--logdir", tmp_path / "runs", *options])
    assert job.status == 0, job.text
    events = EventAccumulator(str(tmp_path / "runs")).Reload()
    scores = [event.value for event in events.Scalars("test/accuracy")]
    assert scores == pytest.approx(list(map(float, re.findall(r"accuracy (\S+)", job.text))), abs=1e-3)
    assert scores[-1] == 1 and events.Images("train/samples") and events.Histograms("classifier/weight")
