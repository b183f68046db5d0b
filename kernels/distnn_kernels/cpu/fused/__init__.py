"""The CPU's fused kernels, by the name of the op that each one serves; see `distnn_kernels.fusion`."""

from distnn_kernels.cpu.fused.cross_entropy import CrossEntropy
from distnn_kernels.fusion import Fused

FUSED: dict[str, Fused] = {
    "cross_entropy": CrossEntropy(),
}
