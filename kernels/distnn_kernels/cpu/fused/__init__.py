"""The CPU's fused kernels, by the name of the op that each one serves; see `distnn_kernels.fusion`."""

from distnn_kernels.cpu.fused import (
    attention,
    cross_entropy,
    embedding_bag,
    recurrent,
    scans,
    searching,
    selection,
    statistics,
)

FUSED = {
    **attention.KERNELS,
    **cross_entropy.KERNELS,
    **embedding_bag.KERNELS,
    **recurrent.KERNELS,
    **scans.KERNELS,
    **searching.KERNELS,
    **selection.KERNELS,
    **statistics.KERNELS,
}
