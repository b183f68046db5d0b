"""PyTorch's place for the parallel wrappers. They are built on `nn`, so they load on first use."""

from typing import Any


def __getattr__(name: str) -> Any:
    if name not in ("DataParallel", "DistributedDataParallel", "SyncBatchNorm"):
        raise AttributeError(f"module 'distnn.nn' has no attribute {name!r}")
    import distnn.parallel

    return getattr(distnn.parallel, name)
