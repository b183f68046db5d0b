"""Reading and writing along one dimension: the gather, scatter and `index_*` families."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from distnn.autograd.aliasing import check_writable, rebase
from distnn.autograd.graph import attach, parents_of, record
from distnn.core import dtypes
from distnn.core.binding import bind
from distnn.core.size import axis_of
from distnn.core.tensor import Tensor, common_device, same_dtype, wrap
from distnn.ops.creation import number_for
from distnn.ops.declaration import op
from distnn.ops.formats import blank_result
from distnn.ops.views import sliced

_REDUCTIONS = {
    "sum": "sum",
    "prod": "prod",
    "mean": "mean",
    "amax": "amax",
    "amin": "amin",
    "max": "amax",
    "min": "amin",
}
_INT64 = dtypes.int64.numpy


def gathered(input: Tensor, axis: int, index: Tensor, wraps: bool = False) -> Tensor:
    """`gather`, for an int64 index whose shape is known to fit. With `wraps`, it may count from the end."""
    result = blank_result(input, index._array.shape)
    input._device.kernels.read_along(result._array, input._array, axis, index._array, wraps)
    return record(result, gather_backward, (input,), input._array.shape, axis, index, wraps)


def gather_backward(
    grad: Tensor, needs: Any, shape: tuple[int, ...], axis: int, index: Tensor, wraps: bool
) -> tuple[Tensor]:
    total, kernels = blank_result(grad, shape, zeroed=True), grad._device.kernels
    kernels.write_along(total._array, axis, index._array, grad._array, "sum", wraps)
    return (record(total, scatter_backward, (None, grad), axis, "sum", wraps, index),)


def write_indexed(
    target: Tensor, values: Tensor, indices: Sequence[Tensor], write: Callable[..., None], backward: Any, *saved: Any
) -> Tensor:
    """Change `target` in place by `write(values, *indices)`, on arrays. `backward` gets `saved`, then the indices."""
    parents, kernels, array = parents_of((target, values)), target._device.kernels, target._array
    check_writable(target, parents is not None)
    arrays = [x._array for x in (values, *indices)]
    target._storage.version += 1
    write(*[kernels.copy(x) if kernels.xp.may_share_memory(x, array) else x for x in arrays])
    if parents is not None:
        old_node = target._node
        rebase(attach(target, backward, parents, *saved, *indices), old_node)
    return target


def scatter_into(target: Tensor, axis: int, index: Tensor, values: Tensor, action: str, wraps: bool = False) -> Tensor:
    """In place, "write" or "sum" `values`, of the index's shape and the target's dtype, where `gathered` would read."""

    def write(source: Any, places: Any) -> None:
        target._device.kernels.write_along(target._array, axis, places, source, action, wraps)

    return write_indexed(target, values, (index,), write, scatter_backward, axis, action, wraps)


def scatter_backward(grad: Tensor, needs: Any, axis: int, action: str, wraps: bool, index: Tensor) -> tuple[Any, Any]:
    kept = _filled(grad.clone(), axis, index, 0, wraps) if needs[0] and action == "write" else grad
    return kept, needs[1] and gathered(grad, axis, index, wraps)


def _everywhere(value: Any, like: Tensor, index: Tensor) -> Tensor:
    """A number or a scalar tensor, as values for each of the index's elements."""
    single = value.to(like._device, like.dtype) if isinstance(value, Tensor) else like.new_full((), value)
    return single.expand(index._array.shape)


def _filled(target: Tensor, axis: int, index: Tensor, value: Any, wraps: bool = False) -> Tensor:
    return scatter_into(target, axis, index, _everywhere(value, target, index), "write", wraps)


def _combined(input: Tensor, axis: int, index: Tensor, values: Tensor, action: str) -> Tensor:
    """A copy of `input` into which `values` are combined by "prod", "amax" or "amin"."""
    kernels = input._device.kernels
    result = wrap(kernels.copy(input._array), input._device)
    kernels.write_along(result._array, axis, index._array, values._array, action)
    backward = scatter_product_backward if action == "prod" else scatter_extreme_backward
    return record(result, backward, (input, values), input, axis, index, values, result)


def scatter_extreme_backward(
    grad: Tensor, needs: Any, input: Tensor, axis: int, index: Tensor, values: Tensor, result: Tensor
) -> tuple[Tensor, Tensor]:
    """Ties share the gradient evenly."""
    input_wins, value_wins = (input == result).to(grad.dtype), (values == gathered(result, axis, index)).to(grad.dtype)
    share = grad / scatter_into(input_wins.clone(), axis, index, value_wins, "sum")
    return input_wins * share, value_wins * gathered(share, axis, index)


def scatter_product_backward(
    grad: Tensor, needs: Any, input: Tensor, axis: int, index: Tensor, values: Tensor, result: Tensor
) -> tuple[Tensor, Tensor]:
    """A factor's gradient is the product of the others. A lone zero is left out of it, not divided out."""
    is_zero = values == 0
    zeros = scatter_into(index.new_zeros(input.shape), axis, index, is_zero.long(), "sum")
    is_lone = is_zero & (gathered(zeros, axis, index) == 1)
    without_lone = _combined(input, axis, index, values.masked_fill(is_lone, 1), "prod")
    others = gathered(grad * result, axis, index) / values.masked_fill(is_zero, 1)
    return (
        grad * _combined(input.new_ones(input.shape), axis, index, values, "prod"),
        is_lone._choose(gathered(grad * without_lone, axis, index), others),
    )


def _neutral(action: str, dtype: dtypes.dtype) -> Any:
    if action not in ("amax", "amin"):
        return int(action == "prod")
    if dtype is dtypes.bool_:
        return action == "amin"
    limits = dtypes.LIMITS[dtype]
    lowest, highest = (-math.inf, math.inf) if dtype.is_floating_point else (limits.min, limits.max)
    return lowest if action == "amax" else highest


def _reduce_into(target: Tensor, axis: int, index: Tensor, values: Tensor, action: str, include_self: bool) -> None:
    if not include_self:
        values = values.clone() if values._storage is target._storage else values
        _filled(target, axis, index, _neutral(action, target.dtype))
    if action not in ("write", "sum", "mean"):
        values = values.clone() if values._storage is target._storage else values
        target.copy_(_combined(target.clone(), axis, index, values, action))
        return
    scatter_into(target, axis, index, values, "sum" if action == "mean" else action)
    if action == "mean":
        counts = index.new_full(target.shape, int(include_self))
        counts = scatter_into(counts, axis, index, _everywhere(1, counts, index), "sum").clamp_(min=1)
        target.copy_(target.div(counts, rounding_mode=None if target.is_floating_point() else "floor"))


def _reduction(name: str, given: str, known: dict[str, str]) -> str:
    if given not in known:
        raise RuntimeError(f"{name}(): reduce must be one of {list(known)}, not {given!r}")
    return known[given]


def _with_a_dimension(tensor: Tensor) -> Tensor:
    return tensor if tensor._array.ndim else tensor.view(1)


def _long_index(name: str, input: Tensor, index: Tensor) -> Tensor:
    common_device(input, index)
    if index._array.dtype == _INT64:
        return index
    if index.dtype is not dtypes.int32 and index._array.size:
        raise RuntimeError(f"{name}(): Expected dtype int32/int64 for index, but got {index.dtype}")
    return index.long()


def _elementwise_index(name: str, input: Tensor, dim: int, index: Tensor) -> tuple[int, Tensor]:
    """(axis, index) for `gather` and `scatter`, whose index has an element for each one that moves."""
    index = _with_a_dimension(_long_index(name, input, index))
    shape, picks = input._array.shape or (1,), index._array.shape
    axis = axis_of(dim, len(shape))
    if not index._array.size and len(picks) != len(shape):
        return axis, index.new_empty((0,) * len(shape))
    if index._array.size and not _fits(picks, shape, axis):
        raise RuntimeError(
            f"{name}(): index {list(picks)} does not fit input {list(shape)} apart from dimension {axis}"
        )
    return axis, index


def _fits(inner: tuple[int, ...], outer: tuple[int, ...], free_axis: int | None = None) -> bool:
    if len(inner) != len(outer):
        return False
    return not [axis for axis in range(len(inner)) if inner[axis] > outer[axis] and axis != free_axis]


@op()
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    """`result[i, j, k] = input[i, index[i, j, k], k]`, for `dim=1`. The gradient is always dense."""
    axis, picks = _elementwise_index("gather", input, dim, index)
    try:
        result = gathered(_with_a_dimension(input), axis, picks)
    except IndexError as error:
        raise RuntimeError(str(error)) from None
    return result if picks._array.shape == index._array.shape else result.view(index.shape)


def _scatter(name: str, target: Tensor, dim: int, index: Tensor, src: Any, action: str, include_self: bool) -> Tensor:
    axis, index = _elementwise_index(name, target, dim, index)
    if isinstance(src, Tensor):
        common_device(target, src)
        same_dtype(name, target, src)
        values, shape = _with_a_dimension(src), index._array.shape
        if not index._array.size:
            values = values.flatten()[:0].view(shape)
        elif values._array.shape != shape:
            if not _fits(shape, values._array.shape):
                raise RuntimeError(f"{name}(): index {list(shape)} does not fit src {list(src.shape)}")
            values = sliced(values, (*map(slice, shape), ...))
    else:
        values = _everywhere(number_for(target.dtype, src), target, index)
    try:
        _reduce_into(_with_a_dimension(target), axis, index, values, action, include_self)
    except IndexError as error:
        raise RuntimeError(str(error)) from None
    return target


def with_copying_form(in_place: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Bind the method `name_`, and publish `name`, which does the same to a copy."""

    def copying(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return in_place(input.clone(), *args, **kwargs)

    copying.__name__ = copying.__qualname__ = in_place.__name__.removesuffix("_")
    copying.__doc__ = in_place.__doc__
    op()(copying)
    bind(in_place.__name__, in_place)
    return in_place


@with_copying_form
def scatter_(
    self: Tensor, dim: int, index: Tensor, src: Any = None, *, value: Any = None, reduce: str | None = None
) -> Tensor:
    """`self[i, index[i, j, k], k] = src[i, j, k]`, for `dim=1`. Of repeated indices, the last one wins."""
    action = "write" if reduce is None else _reduction("scatter", reduce, {"add": "sum", "multiply": "prod"})
    return _scatter("scatter", self, dim, index, value if src is None else src, action, True)


@with_copying_form
def scatter_add_(self: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return _scatter("scatter_add", self, dim, index, src, "sum", True)


@with_copying_form
def scatter_reduce_(
    self: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    action = _reduction("scatter_reduce", reduce, _REDUCTIONS)
    return _scatter("scatter_reduce", self, dim, index, src, action, include_self)


def _slice_index(name: str, input: Tensor, dim: int, index: Tensor) -> tuple[int, Tensor]:
    """(axis, index) for the `index_*` ops: their vector names whole slices, so it repeats along the other axes."""
    index = _long_index(name, input, index)
    vector, shape = index._array, list(input._array.shape or (1,))
    if vector.ndim > 1:
        raise IndexError(f"{name}(): Index is supposed to be a vector, but has shape {list(vector.shape)}")
    axis, strides = axis_of(dim, len(shape)), [0] * len(shape)
    shape[axis], strides[axis] = vector.size, vector.strides[0] if vector.ndim else 0
    return axis, wrap(index._device.kernels.restrided(vector, shape, strides), index._device, index._storage)


def _slices(name: str, target: Tensor, source: Tensor, index: Tensor) -> Tensor:
    common_device(target, source)
    same_dtype(name, target, source)
    source = _with_a_dimension(source)
    if source._array.shape != index._array.shape:
        raise RuntimeError(
            f"{name}(): source must have a slice for each index, which makes shape {list(index.shape)}, "
            f"but has shape {list(source.shape)}"
        )
    return source


@op()
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    axis, picks = _slice_index("index_select", input, dim, index)
    if input._array.ndim:
        return gathered(input, axis, picks)
    if picks._array.size != 1:
        raise RuntimeError(f"index_select(): Index to scalar can have only 1 value, got {picks._array.size}")
    return gathered(input.view(1), axis, picks).view(())


@with_copying_form
def index_add_(self: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    axis, index = _slice_index("index_add", self, dim, index)
    values = _slices("index_add", self, source, index)
    values = values if alpha == 1 else values * number_for(self.dtype, alpha)
    scatter_into(_with_a_dimension(self), axis, index, values, "sum")
    return self


@with_copying_form
def index_copy_(self: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    axis, index = _slice_index("index_copy", self, dim, index)
    scatter_into(_with_a_dimension(self), axis, index, _slices("index_copy", self, source, index), "write")
    return self


@with_copying_form
def index_fill_(self: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    if isinstance(value, Tensor) and value.ndim:
        raise RuntimeError(f"index_fill only supports a 0-dimensional value tensor, but got shape {list(value.shape)}")
    target, (axis, index) = _with_a_dimension(self), _slice_index("index_fill", self, dim, index)
    if isinstance(value, Tensor) and value.requires_grad:  # a repeated index counts once towards its gradient
        target.masked_fill_(_filled(index.new_zeros(target.shape, dtype=bool), axis, index, True, wraps=True), value)
    else:
        _filled(target, axis, index, value, wraps=True)
    return self


@with_copying_form
def index_reduce_(
    self: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    axis, index = _slice_index("index_reduce", self, dim, index)
    values, action = _slices("index_reduce", self, source, index), _reduction("index_reduce", reduce, _REDUCTIONS)
    _reduce_into(_with_a_dimension(self), axis, index, values, action, include_self)
    return self
