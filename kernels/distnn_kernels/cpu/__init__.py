"""The CPU's kernels. These names are the interface that every device provides."""

import numpy as xp  # for what NumPy and CuPy do alike and well: sorting, searching, scans

from distnn_kernels.cpu.array_lists import *
from distnn_kernels.cpu.arrays import *
from distnn_kernels.cpu.block_copies import *
from distnn_kernels.cpu.byte_pooling import *
from distnn_kernels.cpu.channels import *
from distnn_kernels.cpu.convolution import *
from distnn_kernels.cpu.ctc import *
from distnn_kernels.cpu.extremes import *
from distnn_kernels.cpu.fused import FUSED
from distnn_kernels.cpu.indexing import *
from distnn_kernels.cpu.integer_layers import *
from distnn_kernels.cpu.interleaving import *
from distnn_kernels.cpu.loans import *
from distnn_kernels.cpu.mapping import *
from distnn_kernels.cpu.matrix_product import *
from distnn_kernels.cpu.memory import *
from distnn_kernels.cpu.pooling import *
from distnn_kernels.cpu.reduction import *
from distnn_kernels.cpu.resampling import *
from distnn_kernels.cpu.shared_memory import *
from distnn_kernels.cpu.value_range import *
