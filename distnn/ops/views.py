"""Ops whose results share their input's memory."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from distnn.autograd.aliasing import record_view
from distnn.autograd.graph import record
from distnn.core import dtypes
from distnn.core.binding import bind, method
from distnn.core.size import Size, axes_of, axis_of, broadcast, integers, new_shape
from distnn.core.tensor import Tensor, wrap
from distnn.ops.creation import arange
from distnn.ops.declaration import op


@functools.lru_cache(4096)
def _resolved(shape: tuple[int, ...], count: int) -> tuple[int, ...]:
    """`shape` with its -1, if any, worked out."""
    known = math.prod(shape)
    if known == count and (not shape or min(shape) >= 0):
        return shape
    if shape.count(-1) > 1:
        raise RuntimeError(f"only one dimension can be inferred, but got shape {list(shape)}")
    if -1 in shape and known == count == 0:
        raise RuntimeError(f"cannot reshape tensor of 0 elements into shape {list(shape)}: -1 could be any size")
    if min(shape, default=0) != -1 or not known or count % known:
        raise RuntimeError(f"shape '{list(shape)}' is invalid for input of size {count}")
    return tuple(count // -known if size == -1 else size for size in shape)


def view_backward(grad: Tensor, needs: Any, shape: tuple[int, ...]) -> tuple[Tensor]:
    return (reshaped(grad, shape),)


def reshaped(input: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`reshape`, for a shape that is known to be right."""
    kernels = input._device.kernels
    array = kernels.reshaped(input._exposed(), shape)
    if array is not None:
        return record_view(input, array, view_backward, input._array.shape)
    result = wrap(kernels.copy(input._array).reshape(shape), input._device)
    return record(result, view_backward, (input,), input._array.shape)


@op()
def reshape(input: Tensor, *sizes: Any, shape: Any = None) -> Tensor:
    return reshaped(input, _resolved(integers(sizes if shape is None else (shape,)), input._array.size))


def _reinterpreted(input: Tensor, dtype: dtypes.dtype) -> Tensor:
    """The same bits as another dtype, outside the graph. The last dimension changes with the size of an element."""
    array, size = input._exposed(), dtype.itemsize
    if dtype is input.dtype:
        return view(input, array.shape)
    if size != array.itemsize:
        spans = (input.storage_offset(), *input.shape[-1:], *input.stride()[:-1])
        if not array.ndim or input.stride(-1) != 1 or any(span * array.itemsize % size for span in spans):
            raise RuntimeError(
                f"cannot view {input.dtype} of shape {list(input.shape)} and stride {list(input.stride())} as {dtype}: "
                "the last dimension must be contiguous, and every row must start and end on a whole new element"
            )
    return wrap(array.view(dtype.numpy), input._device, input._storage)


@method()
def view(self: Tensor, *sizes: Any, size: Any = None, dtype: Any = None) -> Tensor:
    """`view(*shape)` or `view(dtype)`"""
    if dtype is not None or (sizes and type(sizes[0]) is dtypes.dtype):
        return _reinterpreted(self, dtypes.checked(dtype or sizes[0], self.dtype))
    shape = _resolved(integers(sizes if size is None else (size,)), self._array.size)
    array = self._device.kernels.reshaped(self._exposed(), shape)
    if array is None:
        raise RuntimeError(
            f"view size {list(shape)} is not compatible with input tensor's size {list(self.shape)} "
            f"and stride {list(self.stride())}. Use .reshape(...) instead."
        )
    return record_view(self, array, view_backward, self._array.shape)


@method()
def view_as(self: Tensor, other: Tensor) -> Tensor:
    return view(self, other._array.shape)


@method()
def reshape_as(self: Tensor, other: Tensor) -> Tensor:
    return reshape(self, other._array.shape)


@op()
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    if input.is_quantized:
        return input.flatten(start_dim, end_dim)
    shape = input._array.shape
    first, last = axis_of(start_dim, len(shape)), axis_of(end_dim, len(shape))
    if first > last:
        raise RuntimeError(f"flatten() has invalid args: start_dim {start_dim} cannot come after end_dim {end_dim}")
    if first == last and shape:
        return input
    return reshaped(input, shape[:first] + (math.prod(shape[first : last + 1]),) + shape[last + 1 :])


@op()
def ravel(input: Tensor) -> Tensor:
    return reshaped(input.contiguous(), (input._array.size,))


@op()
def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    (axis, size), shape = indexed_axis(input, dim, "unflatten", IndexError), input._array.shape
    if not len(sizes):
        raise RuntimeError("unflatten: sizes must be non-empty")
    return reshaped(input, shape[:axis] + _resolved(integers((sizes,)), size) + shape[axis + 1 :])


def _at_least(tensors: tuple[Any, ...], widen: Callable[[Tensor], Tensor]) -> Any:
    if len(tensors) == 1 and isinstance(tensors[0], Tensor):
        return widen(tensors[0])
    return tuple(map(widen, tensors[0] if len(tensors) == 1 else tensors))


@op(method=False)
def atleast_1d(*tensors: Any) -> Any:
    return _at_least(tensors, lambda x: x if x.ndim else unsqueeze(x, 0))


@op(method=False)
def atleast_2d(*tensors: Any) -> Any:
    return _at_least(tensors, lambda x: x if x.ndim > 1 else unsqueeze(atleast_1d(x), 0))


@op(method=False)
def atleast_3d(*tensors: Any) -> Any:
    return _at_least(tensors, lambda x: x if x.ndim > 2 else unsqueeze(atleast_2d(x), 2))


@op()
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    shape = input._array.shape
    axis = axis_of(dim, len(shape) + 1)
    return record_view(input, input._exposed().reshape(shape[:axis] + (1,) + shape[axis:]), view_backward, shape)


@op()
def squeeze(input: Tensor, *dims: Any, dim: Any = None) -> Tensor:
    shape = input._array.shape
    axes = axes_of(integers(dims or (dim,)), len(shape)) if dims or dim is not None else range(len(shape))
    return reshaped(input, tuple(size for axis, size in enumerate(shape) if size != 1 or axis not in axes))


def permute_backward(grad: Tensor, needs: Any, order: Sequence[int]) -> tuple[Tensor]:
    return (permuted(grad, sorted(range(len(order)), key=order.__getitem__)),)


def permuted(input: Tensor, order: Sequence[int]) -> Tensor:
    return record_view(input, input._exposed().transpose(order), permute_backward, order)


@functools.lru_cache(1024)
def _permutation(order: tuple[int, ...], ndim: int) -> tuple[int, ...]:
    if len(order) != ndim:
        raise RuntimeError(f"permute: a tensor of {ndim} dimensions cannot take the order {list(order)}")
    return axes_of(order, ndim)


@op()
def permute(input: Tensor, *order: Any, dims: Any = None) -> Tensor:
    order = _permutation(integers(order if dims is None else (dims,)), input._array.ndim)
    return record_view(input, input._exposed().transpose(order), permute_backward, order)


def transpose_backward(grad: Tensor, needs: Any, dim0: int, dim1: int) -> tuple[Tensor]:
    return (transpose(grad, dim0, dim1),)


@op("transpose", "swapdims")
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    array = input._exposed()
    try:
        swapped = array.swapaxes(dim0, dim1)
    except IndexError:  # unless a scalar is left as it is, `axis_of` raises the error that users know
        axis_of(dim0, array.ndim)
        axis_of(dim1, array.ndim)
        swapped = array[...]
    return record_view(input, swapped, transpose_backward, dim0, dim1)


@op()
def swapaxes(input: Tensor, axis0: int, axis1: int) -> Tensor:
    return transpose(input, axis0, axis1)


@op()
def t(input: Tensor) -> Tensor:
    if input._array.ndim > 2:
        raise RuntimeError(f"t() expects a tensor with <= 2 dimensions, but self is {input._array.ndim}D")
    return _reversed_axes(input)


def _reversed_axes(self: Tensor) -> Tensor:
    return permuted(self, range(self._array.ndim)[::-1])


def _matrix_transposed(self: Tensor) -> Tensor:
    if self._array.ndim == 1:
        raise RuntimeError("tensor.mT is only supported on matrices or batches of matrices. Got 1-D tensor.")
    return transpose(self, -2, -1) if self._array.ndim else self


bind("T", property(_reversed_axes))
bind("mT", property(_matrix_transposed))
bind("H", property(t))
bind("mH", property(_matrix_transposed))
op("adjoint")(_matrix_transposed)


@op("movedim", "moveaxis")
def movedim(input: Tensor, source: Any, destination: Any) -> Tensor:
    ndim = input._array.ndim
    sources, places = axes_of(source, ndim), axes_of(destination, ndim)
    if len(sources) != len(places):
        raise RuntimeError(f"movedim: source {source} and destination {destination} must have as many dims")
    order = [axis for axis in range(ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources)) if ndim else ():
        order.insert(place, axis)
    return permuted(input, order)


def expand_backward(grad: Tensor, needs: Any) -> tuple[Tensor]:
    return (grad,)


@functools.lru_cache(4096)
def _expansion(wanted: tuple[int, ...], own: tuple[int, ...], steps: tuple[int, ...]) -> tuple[list[int], list[int]]:
    """(shape, strides)"""
    added = len(wanted) - len(own)
    if added < 0:
        raise RuntimeError(f"expand: {list(wanted)} has fewer dimensions than the tensor's shape {list(own)}")
    shape, strides = [], []
    for dim, (new, old, stride) in enumerate(zip(wanted, (1,) * added + own, (0,) * added + steps)):
        new = old if new == -1 and dim >= added else new
        if new < 0 or old not in (1, new):
            raise RuntimeError(
                f"The expanded size of the tensor ({new}) must match the existing size ({old}) at non-singleton "
                f"dimension {dim}.  Target sizes: {list(wanted)}.  Tensor sizes: {list(own)}"
            )
        shape.append(new)
        strides.append(stride if new == old else 0)
    return shape, strides


@method()
def expand(self: Tensor, *sizes: Any, size: Any = None) -> Tensor:
    array = self._exposed()
    shape, strides = _expansion(integers(sizes if size is None else (size,)), array.shape, array.strides)
    return record_view(self, self._device.kernels.restrided(array, shape, strides), expand_backward)


@method()
def expand_as(self: Tensor, other: Tensor) -> Tensor:
    return expand(self, other._array.shape)


@method()
def sum_to_size(self: Tensor, *sizes: Any) -> Tensor:
    """Undo broadcasting from a shape."""
    shape = integers(sizes)
    return self if shape == self._array.shape else (self if self.is_floating_point() else self.long())._sum_to(shape)


@op()
def broadcast_to(input: Tensor, size: Any) -> Tensor:
    return expand(input, size)


@op(method=False)
def broadcast_shapes(*shapes: Any) -> Size:
    return Size(broadcast(new_shape((shape,)) for shape in shapes))


@op(method=False)
def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    shape = broadcast(tensor._array.shape for tensor in tensors)
    return tuple(tensor if tensor._array.shape == shape else expand(tensor, shape) for tensor in tensors)


def unfold_backward(grad: Tensor, needs: Any, shape: tuple[int, ...], axis: int, step: int) -> tuple[Tensor]:
    windows, size = grad.shape[axis], grad.shape[-1]
    starts, within = (arange(count, device=grad._device) for count in (windows, size))
    places = (unsqueeze(starts, 1) * step + within).flatten()
    return (grad.new_zeros(shape).index_add_(axis, places, flatten(movedim(grad, -1, axis + 1), axis, axis + 1)),)


@method()
def unfold(self: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """A view of the windows of `size` that start every `step` along a dimension. Their elements come last."""
    array, (size, step) = self._exposed(), integers((size, step))
    axis = axis_of(dimension, array.ndim)
    if not array.ndim:
        return select(unfold(unsqueeze(self, 0), 0, size, step), 0, 0)
    if not 0 <= size <= array.shape[axis] or step <= 0:
        raise RuntimeError(f"cannot unfold a dimension of size {array.shape[axis]} with size {size} and step {step}")
    shape, strides = [*array.shape, size], [*array.strides, array.strides[axis]]
    shape[axis], strides[axis] = (shape[axis] - size) // step + 1, strides[axis] * step
    windows = self._device.kernels.restrided(array, shape, strides)
    return record_view(self, windows, unfold_backward, array.shape, axis, step)


def sliced(input: Tensor, key: tuple[Any, ...]) -> Tensor:
    """Index with integers, rising slices and None. `key` ends with `...` or holds one, so that NumPy gives a view."""
    return record_view(input, input._exposed()[key], slice_backward, input._array.shape, key)


def slice_backward(grad: Tensor, needs: Any, shape: tuple[int, ...], key: tuple[Any, ...]) -> tuple[Tensor]:
    return (embedded(grad, shape, key),)


def embedded(values: Tensor, shape: tuple[int, ...], key: tuple[Any, ...]) -> Tensor:
    """Zeros of `shape`, with `values` at `key`."""
    kernels = values._device.kernels
    array = kernels.zeros(shape, values._array.dtype)
    kernels.copy_into(array[key], values._array)
    return record(wrap(array, values._device), embed_backward, (values,), key)


def embed_backward(grad: Tensor, needs: Any, key: tuple[Any, ...]) -> tuple[Tensor]:
    return (sliced(grad, key),)


def along(axis: int, index: int | slice) -> tuple[Any, ...]:
    """The key that indexes one axis."""
    return (slice(None),) * axis + (index, ...)


def indexed_axis(input: Tensor, dim: int, name: str, error: type[Exception] = RuntimeError) -> tuple[int, int]:
    """(axis, its size), for an op that needs the tensor to have a dimension."""
    shape = input._array.shape
    if not shape:
        raise error(f"{name}() cannot be applied to a 0-dim tensor.")
    axis = axis_of(dim, len(shape))
    return axis, shape[axis]


@op()
def select(input: Tensor, dim: int, index: int) -> Tensor:
    return sliced(input, along(indexed_axis(input, dim, "select", IndexError)[0], operator.index(index)))


@op()
def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    if isinstance(start, Tensor) and (start.ndim or start.dtype.category != dtypes.INTEGRAL):
        raise RuntimeError(f"start must be a 0-dim integral Tensor, not {start.dtype} {list(start.shape)}")
    (axis, size), (start, length) = indexed_axis(input, dim, "narrow"), integers((start, length))
    if not -size <= start <= size:
        raise IndexError(f"start out of range (expected to be in range of [{-size}, {size}], but got {start})")
    start += size if start < 0 else 0
    if length < 0 or start + length > size:
        raise RuntimeError(f"narrow: start ({start}) + length ({length}) does not fit in dimension size ({size}).")
    return sliced(input, along(axis, slice(start, start + length)))


@method()
def __iter__(self: Tensor) -> Iterator[Tensor]:
    if not self._array.ndim:
        raise TypeError("iteration over a 0-d tensor")
    return iter(self.unbind(0))
