"""Matrix products."""

import math
from typing import Any

from distnn.autograd.graph import attach, parents_of
from distnn.autograd.modes import mode
from distnn.core import dtypes
from distnn.core.binding import method
from distnn.core.size import broadcast
from distnn.core.tensor import Tensor, common_device, same_dtype, wrap
from distnn.ops.autocasting import call_cast
from distnn.ops.declaration import op
from distnn.ops.views import reshaped


def _product(a: Tensor, b: Tensor, flips_a: bool = False, flips_b: bool = False) -> Tensor:
    """The primitive: matrices, or batches of equal shape, each perhaps transposed first."""
    left, right = a._array, b._array
    array = a._device.kernels.matmul(
        left.swapaxes(-1, -2) if flips_a else left, right.swapaxes(-1, -2) if flips_b else right
    )
    result, parents = wrap(array, a._device), parents_of((a, b))
    if parents is not None:
        attach(result, mm_backward, parents, parents[1] and a, parents[0] and b, flips_a, flips_b)
    return result


def mm_backward(grad: Tensor, needs: Any, a: Tensor, b: Tensor, flips_a: bool, flips_b: bool) -> tuple[Any, Any]:
    return (
        needs[0] and (_product(b, grad, flips_b, True) if flips_a else _product(grad, b, False, not flips_b)),
        needs[1] and (_product(grad, a, True, flips_a) if flips_b else _product(a, grad, not flips_a, False)),
    )


def _dot(a: Tensor, b: Tensor) -> Tensor:
    array = a._device.kernels.matmul(a._array[None], b._array[:, None]).reshape(())
    result, parents = wrap(array, a._device), parents_of((a, b))
    return result if parents is None else attach(result, dot_backward, parents, parents[1] and a, parents[0] and b)


def dot_backward(grad: Tensor, needs: Any, a: Tensor, b: Tensor) -> tuple[Any, Any]:
    return needs[0] and b * grad, needs[1] and a * grad


def _check_operands(name: str, first: Tensor, *others: Tensor | None) -> None:
    common_device(first, *others)
    same_dtype(name, first, *others)
    if first._array.dtype.kind == "b":
        raise NotImplementedError(f"{name} is not implemented for {dtypes.bool_}")


def _mismatch(a_shape: tuple[int, ...], b_shape: tuple[int, ...]) -> RuntimeError:
    sizes = ["x".join(map(str, shape)) or "a scalar" for shape in (a_shape, b_shape)]
    return RuntimeError(f"mat1 and mat2 shapes cannot be multiplied ({sizes[0]} and {sizes[1]})")


def _as_rows(x: Tensor) -> Tensor:
    shape = x._array.shape
    return x if len(shape) == 2 else reshaped(x, (math.prod(shape[:-1]), shape[-1]))


def _array_rows(kernels: Any, x: Any) -> Any:
    shape = (math.prod(x.shape[:-1]), x.shape[-1])
    rows = kernels.reshaped(x, shape)
    return kernels.copy(x).reshape(shape) if rows is None else rows


def _affine(input: Tensor, weight: Tensor, bias: Tensor | None, flips: bool) -> Tensor:
    """`input[..., k] @ weight + bias`, as one product whose result is no view; `flips` transposes the weight."""
    kernels, x, matrix = input._device.kernels, input._array, weight._array.T if flips else weight._array
    offsets = None if bias is None else kernels.contiguous(bias._array)
    if x.ndim == 2:
        array = kernels.matmul(x, matrix, offsets)
    else:
        array = kernels.matmul(_array_rows(kernels, x), matrix, offsets).reshape(x.shape[:-1] + matrix.shape[1:])
    result, parents = wrap(array, input._device), parents_of((input, weight, bias))
    if parents is not None:
        backward = mm_rows_backward if bias is None else addmm_backward
        attach(result, backward, parents, parents[1] and input, parents[0] and weight, flips)
    return result


def addmm_backward(grad: Tensor, needs: Any, input: Tensor, weight: Tensor, flips: bool) -> tuple[Any, Any, Any]:
    if not mode.enabled:
        return _affine_gradients(grad, needs, input, weight, flips)
    for_weight = None
    if needs[1]:
        pair = (_as_rows(grad), _as_rows(input))
        for_weight = _product(*(pair if flips else pair[::-1]), True)
    return needs[0] and _affine(grad, weight, None, not flips), for_weight, grad


def _affine_gradients(grad: Tensor, needs: Any, input: Tensor, weight: Tensor, flips: bool) -> tuple[Any, Any, Any]:
    """`addmm_backward` on arrays. The weight's gradient goes straight into memory that its leaf offers."""
    device, upstream = grad._device, grad._array
    kernels, is_flat = device.kernels, upstream.ndim == 2
    rows = upstream if is_flat else _array_rows(kernels, upstream)
    for_input = for_weight = for_bias = None
    if needs[0]:
        array = kernels.matmul(rows, weight._array if flips else weight._array.T)
        for_input = wrap(array if is_flat else array.reshape(upstream.shape[:-1] + array.shape[1:]), device)
    if needs[1]:
        x, sink = input._array if is_flat else _array_rows(kernels, input._array), needs[1].sink
        out = None if sink is None else sink.destination()
        for_weight = wrap(
            kernels.matmul(rows.T, x, None, out) if flips else kernels.matmul(x.T, rows, None, out), device
        )
    if needs[2]:
        for_bias = wrap(kernels.reduce(rows, "sum", (0,))[0], device)
    return for_input, for_weight, for_bias


def mm_rows_backward(*arguments: Any) -> tuple[Any, Any, Any]:
    return addmm_backward(*arguments)


mm_rows_backward.__name__ = mm_backward.__name__


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`: (*, in) with (out, in) gives (*, out), and with (in,) gives (*)."""
    if mode.autocast:
        return call_cast(linear, (input, weight, bias), {})
    _check_operands("linear", input, weight, bias)
    shape, weight_shape = input._array.shape, weight._array.shape
    if not shape or len(weight_shape) not in (1, 2) or shape[-1] != weight_shape[-1]:
        raise _mismatch(shape, weight_shape[::-1])
    if len(weight_shape) == 2 and (bias is None or bias._array.shape == weight_shape[:1]):
        return _affine(input, weight, bias, True)
    result = matmul(input, weight.t())
    return result if bias is None else result + bias.expand(result.shape)


def _times_vector(name: str, input: Tensor, vector: Tensor) -> Tensor:
    """Unlike `matmul`, this keeps its dtype under autocast, as `mv` and `dot` do."""
    _check_operands(name, input, vector)
    if input._array.shape[-1] != len(vector._array):
        raise _mismatch(input._array.shape, vector._array.shape)
    if input._array.ndim == 1:
        return _dot(input, vector)
    return _affine(input, vector.unsqueeze(1), None, False).squeeze(-1)


@op()
def matmul(input: Tensor, other: Tensor) -> Tensor:
    if mode.autocast:
        return call_cast(matmul, (input, other), {})
    _check_operands("matmul", input, other)
    left, right = input._array.shape, other._array.shape
    if not left or not right or left[-1] != right[-min(2, len(right))]:
        raise _mismatch(left, right)
    if len(right) == 1:
        return _times_vector("matmul", input, other)
    if len(right) == 2:
        return _affine(input, other, None, False)
    if len(left) == 1:
        return matmul(input.unsqueeze(0), other).squeeze(-2)
    if left[:-2] != right[:-2]:
        batch = broadcast((left[:-2], right[:-2]))
        input, other = input.expand(batch + left[-2:]), other.expand(batch + right[-2:])
    return _product(input, other)


@method()
def __matmul__(self: Tensor, other: Any) -> Tensor:
    return matmul(self, other) if isinstance(other, Tensor) else NotImplemented


@method()
def __rmatmul__(self: Tensor, other: Any) -> Tensor:
    return matmul(other, self) if isinstance(other, Tensor) else NotImplemented


def _check_ranks(name: str, a: Tensor, b: Tensor, a_rank: int, b_rank: int) -> None:
    common_device(a, b)
    if (a.ndim, b.ndim) != (a_rank, b_rank) or a.shape[:-2] != b.shape[:-2]:
        raise RuntimeError(
            f"{name} expects a {a_rank}D and a {b_rank}D tensor with equal batch sizes, "
            f"but got shapes {list(a.shape)} and {list(b.shape)}"
        )


@op()
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    _check_ranks("mm", input, mat2, 2, 2)
    return matmul(input, mat2)


@op()
def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    _check_ranks("bmm", input, mat2, 3, 3)
    return matmul(input, mat2)


@op()
def mv(input: Tensor, vec: Tensor) -> Tensor:
    _check_ranks("mv", input, vec, 2, 1)
    return _times_vector("mv", input, vec)


@op()
def dot(input: Tensor, tensor: Tensor) -> Tensor:
    _check_ranks("dot", input, tensor, 1, 1)
    return _times_vector("dot", input, tensor)


@op()
def vdot(input: Tensor, other: Tensor) -> Tensor:
    return dot(input, other)
