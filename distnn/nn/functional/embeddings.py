"""Looking up rows of a table."""

from typing import Any

from distnn.autograd import no_grad
from distnn.autograd.fusion import fused
from distnn.autograd.graph import record
from distnn.autograd.modes import mode
from distnn.core import dtypes
from distnn.core.tensor import Tensor, common_device
from distnn.ops.creation import arange
from distnn.ops.elementwise import Elementwise
from distnn.ops.indexing import put_at, take_at
from distnn.ops.row_gradient import RowGradient, Spares, spares_of
from distnn_kernels.formula import where

__all__ = ["embedding", "one_hot"]

_MATCHES = Elementwise("one_hot", lambda label, column: where(label == column, 1, 0))


def padding_row(padding_idx: int | None, rows: int, error: type[Exception] = AssertionError) -> int | None:
    if padding_idx is None or padding_idx == 0:
        return padding_idx
    if not -rows <= padding_idx < rows:
        raise error(f"padding_idx must be within num_embeddings, but got {padding_idx} for {rows} rows")
    return padding_idx % rows


def as_indices(indices: Tensor, name: str) -> Tensor:
    if indices.dtype is dtypes.int64:
        return indices
    if indices.dtype is not dtypes.int32:
        raise RuntimeError(f"Expected {name} to be Long or Int, but got {indices.dtype}")
    return indices.long()


def check_rows(indices: Tensor, count: int, error: type[Exception], what: str = "rows") -> None:
    array = indices._array
    if array.size and array.view("u8").max() >= count:  # a negative index is a huge unsigned one
        wrong = array.min() if array.min() < 0 else array.max()
        raise error(f"index out of range: got {int(wrong)}, but there are {count} {what}")


@no_grad()
def renormalize(weight: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> None:
    """Shrink, in place, those of the indexed rows whose norm exceeds `max_norm`."""
    if not indices.numel() or not weight.numel():
        return
    rows = weight[indices]
    norms = rows.norm(norm_type, -1, True)
    weight[indices] = rows.where(~(norms > max_norm), rows * (max_norm / (norms + 1e-7)))


@fused("embedding")
def _embedding(table: Tensor, indices: Tensor, padding: int | None) -> Tensor:
    rows = take_at(table, (0,), (indices,))
    return rows if padding is None else rows.where((indices != padding).unsqueeze(-1), rows.detach())


def look_up(weight: Tensor, indices: Tensor, padding: int | None, by_frequency: bool, sparse: bool) -> Tensor:
    """For checked indices."""
    if not by_frequency and not sparse:
        return _embedding(weight, indices, padding)
    spares = spares_of(weight) if sparse else None
    rows = _embedding(weight.detach(), indices, None)
    return record(rows, embedding_backward, (weight,), indices, weight._array.shape, padding, by_frequency, spares)


def embedding_backward(
    grad: Tensor,
    needs: Any,
    indices: Tensor,
    shape: tuple[int, ...],
    padding: int | None,
    by_frequency: bool,
    spares: Spares | None,
) -> tuple[Tensor]:
    rows, values = indices.reshape(-1), grad.reshape(indices.numel(), shape[1])
    if padding is not None:
        counted = rows != padding
        rows, values = rows[counted], values[counted]
    if by_frequency:
        values = values / rows.bincount()[rows].unsqueeze(1)
    if spares is None or mode.enabled:
        return (put_at(grad.new_zeros(shape), (0,), (rows,), values, accumulate=True),)
    return (RowGradient.summing(values, rows, shape, spares),)


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """Indices (*) and a table (rows, width) give (*, width). Row `padding_idx` gets no gradient."""
    common_device(input, weight)
    shape = weight._array.shape
    if len(shape) != 2:
        raise RuntimeError(f"'weight' must be 2-D, but has shape {list(shape)}")
    padding, indices = padding_row(padding_idx, shape[0]), as_indices(input, "indices")
    check_rows(indices, shape[0], IndexError)
    if max_norm is not None:
        renormalize(weight, indices, max_norm, norm_type)
    return look_up(weight, indices, padding, scale_grad_by_freq, sparse)


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Classes (*) give int64 (*, num_classes). By default there are just enough classes for the largest."""
    if tensor.dtype is not dtypes.int64:
        raise RuntimeError(f"one_hot is only applicable to index tensor of type LongTensor, but got {tensor.dtype}")
    if not tensor.numel() and num_classes <= 0:
        raise RuntimeError("Can not infer total number of classes from empty tensor.")
    if num_classes == -1:
        num_classes = max(int(tensor.max()) + 1, 0)
    check_rows(tensor, num_classes, RuntimeError, "classes")
    return _MATCHES(tensor.contiguous().unsqueeze(-1), arange(num_classes, device=tensor._device))
