"""`tensor[key]` and `tensor[key] = value`, and the two primitives under all indexing by tensors."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from distnn.autograd.aliasing import check_writable, rebase
from distnn.autograd.graph import attach, parents_of, record
from distnn.core import dtypes
from distnn.core.binding import method
from distnn.core.size import axis_of, broadcast
from distnn.core.tensor import Tensor, wrap, wrap_result
from distnn.ops.creation import arange, as_tensor
from distnn.ops.declaration import op
from distnn.ops.views import sliced

_ALL = slice(None)


def _arrangement(ndim: int, axes: Sequence[int], index_ndim: int) -> tuple[list[int], list[int]]:
    """(the order that puts the indexed axes first, the order that takes a kernel's result to the user's)

    The indices' dimensions stand where the indexed axes stood if those were neighbours, and otherwise first.
    """
    others = [axis for axis in range(ndim) if axis not in axes]
    before = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    rest = list(range(index_ndim, index_ndim + len(others)))
    return [*axes, *others], [*rest[:before], *range(index_ndim), *rest[before:]]


def _index_shape(indices: Sequence[Tensor]) -> tuple[int, ...]:
    shapes = [index._array.shape for index in indices]
    try:
        return shapes[0] if len(shapes) == 1 else broadcast(shapes)
    except RuntimeError:
        raise IndexError(
            f"shape mismatch: indexing tensors could not be broadcast together with shapes {shapes}"
        ) from None


def take_at(input: Tensor, axes: Sequence[int], indices: Sequence[Tensor]) -> Tensor:
    """The elements at int64 `indices`, one for each of the rising `axes`."""
    front, back = _arrangement(input._array.ndim, axes, len(_index_shape(indices)))
    array = input._device.kernels.take(input._array.transpose(front), [index._array for index in indices], axes)
    result = wrap_result(array.transpose(back), input._device)
    return record(result, index_backward, (input,), input._array.shape, axes, *indices)


def index_backward(
    grad: Tensor, needs: Any, shape: tuple[int, ...], axes: Sequence[int], *indices: Tensor
) -> tuple[Tensor]:
    return (put_at(grad.new_zeros(shape), axes, indices, grad, accumulate=True),)


def put_at(target: Tensor, axes: Sequence[int], indices: Sequence[Tensor], values: Tensor, accumulate: bool) -> Tensor:
    """Write, or add, `values` in place where `take_at` would read. They have the target's dtype and device."""
    index_shape, kernels = _index_shape(indices), target._device.kernels
    front, back = _arrangement(target._array.ndim, axes, len(index_shape))
    array = target._array.transpose(front)
    in_kernel_order = index_shape + array.shape[len(axes) :]
    values = _fitted(values, tuple(in_kernel_order[axis] for axis in back))
    parents = parents_of((target, values))
    check_writable(target, parents is not None)
    source, *places = (x._array for x in (values, *indices))
    source, *places = (kernels.copy(x) if kernels.xp.may_share_memory(x, array) else x for x in (source, *places))
    kernels.put(array, places, source.transpose(sorted(range(len(back)), key=back.__getitem__)), accumulate, axes)
    target._storage.version += 1
    if parents is not None:
        old_node = target._node
        rebase(attach(target, index_put_backward, parents, axes, accumulate, *indices), old_node)
    return target


def index_put_backward(
    grad: Tensor, needs: Any, axes: Sequence[int], accumulate: bool, *indices: Tensor
) -> tuple[Any, Any]:
    kept = grad if accumulate or not needs[0] else put_at(grad.clone(), axes, indices, grad.new_zeros(()), False)
    return kept, needs[1] and take_at(grad, axes, indices)


def _fitted(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Assigned values may have extra leading dimensions of size one."""
    own = values._array.shape
    if own == shape:
        return values
    while len(own) > len(shape) and own[0] == 1:
        own = own[1:]
    if len(own) > len(shape) or any(size not in (1, wanted) for size, wanted in zip(own[::-1], shape[::-1])):
        raise RuntimeError(
            f"shape mismatch: value tensor of shape {list(values.shape)} "
            f"cannot be broadcast to indexing result of shape {list(shape)}"
        )
    return (values if own == values._array.shape else values.reshape(own)).expand(shape)


def _plain_slice(part: slice) -> slice:
    start, stop, step = (
        None if bound is None else operator.index(bound) for bound in (part.start, part.stop, part.step)
    )
    if step is not None and step <= 0:
        raise ValueError(f"step must be greater than zero, but got {step}")
    return slice(start, stop, step)


def _normalised(part: Any, like: Tensor) -> Any:
    """An int, a slice, None, `...`, or an int64 or bool tensor."""
    if type(part) is int or part is None or part is ...:
        return part
    if type(part) is slice:
        return _plain_slice(part)
    if isinstance(part, list | tuple | range):
        part = as_tensor(part, None if len(part) else dtypes.int64)
    elif isinstance(part, bool | np.bool_ | np.ndarray):
        part = as_tensor(part)
    if not isinstance(part, Tensor):
        if hasattr(part, "__index__"):
            return operator.index(part)
        raise IndexError(f"an index is an integer, a slice, `...`, None, a list or a tensor, not {type(part).__name__}")
    if part.dtype in (dtypes.bool_, dtypes.uint8):
        return part.to(like._device, dtypes.bool_)
    if part.is_floating_point():
        raise IndexError(f"tensors used as indices must be long, int, byte or bool tensors, not {part.dtype}")
    return part.to(like._device, dtypes.int64) if part._array.ndim else int(part)


def _parse(input: Tensor, key: Any) -> tuple[tuple[Any, ...], list[int], list[Tensor]]:
    """(key for `sliced`, the axes of that view that tensors index, their int64 or bool indices)"""
    if (
        type(key) is list
        and len(key) < 32
        and any(isinstance(part, Tensor | list | slice | tuple) or part is None or part is ... for part in key)
    ):
        key = tuple(key)  # PyTorch reads such a list as a tuple
    parts = [_normalised(part, input) for part in (key if isinstance(key, tuple) else (key,))]
    widths = [
        0
        if part is None or part is ...
        else part._array.ndim
        if isinstance(part, Tensor) and part.dtype is dtypes.bool_
        else 1
        for part in parts
    ]
    spare = input._array.ndim - sum(widths)
    if spare < 0:
        raise IndexError(f"too many indices for tensor of dimension {input._array.ndim}: got {sum(widths)}")
    basic: list[Any] = []
    axes, indices, axis = [], [], 0
    for part, width in zip(parts, widths):
        if part is ...:
            basic += [_ALL] * spare
            axis, spare = axis + spare, 0
        elif isinstance(part, Tensor):
            basic += [_ALL] * width or [None]
            axes.append(axis)
            indices.append(part if width else part.reshape(1))
            axis += width or 1
        else:
            basic.append(part)
            axis += type(part) is not int
    return (*basic, ...), axes, indices


def _without_masks(view: Tensor, axes: list[int], indices: list[Tensor]) -> tuple[list[int], list[Tensor]]:
    all_axes: list[int] = []
    all_indices: list[Tensor] = []
    for axis, index in zip(axes, indices):
        parts = nonzero(_checked_mask(view, axis, index), as_tuple=True) if index.dtype is dtypes.bool_ else (index,)
        all_axes += range(axis, axis + len(parts))
        all_indices += parts
    return all_axes, all_indices


def _checked_mask(view: Tensor, axis: int, mask: Tensor) -> Tensor:
    if mask._array.shape != view._array.shape[axis : axis + mask._array.ndim]:
        raise IndexError(
            f"The shape of the mask {list(mask.shape)} does not match the shape of the indexed tensor "
            f"{list(view.shape)} at index {axis}"
        )
    return mask


def _basic_view(input: Tensor, basic: tuple[Any, ...]) -> Tensor:
    return input if all(part is ... or part == _ALL for part in basic) else sliced(input, basic)


@method()
def __getitem__(self: Tensor, key: Any) -> Tensor:
    if type(key) is int:
        return sliced(self, (key, ...))
    basic, axes, indices = _parse(self, key)
    if not indices:
        return sliced(self, basic)
    view = _basic_view(self, basic)
    return take_at(view, *_without_masks(view, axes, indices))


@method()
def __setitem__(self: Tensor, key: Any, value: Any) -> None:
    basic, axes, indices = _parse(self, key)
    view = _basic_view(self, basic)
    is_number = isinstance(value, int | float | np.generic)
    if not indices:
        view.copy_(value if is_number else _fitted(as_tensor(value, None, self._device), view._array.shape))
    elif is_number and len(indices) == 1 and indices[0].dtype is dtypes.bool_:
        mask = _checked_mask(view, axes[0], indices[0])
        view.masked_fill_(mask.reshape(mask.shape + (1,) * (view.ndim - axes[0] - mask.ndim)), value)
    else:
        values = self.new_full((), value) if is_number else as_tensor(value, self.dtype, self._device)
        put_at(view, *_without_masks(view, axes, indices), values, accumulate=False)


@op()
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    xp, array = input._device.kernels.xp, input._array
    if as_tuple:
        return tuple(wrap(found, input._device) for found in xp.nonzero(xp.atleast_1d(array)))
    return wrap(xp.ascontiguousarray(xp.argwhere(array)), input._device)


def grid_indices(index: Tensor, axis: int) -> list[Tensor]:
    """Indices for all axes that pick `index` along one axis and stay in place along the others."""
    shape = index._array.shape
    return [
        index if other == axis else arange(size, device=index._device).view(size, *[1] * (len(shape) - other - 1))
        for other, size in enumerate(shape)
    ]


@op()
def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    axis = axis_of(dim, input.ndim)
    if index.dtype not in (dtypes.int32, dtypes.int64) and index.numel():
        raise RuntimeError(f"gather(): Expected dtype int32/int64 for index, but got {index.dtype}")
    if not index.numel():
        return input.flatten()[:0].reshape(index.shape)
    source, picks = (x if x.ndim else x.view(1) for x in (input, index.long()))
    sizes = enumerate(zip(picks.shape, source.shape))
    if source.ndim != picks.ndim or any(count > size for other, (count, size) in sizes if other != axis):
        raise RuntimeError(
            f"gather(): index {list(index.shape)} does not fit input {list(input.shape)} apart from dimension {axis}"
        )
    for extreme in (int(picks.min()), int(picks.max())):
        if not 0 <= extreme < source.shape[axis]:
            raise RuntimeError(f"index {extreme} is out of bounds for dimension {axis} with size {source.shape[axis]}")
    picked = take_at(source, range(source.ndim), grid_indices(picks, axis))
    return picked if index.ndim else picked.view(())
