"""The CPU's fused kernels, by the name of the op that each one serves; see `distnn_kernels.fusion`."""

from distnn_kernels.cpu.fused import (
    attention,
    channel_norms,
    cross_entropy,
    distances,
    embedding,
    gelu,
    recurrent,
    row_norms,
    scans,
    searching,
    selection,
    softmax,
    statistics,
    total_loss,
    two_loop,
    weight_norms,
)

FUSED = {
    **attention.KERNELS,
    **channel_norms.KERNELS,
    **cross_entropy.KERNELS,
    **distances.KERNELS,
    **embedding.KERNELS,
    **gelu.KERNELS,
    **recurrent.KERNELS,
    **row_norms.KERNELS,
    **scans.KERNELS,
    **searching.KERNELS,
    **selection.KERNELS,
    **softmax.KERNELS,
    **statistics.KERNELS,
    **total_loss.KERNELS,
    **two_loop.KERNELS,
    **weight_norms.KERNELS,
}
