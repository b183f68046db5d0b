"""Distances between pairs of vectors."""

from distnn.autograd.fusion import fused
from distnn.core import dtypes
from distnn.core.size import axis_of, broadcast
from distnn.core.tensor import Tensor, common_device
from distnn.ops.creation import arange
from distnn.ops.declaration import op
from distnn.ops.elementwise import Elementwise, unchanged
from distnn_kernels.formula import where

# At least `floor`, with the gradient that the value itself would get.
floored = Elementwise("clamp_min", lambda x, floor: where(x < floor, floor, x), unchanged)
_SHIFTED_DIFFERENCE = Elementwise("sub", lambda a, b, eps: a - b + eps, unchanged, lambda grad: -grad)


@fused("cosine_similarity")
def _cosine_similarity(x1: Tensor, x2: Tensor, axis: int, eps: float) -> Tensor:
    first, second = (x / floored(x.norm(2, axis, True), eps) for x in (x1, x2))
    return (first * second).sum(axis)


@op(method=False)
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along `dim`, after broadcasting. Norms below `eps` count as `eps`."""
    common_device(x1, x2)
    dtype = dtypes.promote_types(x1.dtype, x2.dtype)
    if not dtype.is_floating_point:
        raise RuntimeError(f"expected common dtype to be floating point, yet common dtype is {dtype}")
    if eps < 0:
        raise RuntimeError(f"eps must be non-negative, got: {eps}")
    if x1._array.shape != x2._array.shape:
        shape = broadcast((x1.shape, x2.shape))
        x1, x2 = x1.expand(shape), x2.expand(shape)
    if x1.dtype is not x2.dtype:
        x1, x2 = x1.to(dtype), x2.to(dtype)
    return _cosine_similarity(x1, x2, axis_of(dim, x1.ndim), float(eps))


@fused("pairwise_distance")
def _pairwise_distance(x1: Tensor, x2: Tensor, p: float, eps: float) -> Tensor:
    return _SHIFTED_DIFFERENCE(x1, x2, eps).norm(p, -1)


@op(method=False)
def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    """(*, features) and (*, features) to (*): the p-norm of `x1 - x2 + eps`."""
    common_device(x1, x2)
    distances = _pairwise_distance(x1, x2, p, float(eps))
    return distances.unsqueeze(-1) if keepdim and (x1.ndim or x2.ndim) else distances


@op(method=False)
def pdist(input: Tensor, p: float = 2.0) -> Tensor:
    """(n, features) to (n * (n - 1) / 2,): the distance from each row to each later one."""
    if input.ndim != 2 or p < 0:
        raise RuntimeError(f"pdist needs a 2D tensor and a non-negative p, but got {list(input.shape)} and p={p}")
    rows = arange(len(input), device=input.device)
    first, second = (rows.unsqueeze(1) < rows).nonzero(as_tuple=True)
    return (input[first] - input[second]).norm(p, 1)
