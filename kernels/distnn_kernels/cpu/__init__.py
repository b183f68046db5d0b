"""The CPU's kernels. These names are the interface that every device provides."""

import numpy as xp  # for what NumPy and CuPy do alike and well: sorting, searching, scans

from distnn_kernels.cpu.arrays import address, from_host, is_writable, overlaps_partly, reshaped, restrided, to_host
from distnn_kernels.cpu.convolution import convolve, convolve_transposed, correlate
from distnn_kernels.cpu.fused import FUSED
from distnn_kernels.cpu.indexing import put, take
from distnn_kernels.cpu.mapping import contiguous, copy, copy_into, elementwise, elementwise_into
from distnn_kernels.cpu.matrix_product import matmul
from distnn_kernels.cpu.memory import empty, zeros
from distnn_kernels.cpu.pooling import max_pool, max_pool_gradient
from distnn_kernels.cpu.reduction import locate, reduce
