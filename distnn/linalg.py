"""Norms and products under the names that `torch.linalg` gives them. There are no decompositions or solvers."""

import itertools
from collections.abc import Sequence
from typing import Any

from distnn.core.tensor import Tensor, same_dtype
from distnn.ops import lengths, products
from distnn.ops.autocasting import autocasts_to_half
from distnn.ops.declaration import with_out
from distnn.ops.namespace import matmul, matrix_power
from distnn.ops.reductions import check_floating

__all__ = ["cross", "matmul", "matrix_norm", "matrix_power", "multi_dot", "norm", "vecdot", "vector_norm"]

vector_norm = with_out(lengths.vector_norm)
matrix_norm = with_out(lengths.matrix_norm)


@with_out
def norm(input: Tensor, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """A vector norm over one dimension, or a matrix norm over two. With no arguments, the 2-norm of everything."""
    dims = tuple(range(input.ndim)) if dim is None else tuple(dim) if isinstance(dim, tuple | list) else (dim,)
    if len(dims) not in (1, 2) and (dim is not None or ord is not None):
        raise RuntimeError(f"linalg.norm: needs one or two dimensions, got dim={dim} of shape {list(input.shape)}")
    if ord is not None and (len(dims) == 2 or isinstance(ord, str)):
        return lengths.matrix_norm(input, ord, dims, keepdim, dtype=dtype)
    return lengths.vector_norm(input, 2 if ord is None else ord, dims, keepdim, dtype=dtype)


@with_out
def cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    return products.cross(input, other, dim)


@with_out
@autocasts_to_half
def vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    check_floating("linalg.vecdot", x)
    same_dtype("linalg.vecdot", x, y)
    return (x * y).sum(dim)


@with_out
def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    """The product of matrices, the cheapest neighbours first. The first and the last may be vectors."""
    ranks = [x.ndim for x in tensors]
    if len(ranks) < 2 or not {ranks[0], ranks[-1]} <= {1, 2} or set(ranks[1:-1]) - {2}:
        raise RuntimeError(f"multi_dot(): expected two or more matrices, but got tensors of {ranks} dimensions")
    chain = list(tensors)
    while len(chain) > 1:
        costs = [a.numel() * (b.shape[-1] if b.ndim == 2 else 1) for a, b in itertools.pairwise(chain)]
        cheapest = costs.index(min(costs))
        chain[cheapest : cheapest + 2] = [matmul(chain[cheapest], chain[cheapest + 1])]
    return chain[0]
