"""Tensor operations, a family a file. Importing a family binds its methods and fills `namespace`."""

from distnn.ops import (
    arithmetic,
    autocasting,
    comparison,
    conversion,
    convolution,
    creation,
    elementwise,
    indexing,
    joining,
    matmul,
    pooling,
    printing,
    random,
    reductions,
    softmax,
    transcendental,
    views,
)
