"""Random images, for trying a program without data."""

from collections.abc import Sequence
from typing import Any

import distnn
from distnn.vision.datasets.vision import VisionDataset
from distnn.vision.transforms.combining import Step
from distnn.vision.transforms.functional import to_pil_image


class FakeData(VisionDataset):
    """Noise of shape `image_size`, and a random class. A sample depends only on its index plus `random_offset`."""

    def __init__(
        self,
        size: int = 1000,
        image_size: Sequence[int] = (3, 224, 224),
        num_classes: int = 10,
        transform: Step | None = None,
        target_transform: Step | None = None,
        random_offset: int = 0,
    ) -> None:
        super().__init__(None, None, transform, target_transform)
        self.size, self.image_size, self.num_classes, self.random_offset = size, image_size, num_classes, random_offset

    def __getitem__(self, index: Any) -> tuple[Any, Any]:
        if index >= self.size:
            raise IndexError(f"index {index} is out of range for {self.size} samples")
        generator = distnn.Generator().manual_seed(index + self.random_offset)
        image = to_pil_image(distnn.randn(*self.image_size, generator=generator))
        return self._transform_both(image, distnn.randint(self.num_classes, (1,), generator=generator).item())

    def __len__(self) -> int:
        return self.size
