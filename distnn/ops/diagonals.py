"""Diagonals and triangles of matrices."""

import operator
from typing import Any

import numpy as np

from distnn.autograd.aliasing import record_view
from distnn.autograd.graph import record
from distnn.core import dtypes
from distnn.core.binding import method
from distnn.core.promotion import common_dtype
from distnn.core.size import axes_of, integers, new_shape
from distnn.core.tensor import Tensor, wrap
from distnn.ops.creation import finished, tensor, zeros
from distnn.ops.declaration import op
from distnn.ops.formats import blank_result
from distnn_kernels.formula import where


def _diagonal_of(kernels: Any, array: Any, offset: int, dim1: int, dim2: int) -> Any:
    axes = axes_of((dim1, dim2), array.ndim)
    matrices = array.transpose(*[axis for axis in range(array.ndim) if axis not in axes], *axes)
    corner = matrices[..., max(-offset, 0) :, max(offset, 0) :]
    shape, strides = (*corner.shape[:-2], min(corner.shape[-2:])), (*corner.strides[:-2], sum(corner.strides[-2:]))
    return kernels.restrided(corner, shape, strides)


def _on_diagonal(values: Tensor, shape: Any, *which: int) -> Tensor:
    kernels = values._device.kernels
    array = kernels.zeros(shape, values._array.dtype)
    kernels.copy_into(_diagonal_of(kernels, array, *which), values._array)
    return record(wrap(array, values._device), diag_embed_backward, (values,), *which)


def diag_embed_backward(grad: Tensor, needs: Any, *which: int) -> tuple[Tensor]:
    return (diagonal(grad, *which),)


def diagonal_backward(grad: Tensor, needs: Any, shape: Any, *which: int) -> tuple[Tensor]:
    return (_on_diagonal(grad, shape, *which),)


@op()
def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A view without `dim1` and `dim2`, and with their diagonal last."""
    array, which = input._exposed(), integers((offset, dim1, dim2))
    return record_view(
        input, _diagonal_of(input._device.kernels, array, *which), diagonal_backward, array.shape, *which
    )


@op()
def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Matrices of zeros, with the input's last dimension on their diagonals."""
    axes = axes_of((dim1, dim2), input.ndim + 1)
    *shape, length = input.shape
    for axis in sorted(axes):
        shape.insert(axis, length + abs(offset))
    return _on_diagonal(input, shape, offset, dim1, dim2)


@op("diag")
def diagonal_or_matrix(input: Tensor, diagonal: int = 0) -> Tensor:
    if input.ndim not in (1, 2):
        raise RuntimeError(f"diag(): Supports 1D or 2D tensors. Got {input.ndim}D")
    return diag_embed(input, diagonal) if input.ndim == 1 else input.diagonal(diagonal).clone()


@op()
def diagflat(input: Tensor, offset: int = 0) -> Tensor:
    return diag_embed(input.flatten(), offset)


@method()
def fill_diagonal_(self: Tensor, fill_value: Any, wrap: bool = False) -> Tensor:
    """With `wrap`, a tall matrix's diagonal starts again after a row is skipped."""
    if self.ndim < 2 or (self.ndim > 2 and len(set(self.shape)) > 1):
        raise RuntimeError(f"fill_diagonal_ takes a matrix or a cube, not shape {list(self.shape)}")
    for block in self.split(self.shape[1] + 1) if wrap else (self,):
        while block.ndim > 1:
            block = diagonal(block)
        block.fill_(fill_value)
    return self


@op(method=False)
def eye(n: int, m: int | None = None, *, requires_grad: bool = False, **options: Any) -> Tensor:
    result = zeros(n, n if m is None else m, **options)
    result._device.kernels.copy_into(result._array.reshape(-1)[:: result.shape[1] + 1][: min(result.shape)], 1)
    return finished(result, requires_grad)


@op(method=False)
def block_diag(*tensors: Tensor) -> Tensor:
    if any(block.ndim > 2 for block in tensors):
        raise RuntimeError(f"block_diag takes matrices, but got shapes {[list(block.shape) for block in tensors]}")
    blocks = [block if block.ndim == 2 else block.reshape(1, block.numel()) for block in tensors]
    if not blocks:
        return zeros(1, 0)
    dtype = common_dtype(blocks)
    result = blocks[0].new_zeros([sum(sizes) for sizes in zip(*[block.shape for block in blocks])], dtype=dtype)
    row = column = 0
    for block in blocks:
        height, width = block.shape
        result[row : row + height, column : column + width] = block
        row, column = row + height, column + width
    return result


def _triangle_mask(kernels: Any, rows: int, columns: int, offset: int, upper: bool) -> Any:
    """Each row is the one above, shifted by one, so all rows are windows on one vector."""
    line = np.full(rows + columns + 1, upper)
    line[: max(rows + operator.index(offset) + (not upper), 0)] = not upper
    return kernels.restrided(kernels.from_host(line)[1:], (rows, columns), (1, 1))[::-1]


def _kept(keep: Any, x: Any) -> Any:
    return where(keep, x, 0)


def triangle_backward(grad: Tensor, needs: Any, offset: int, upper: bool) -> tuple[Tensor]:
    return (_triangle(grad, offset, upper),)


def _triangle(input: Tensor, offset: int, upper: bool) -> Tensor:
    kernels, array = input._device.kernels, input._array
    if array.ndim < 2:
        raise RuntimeError(f"a triangle needs at least 2 dimensions, but the input has shape {list(array.shape)}")
    result, mask = (
        blank_result(input, array.shape),
        _triangle_mask(kernels, array.shape[-2], array.shape[-1], offset, upper),
    )
    kernels.elementwise_into(_kept, array.dtype, (mask, array), (result._array,))
    return record(result, triangle_backward, (input,), offset, upper)


@op(in_place=True)
def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    return _triangle(input, diagonal, upper=False)


@op(in_place=True)
def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    return _triangle(input, diagonal, upper=True)


def _triangle_indices(row: int, col: int, offset: int, upper: bool, dtype: Any = None, **options: Any) -> Tensor:
    rows, columns = new_shape((row, col))
    places = np.triu_indices(rows, offset, columns) if upper else np.tril_indices(rows, offset, columns)
    return tensor(np.stack(places), dtype=dtype or dtypes.int64, **options)


@op(method=False)
def tril_indices(row: int, col: int, offset: int = 0, **options: Any) -> Tensor:
    return _triangle_indices(row, col, offset, upper=False, **options)


@op(method=False)
def triu_indices(row: int, col: int, offset: int = 0, **options: Any) -> Tensor:
    return _triangle_indices(row, col, offset, upper=True, **options)
