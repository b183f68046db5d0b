"""What `DistributedDataParallel.register_comm_hook` takes."""

from distnn.distributed.algorithms.ddp_comm_hooks import default_hooks

__all__ = ["default_hooks"]
