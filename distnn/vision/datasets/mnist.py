"""Datasets of small grey images in the IDX format."""

import gzip
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import distnn
from distnn.vision.datasets.download import download, unpack
from distnn.vision.datasets.vision import PublishedImages

_FILES = [f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]
_DIGITS = "zero one two three four five six seven eight nine".split()


def _stored(path: Path) -> Path:
    return path if path.is_file() else path.with_name(f"{path.name}.gz")


def read_idx(path: Path, dimensions: int) -> np.ndarray:
    """An array of bytes, from a file that may be gzipped."""
    content = path.read_bytes()
    try:
        content = gzip.decompress(content) if path.suffix == ".gz" else content
        if not content.startswith(bytes([0, 0, 8, dimensions])):
            raise ValueError(f"it starts with {content[:4]!r}")
        shape = np.frombuffer(content, ">u4", dimensions, offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)
    except (ValueError, OSError, EOFError, zlib.error) as error:
        raise RuntimeError(f"{path} is not a whole IDX file of {dimensions} dimensions: {error}") from None


class MNIST(PublishedImages):
    """Handwritten digits (LeCun, Cortes and Burges), in `root/MNIST/raw`. `data` is a tensor (count, 28, 28)."""

    mirrors: Sequence[str] = (
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
    )
    resources: Sequence[tuple[str, str]] = (
        (_FILES[0], "f68b3c2dcbeaaa9fbdd348bbdeb94873"),
        (_FILES[1], "d53e105ee54ea40749a09fcbcd1e9432"),
        (_FILES[2], "9fb629c4189551a2d022fa330f9573f3"),
        (_FILES[3], "ec29112dd5afa0611ce80d1b7f02629c"),
    )
    classes = [f"{number} - {name}" for number, name in enumerate(_DIGITS)]  # noqa: RUF012

    @property
    def raw_folder(self) -> str:
        return str(Path(self.root, type(self).__name__, "raw"))

    def _paths(self) -> list[Path]:
        """Of the images and of the labels, unpacked."""
        return [Path(self.raw_folder, name).with_suffix("") for name in (_FILES[:2] if self.train else _FILES[2:])]

    def _missing(self) -> list[Path]:
        return [path for path in self._paths() if not _stored(path).is_file()]

    def _fetch(self) -> None:
        for name, md5 in self.resources:
            archive = Path(self.raw_folder, name)
            if not _stored(archive.with_suffix("")).is_file():
                download([mirror + name for mirror in self.mirrors], archive, md5)
                unpack(gzip.open(archive), archive.with_suffix(""))  # noqa: SIM115

    def _load(self) -> None:
        images, labels = (read_idx(_stored(path), axes) for path, axes in zip(self._paths(), (3, 1)))
        if len(images) != len(labels):
            raise RuntimeError(f"{self.raw_folder} has {len(images)} images, but {len(labels)} labels")
        self.data, self.targets = distnn.tensor(images), distnn.tensor(labels, dtype=distnn.int64)

    def _target(self, index: int) -> int:
        return int(self.targets[index])


class FashionMNIST(MNIST):
    """Clothes (Xiao, Rasul and Vollgraf, Zalando Research), in `root/FashionMNIST/raw`."""

    mirrors = (
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    )
    resources = (
        (_FILES[0], "8d4fb7e6c68d591d4c3dfef9ec88bf0d"),
        (_FILES[1], "25c81989df183df01b3e8a0aad5dffbe"),
        (_FILES[2], "bef4ecab320f06d8554ea6380940ec79"),
        (_FILES[3], "bb300cfdad3c16e7a12a480ee83cd310"),
    )
    classes = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot".split(",")
