"""Products that are built on `matmul` or on elementwise multiplication."""

import math
from collections.abc import Callable
from typing import Any

from distnn.core import dtypes
from distnn.core.size import axes_of, axis_of, broadcast
from distnn.core.tensor import Tensor, common_device, same_dtype
from distnn.ops.autocasting import autocasts_to_float32, autocasts_to_half
from distnn.ops.declaration import op
from distnn.ops.elementwise import Elementwise, zero_gradient
from distnn.ops.joining import stack
from distnn.ops.matmul import bmm, linear, matmul, mm, mv
from distnn.ops.reductions import at_least_float32

_WEIGHTED_SUM = Elementwise(
    "addmm",
    lambda x, product, beta, alpha: beta * x + alpha * product,
    lambda grad, beta: grad * beta,
    lambda grad, alpha: grad * alpha,
)
_PRODUCT_ALONE = Elementwise(
    "addmm", lambda x, product, alpha: alpha * product, zero_gradient, lambda grad, alpha: grad * alpha
)


def _added_to(
    name: str, input: Tensor, multiply: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor, beta: Any, alpha: Any
) -> Tensor:
    """`beta * input + alpha * multiply(a, b)`, rounded once. A `beta` of zero ignores even NaN in the input."""
    same_dtype(name, input, a, b)
    product = multiply(at_least_float32(a), at_least_float32(b))
    if broadcast((input.shape, product.shape)) != product.shape:
        raise RuntimeError(f"{name}: shape {list(input.shape)} cannot be expanded to {list(product.shape)}")
    if not product.is_floating_point():
        beta, alpha = int(beta), int(alpha)
    if beta == 0:
        result = _PRODUCT_ALONE(input, product, alpha)
    else:
        result = product + input if beta == alpha == 1 else _WEIGHTED_SUM(input, product, beta, alpha)
    return result.to(input.dtype)


@op(in_place=True)
@autocasts_to_half
def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    if beta == alpha == 1 and mat1.ndim == mat2.ndim == 2 and input.shape == mat2.shape[1:]:
        return linear(mat1, mat2.t(), input)
    return _added_to("addmm", input, mm, mat1, mat2, beta, alpha)


@op(in_place=True)
def addmv(input: Tensor, mat: Tensor, vec: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return _added_to("addmv", input, mv, mat, vec, beta, alpha)


@op(in_place=True)
@autocasts_to_half
def baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return _added_to("baddbmm", input, bmm, batch1, batch2, beta, alpha)


@op(in_place=True)
@autocasts_to_half
def addbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return _added_to("addbmm", input, lambda a, b: bmm(a, b).sum(0), batch1, batch2, beta, alpha)


@op(in_place=True)
def addr(input: Tensor, vec1: Tensor, vec2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    dtype = dtypes.promote_types(input.dtype, dtypes.promote_types(vec1.dtype, vec2.dtype))
    return _added_to("addr", input.to(dtype), outer, vec1.to(dtype), vec2.to(dtype), beta, alpha)


@op("outer", "ger")
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    if input.ndim != 1 or vec2.ndim != 1:
        raise RuntimeError(f"outer expects two 1-D tensors, but got shapes {list(input.shape)} and {list(vec2.shape)}")
    return input.unsqueeze(1) * vec2


@op()
def inner(input: Tensor, other: Tensor) -> Tensor:
    if not input.ndim or not other.ndim:
        return input * other
    if input.shape[-1] != other.shape[-1]:
        raise RuntimeError(f"inner: the last dimensions of {list(input.shape)} and {list(other.shape)} must match")
    return tensordot(input, other, ([-1], [-1]))


def _contracted_axes(a: Tensor, b: Tensor, dims: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if isinstance(dims, Tensor):
        dims = dims.tolist() if dims.numel() > 1 else int(dims)
    if isinstance(dims, int):
        if not 0 <= dims <= min(a.ndim, b.ndim):
            raise RuntimeError(f"tensordot cannot contract {dims} dimensions of {list(a.shape)} and {list(b.shape)}")
        dims = range(a.ndim - dims, a.ndim), range(dims)
    of_a, of_b = axes_of(dims[0], a.ndim), axes_of(dims[1], b.ndim)
    if len(of_a) != len(of_b):
        raise RuntimeError(f"tensordot: both lists of dimensions should have the same length, but got {dims}")
    return of_a, of_b


@op(method=False)
def tensordot(a: Tensor, b: Tensor, dims: Any = 2) -> Tensor:
    """Contract the last `dims` dimensions of `a` with the first of `b`, or those in a pair of lists."""
    common_device(a, b)
    of_a, of_b = _contracted_axes(a, b, dims)
    for left, right in zip(of_a, of_b):
        if b.size(right) == 1 != a.size(left):
            a = a.sum(left, True, dtype=a.dtype)
        elif a.size(left) == 1 != b.size(right):
            b = b.sum(right, True, dtype=b.dtype)
        elif a.size(left) != b.size(right):
            raise RuntimeError(
                f"tensordot: contracted dimensions need to match, but the first tensor has size {a.size(left)} "
                f"in dim {left} and the second has size {b.size(right)} in dim {right}"
            )
    rows = [axis for axis in range(a.ndim) if axis not in of_a]
    columns = [axis for axis in range(b.ndim) if axis not in of_b]
    row_shape, column_shape = [a.shape[axis] for axis in rows], [b.shape[axis] for axis in columns]
    depth = math.prod(a.shape[axis] for axis in of_a)
    product = matmul(
        a.permute([*rows, *of_a]).reshape(math.prod(row_shape), depth),
        b.permute([*of_b, *columns]).reshape(depth, math.prod(column_shape)),
    )
    return product.reshape(row_shape + column_shape)


@op()
def kron(input: Tensor, other: Tensor) -> Tensor:
    ndim = max(input.ndim, other.ndim)
    blocks, within = ((1,) * (ndim - x.ndim) + x._array.shape for x in (input, other))
    spaced = input.reshape([size for count in blocks for size in (count, 1)])
    product = spaced * other.reshape([size for count in within for size in (1, count)])
    return product.reshape([count * size for count, size in zip(blocks, within)])


@op()
def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    """Of the 3-vectors along `dim`, which defaults to the first dimension of size 3."""
    same_dtype("cross", input, other)
    axis = axis_of(input.shape.index(3) if dim is None and 3 in input.shape else dim or 0, input.ndim)
    if input.ndim != other.ndim or not input.ndim or input.shape[axis] != 3 or other.shape[axis] != 3:
        raise RuntimeError(
            f"cross needs tensors with equally many dimensions and size 3 in dim {axis}, "
            f"but got shapes {list(input.shape)} and {list(other.shape)}"
        )
    (ax, ay, az), (bx, by, bz) = input.unbind(axis), other.unbind(axis)
    return stack([ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx], axis)


@op()
@autocasts_to_float32
def trace(input: Tensor) -> Tensor:
    if input.ndim != 2:
        raise RuntimeError(f"trace: expected a matrix, but got shape {list(input.shape)}")
    return input.diagonal().sum()


@op()
def matrix_power(input: Tensor, n: int) -> Tensor:
    if input.ndim < 2 or input.shape[-1] != input.shape[-2]:
        raise RuntimeError(f"matrix_power: expected square matrices, but got shape {list(input.shape)}")
    if n < 0:
        raise NotImplementedError(f"matrix_power: there is no matrix inverse, which n={n} needs")
    if n == 0:
        return input.new_ones(input.shape[:-1]).diag_embed()
    if n == 1:
        return input.clone()
    half = matrix_power(input, n // 2)
    return matmul(matmul(half, half), input) if n % 2 else matmul(half, half)
