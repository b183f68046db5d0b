"""Process groups and collectives, with `torch.distributed`'s API."""

from distnn.distributed.collectives import all_reduce, barrier, broadcast
from distnn.distributed.group import ProcessGroup, ReduceOp
from distnn.distributed.world import (
    destroy_process_group,
    get_backend,
    get_rank,
    get_world_size,
    init_process_group,
    is_available,
    is_initialized,
)
