"""Images, with torchvision's API. `datasets`, `transforms` and `utils` need Pillow; each part loads on first use."""

import typing

from distnn.core.lazy import submodule

if typing.TYPE_CHECKING:
    from distnn.vision import datasets, models, transforms, utils


def __getattr__(name: str) -> typing.Any:
    return submodule(__name__, name)
