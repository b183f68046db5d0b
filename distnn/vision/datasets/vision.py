"""What image datasets share."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from PIL import Image

from distnn.utils.data import Dataset, default_collate
from distnn.vision.transforms import Compose, Normalize, ToTensor
from distnn.vision.transforms.combining import Step, in_turn
from distnn.vision.transforms.functional.conversion import pixels_of, scaled_planes


def _steps(transform: Step | None) -> list[Step]:
    if type(transform) is Compose:
        return [step for part in transform.transforms for step in _steps(part)]
    return [] if transform is None else [transform]


def _split_at_to_tensor(transform: Step | None) -> tuple[list[Step], list[Step]] | None:
    """The steps before and after `ToTensor`, if those after it treat a batch as they would each of its samples."""
    steps = _steps(transform)
    end = len(steps)
    while end and type(steps[end - 1]) is Normalize:
        end -= 1
    return (steps[: end - 1], steps[end:]) if end and type(steps[end - 1]) is ToTensor else None


class VisionDataset(Dataset[Any]):
    """`transform` changes an image, and `target_transform` a target; or else `transforms` takes and returns both."""

    def __init__(
        self,
        root: Any = None,
        transforms: Callable[[Any, Any], Any] | None = None,
        transform: Step | None = None,
        target_transform: Step | None = None,
    ) -> None:
        if transforms is not None and (transform is not None or target_transform is not None):
            raise ValueError("Only transforms or transform/target_transform can be passed as argument")
        self.root = os.path.expanduser(root) if isinstance(root, str) else root
        self.transform, self.target_transform = transform, target_transform
        self.transforms = transforms or self._transform_both

    def _transform_both(self, image: Any, target: Any) -> tuple[Any, Any]:
        return image if self.transform is None else self.transform(image), self._transform_target(target)

    def _transform_target(self, target: Any) -> Any:
        return target if self.target_transform is None else self.target_transform(target)

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} does not define __len__")

    def __repr__(self) -> str:
        facts = {"Number of datapoints": len(self), "Root location": self.root, "Transform": self.transform}
        lines = [f"{name}: {value}" for name, value in facts.items() if value is not None]
        return "\n".join([f"Dataset {type(self).__name__}", *lines]).replace("\n", "\n    ")


class LabelledImages(VisionDataset):
    """Subclasses define `_image` and `_target`. A final `ToTensor` and `Normalize` run once a batch, not a sample."""

    def _image(self, index: int) -> Any:
        raise NotImplementedError

    def _target(self, index: int) -> Any:
        raise NotImplementedError

    def __getitem__(self, index: Any) -> tuple[Any, Any]:
        return self._transform_both(self._image(index), self._target(index))

    def _collated(self, indices: Sequence[int]) -> Any:
        if (steps := _split_at_to_tensor(self.transform)) is None:
            return default_collate([self[index] for index in indices])
        pixels, targets = self._pixels_and_targets(indices, steps[0])
        return [in_turn(steps[1], scaled_planes(pixels)), default_collate(targets)]

    def _pixels_and_targets(self, indices: Sequence[int], steps: list[Step]) -> tuple[np.ndarray, list[Any]]:
        """The pixels are (batch, height, width, channels)."""
        images, targets = [], []
        for index in indices:
            images.append(pixels_of(in_turn(steps, self._image(index))))
            targets.append(self._transform_target(self._target(index)))
        if len(kinds := {(image.shape, image.dtype) for image in images}) > 1:
            raise RuntimeError(f"a batch's images must be of equal size (height, width, channels) and type: {kinds}")
        return np.array(images), targets


class PublishedImages(LabelledImages):
    """A dataset with a training and a test part, read into `data` and `targets` from files that can be downloaded."""

    data: Any
    targets: Any
    classes: Sequence[str]

    def __init__(
        self,
        root: str | os.PathLike[str],
        train: bool = True,
        transform: Step | None = None,
        target_transform: Step | None = None,
        download: bool = False,
    ) -> None:
        super().__init__(root, None, transform, target_transform)
        self.train = train
        if download:
            self.download()
        if missing := self._missing():
            raise RuntimeError(f"Dataset not found: there is no {missing[0]}. You can use download=True to download it")
        self._load()

    def _missing(self) -> list[Path]:
        """The files that this part needs and lacks."""
        raise NotImplementedError

    def _fetch(self) -> None:
        raise NotImplementedError

    def _load(self) -> None:
        raise NotImplementedError

    def download(self) -> None:
        """Does nothing if the files are there. Of processes that share the folder, one downloads and others wait."""
        if missing := self._missing():
            missing[0].parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(missing[0].with_name(".download.lock")):
                if self._missing():
                    self._fetch()

    @property
    def class_to_idx(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.classes)}

    def _image(self, index: int) -> Image.Image:
        return Image.fromarray(np.asarray(self.data[index]))

    def _target(self, index: int) -> Any:
        return self.targets[index]

    def _pixels_and_targets(self, indices: Sequence[int], steps: list[Step]) -> tuple[np.ndarray, list[Any]]:
        if steps or isinstance(self.data, list):
            return super()._pixels_and_targets(indices, steps)
        pixels = np.asarray(self.data)[np.array(indices)]
        targets = [self._transform_target(self._target(index)) for index in indices]
        return pixels.reshape(*pixels.shape[:3], -1), targets

    def __len__(self) -> int:
        return len(self.data)
