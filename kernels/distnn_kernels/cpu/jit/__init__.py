"""The dialect that CPU kernels are written in: Numba over raw pointers and SIMD vectors."""

from distnn_kernels.cpu.jit.bindings import emitted
from distnn_kernels.cpu.jit.compiler import inline, routine
from distnn_kernels.cpu.jit.driver import kernel
from distnn_kernels.cpu.jit.host import LANES
from distnn_kernels.cpu.jit.memory_access import Bytes, Doubles, Floats, Ints, Longs, Pointer, Slots
from distnn_kernels.cpu.jit.values import Value
