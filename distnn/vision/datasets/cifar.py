"""The CIFAR datasets of small colour images (Krizhevsky)."""

import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from distnn.serialization import load_pickle
from distnn.vision.datasets.download import download, unpack
from distnn.vision.datasets.vision import PublishedImages


def _text(value: Any) -> Any:
    return value.decode("latin1") if isinstance(value, bytes) else value


def _fields(path: Path, *names: str) -> list[Any]:
    """Entries of a pickled dict. Reading it runs no code."""
    content = load_pickle(path, encoding="latin1")
    entries = {_text(key): value for key, value in content.items()} if isinstance(content, dict) else {}
    if not entries.keys() >= set(names):
        raise RuntimeError(f"{path} is not a CIFAR file: it should hold {list(names)}, but holds {list(entries)}")
    return [entries[name] for name in names]


class CIFAR10(PublishedImages):
    """Ten classes, in `root/cifar-10-batches-py`. `data` is an array (count, 32, 32, 3), and `targets` a list."""

    base_folder, filename = "cifar-10-batches-py", "cifar-10-python.tar.gz"
    url, tgz_md5 = f"https://www.cs.toronto.edu/~kriz/{filename}", "c58f30108f718f92721af3b95e74349a"
    _train_files: Sequence[str] = tuple(f"data_batch_{number}" for number in range(1, 6))
    _test_file, _meta_file = "test_batch", "batches.meta"
    _labels_key, _names_key = "labels", "label_names"

    def _paths(self, train: bool) -> list[Path]:
        """Of the class names, and then of the batches."""
        names = self._train_files if train else [self._test_file]
        return [Path(self.root, self.base_folder, name) for name in (self._meta_file, *names)]

    def _missing(self) -> list[Path]:
        return [path for path in self._paths(self.train) if not path.is_file()]

    def _fetch(self) -> None:
        download([self.url], archive := Path(self.root, self.filename), self.tgz_md5)
        wanted = {f"{self.base_folder}/{path.name}": path for path in self._paths(True) + self._paths(False)}
        with tarfile.open(archive) as members:
            for member in members:
                if member.isfile() and member.name in wanted:
                    unpack(members.extractfile(member), wanted[member.name])

    def _load(self) -> None:
        (meta, *batches), planes = self._paths(self.train), []
        self.classes, self.targets = list(map(_text, _fields(meta, self._names_key)[0])), []
        for path in batches:
            rows, labels = _fields(path, "data", self._labels_key)
            if np.shape(rows) != (len(labels), 3 * 32 * 32):
                raise RuntimeError(f"{path} has {len(labels)} labels, but images of shape {np.shape(rows)}")
            planes.append(np.asarray(rows, np.uint8).reshape(-1, 3, 32, 32))
            self.targets += map(int, labels)
        self.data = np.ascontiguousarray(np.concatenate(planes).transpose(0, 2, 3, 1))


class CIFAR100(CIFAR10):
    """A hundred classes, in `root/cifar-100-python`."""

    base_folder, filename = "cifar-100-python", "cifar-100-python.tar.gz"
    url, tgz_md5 = f"https://www.cs.toronto.edu/~kriz/{filename}", "eb9058c3a382ffc7106e4002c42a8d85"
    _train_files, _test_file, _meta_file = ("train",), "test", "meta"
    _labels_key, _names_key = "fine_labels", "fine_label_names"
