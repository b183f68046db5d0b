"""Around the model. Each part loads on first use."""

import typing

from distnn.core.lazy import submodule

if typing.TYPE_CHECKING:
    from distnn.utils import checkpoint, data, dlpack


def __getattr__(name: str) -> typing.Any:
    return submodule(__name__, name)
