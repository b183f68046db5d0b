"""The CPU's fused kernels, by the name of the op that each one serves; see `distnn_kernels.fusion`."""

from distnn_kernels.cpu.fused import (
    attention,
    cross_entropy,
    distances,
    embedding_bag,
    recurrent,
    scans,
    searching,
    selection,
    statistics,
    total_loss,
)

FUSED = {
    **attention.KERNELS,
    **cross_entropy.KERNELS,
    **distances.KERNELS,
    **embedding_bag.KERNELS,
    **recurrent.KERNELS,
    **scans.KERNELS,
    **searching.KERNELS,
    **selection.KERNELS,
    **statistics.KERNELS,
    **total_loss.KERNELS,
}
