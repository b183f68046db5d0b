"""Process groups and collectives, with `torch.distributed`'s API."""

from distnn.distributed.calls import hint
from distnn.distributed.collectives import (
    all_gather,
    all_gather_into_tensor,
    all_gather_single,
    all_reduce,
    all_to_all,
    all_to_all_single,
    barrier,
    broadcast,
    gather,
    monitored_barrier,
    reduce,
    reduce_scatter,
    reduce_scatter_single,
    reduce_scatter_tensor,
    scatter,
    shared_zeros,
)
from distnn.distributed.errors import DistError, PeerError
from distnn.distributed.job import is_mpi_available
from distnn.distributed.mesh import Mesh
from distnn.distributed.objects import (
    all_gather_object,
    broadcast_object_list,
    gather_object,
    recv_object_list,
    scatter_object_list,
    send_object_list,
)
from distnn.distributed.point_to_point import P2POp, batch_isend_irecv, irecv, isend, recv, send
from distnn.distributed.process_group import ProcessGroup
from distnn.distributed.reduce_op import ReduceOp
from distnn.distributed.work import Work
from distnn.distributed.world import (
    Backend,
    GroupMember,
    destroy_process_group,
    get_backend,
    get_global_rank,
    get_group_rank,
    get_node_local_rank,
    get_process_group_ranks,
    get_rank,
    get_world_size,
    init_process_group,
    is_available,
    is_gloo_available,
    is_initialized,
    is_nccl_available,
    is_torchelastic_launched,
    new_group,
    new_subgroups,
    new_subgroups_by_enumeration,
)

group = GroupMember
