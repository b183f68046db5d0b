"""PyTorch's other spelling of `DistributedDataParallel.join`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any


def Join(
    joinables: Sequence[Any], enable: bool = True, throw_on_early_termination: bool = False, **options: Any
) -> AbstractContextManager[None]:
    """`joinables` holds one wrapped model, and `options` go to its `join`."""
    if len(joinables) != 1:
        raise ValueError(f"Join takes one DistributedDataParallel and nothing else, but got {len(joinables)} objects")
    return joinables[0].join(enable=enable, throw_on_early_termination=throw_on_early_termination, **options)
