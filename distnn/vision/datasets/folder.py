"""Datasets with a folder for each class. Names that start with a dot are left out."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from PIL import Image

from distnn.vision.datasets.vision import LabelledImages
from distnn.vision.transforms.combining import Step

IMG_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")


def default_loader(path: str) -> Image.Image:
    """The image as RGB, whatever its mode."""
    with Image.open(path) as image:
        try:
            return (image.convert("RGBA") if "transparency" in image.info else image).convert("RGB")
        except OSError as error:
            raise OSError(f"cannot read {path}: {error}") from error


pil_loader = default_loader


def _files_under(top: str) -> Iterator[str]:
    found = []
    for folder, inner, names in os.walk(top, followlinks=True):
        inner[:] = [name for name in inner if not name.startswith(".")]
        found += [(folder, name) for name in names if not name.startswith(".")]
    return (os.path.join(*parts) for parts in sorted(found))


class DatasetFolder(LabelledImages):
    """Samples are `loader(path)` for the files at any depth under `root/<class>`. Classes are numbered by name."""

    def __init__(
        self,
        root: str | os.PathLike[str],
        loader: Callable[[str], Any],
        extensions: str | Sequence[str] | None = None,
        transform: Step | None = None,
        target_transform: Step | None = None,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
    ) -> None:
        super().__init__(root, None, transform, target_transform)
        self.loader, self.extensions = loader, extensions
        self.classes, self.class_to_idx = self.find_classes(self.root)
        self.samples = self.make_dataset(self.root, self.class_to_idx, extensions, is_valid_file, allow_empty)
        self.targets = [target for _, target in self.samples]

    def find_classes(self, directory: Any) -> tuple[list[str], dict[str, int]]:
        with os.scandir(directory) as entries:
            classes = sorted(entry.name for entry in entries if entry.is_dir() and not entry.name.startswith("."))
        if not classes:
            raise FileNotFoundError(f"Couldn't find any class folder in {directory}.")
        return classes, {name: number for number, name in enumerate(classes)}

    @staticmethod
    def make_dataset(
        directory: Any,
        class_to_idx: dict[str, int],
        extensions: str | Sequence[str] | None = None,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
    ) -> list[tuple[str, int]]:
        """Each file's path and class number."""
        if (extensions is None) == (is_valid_file is None):
            raise ValueError("exactly one of extensions and is_valid_file must be given")
        endings = tuple(map(str.lower, [extensions] if isinstance(extensions, str) else extensions or ()))
        is_sample = is_valid_file or (lambda path: path.lower().endswith(endings))
        samples = []
        for name, number in sorted(class_to_idx.items()):
            paths = list(filter(is_sample, _files_under(os.path.join(directory, name))))
            if not paths and not allow_empty:
                supported = f" Supported extensions are: {', '.join(endings)}" if endings else ""
                raise FileNotFoundError(f"Found no valid file for the class {name} in {directory}.{supported}")
            samples += [(path, number) for path in paths]
        return samples

    def _image(self, index: int) -> Any:
        return self.loader(self.samples[index][0])

    def _target(self, index: int) -> int:
        return self.samples[index][1]

    def __len__(self) -> int:
        return len(self.samples)


class ImageFolder(DatasetFolder):
    """RGB images, from `root/<class>/<image>`."""

    def __init__(
        self,
        root: str | os.PathLike[str],
        transform: Step | None = None,
        target_transform: Step | None = None,
        loader: Callable[[str], Any] = default_loader,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
    ) -> None:
        extensions = IMG_EXTENSIONS if is_valid_file is None else None
        super().__init__(root, loader, extensions, transform, target_transform, is_valid_file, allow_empty)
        self.imgs = self.samples
