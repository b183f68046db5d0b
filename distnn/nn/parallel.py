"""PyTorch's place for the parallel wrappers. They are built on `nn`, so they load on first use."""

from typing import Any


def __getattr__(name: str) -> Any:
    if name != "DistributedDataParallel":
        raise AttributeError(f"module 'distnn.nn.parallel' has no attribute {name!r}")
    from distnn.parallel import DistributedDataParallel

    return DistributedDataParallel
