"""The CPU's fused kernels, by the name of the op that each one serves; see `distnn_kernels.fusion`."""

from distnn_kernels.cpu.fused import (
    cross_entropy,
    recurrent,
)

FUSED = {
    **cross_entropy.KERNELS,
    **recurrent.KERNELS,
}
