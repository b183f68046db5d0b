"""Layers, and the means to build models from them."""

from distnn.nn import functional, init, intrinsic, parallel, quantized, utils
from distnn.nn.modules import *
from distnn.nn.parallel import __getattr__  # SyncBatchNorm and DataParallel load on first use
from distnn.nn.parameter import Parameter
