"""`tensor[key]` and `tensor[key] = value`, and the two primitives under all indexing by tensors."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from distnn.autograd.graph import record
from distnn.core import dtypes
from distnn.core.binding import method
from distnn.core.size import axis_of, broadcast
from distnn.core.tensor import Tensor, common_device, same_dtype, wrap
from distnn.ops.creation import arange, as_tensor
from distnn.ops.declaration import op
from distnn.ops.scattering import gather, gathered, with_copying_form, write_indexed
from distnn.ops.views import flatten, sliced

_ALL = slice(None)
_NUMBERS = (int, float, np.generic)
_PLAIN_BOUNDS = frozenset([int, type(None)])


def _index_shape(indices: Sequence[Tensor]) -> tuple[int, ...]:
    shapes = [index._array.shape for index in indices]
    try:
        return shapes[0] if len(shapes) == 1 else broadcast(shapes)
    except RuntimeError:
        raise IndexError(
            f"shape mismatch: indexing tensors could not be broadcast together with shapes {shapes}"
        ) from None


def _selected_shape(shape: tuple[int, ...], axes: Sequence[int], indices: Sequence[Tensor]) -> tuple[int, ...]:
    """The indices' dimensions stand where the indexed axes stood if those were neighbours, and otherwise first."""
    others = tuple(size for axis, size in enumerate(shape) if axis not in axes)
    before = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    return others[:before] + _index_shape(indices) + others[before:]


def take_at(input: Tensor, axes: Sequence[int], indices: Sequence[Tensor]) -> Tensor:
    """The elements at int64 `indices`, one for each of the rising `axes`."""
    try:
        array = input._device.kernels.take(input._array, [index._array for index in indices], axes)
    except ValueError:
        _index_shape(indices)  # raises the error that users know
        raise
    return record(wrap(array, input._device), index_backward, (input,), input._array.shape, axes, *indices)


def index_backward(
    grad: Tensor, needs: Any, shape: tuple[int, ...], axes: Sequence[int], *indices: Tensor
) -> tuple[Tensor]:
    kernels = grad._device.kernels
    total = kernels.zeros(shape, grad._array.dtype)
    kernels.put(total, [index._array for index in indices], grad._array, True, axes)
    return (record(wrap(total, grad._device), index_put_backward, (None, grad), axes, True, *indices),)


def put_at(target: Tensor, axes: Sequence[int], indices: Sequence[Tensor], values: Tensor, accumulate: bool) -> Tensor:
    """Write, or add, `values` in place where `take_at` would read. They have the target's dtype and device."""
    values = _fitted(values, _selected_shape(target._array.shape, axes, indices))

    def write(source: Any, *places: Any) -> None:
        target._device.kernels.put(target._array, places, source, accumulate, axes)

    return write_indexed(target, values, indices, write, index_put_backward, axes, accumulate)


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
    if part.start is part.stop is part.step is None:
        return part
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
    if isinstance(part, (list, tuple, range)):
        part = as_tensor(part, None if len(part) else dtypes.int64)
    elif isinstance(part, (bool, np.bool_, np.ndarray)):
        part = as_tensor(part)
    if not isinstance(part, Tensor):
        if hasattr(part, "__index__"):
            return operator.index(part)
        raise IndexError(f"an index is an integer, a slice, `...`, None, a list or a tensor, not {type(part).__name__}")
    if part.is_floating_point():
        raise IndexError(f"tensors used as indices must be long, int, byte or bool tensors, not {part.dtype}")
    part = part if part._device is like._device else part.to(like._device)
    if part.dtype in (dtypes.bool_, dtypes.uint8):
        return part.bool()
    return part.long() if part._array.ndim else int(part)


def _width(part: Any) -> int:
    """How many dimensions a normalised part of a key indexes."""
    if isinstance(part, Tensor) and part.dtype is dtypes.bool_:
        return part._array.ndim
    return 0 if part is None or part is ... else 1


def _parse(input: Tensor, key: Any) -> tuple[tuple[Any, ...], list[int], list[Tensor]]:
    """(key for `sliced`, the axes of that view that tensors index, their int64 or bool indices)"""
    if (
        type(key) is list
        and len(key) < 32
        and any(isinstance(part, Tensor | list | slice | tuple) or part is None or part is ... for part in key)
    ):
        key = tuple(key)  # PyTorch reads such a list as a tuple
    parts = [_normalised(part, input) for part in (key if isinstance(key, tuple) else (key,))]
    widths = list(map(_width, parts))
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


def _without_masks(view: Tensor, axes: list[int], indices: list[Tensor]) -> tuple[Tensor, list[int], list[Tensor]]:
    """The arguments for `take_at` and `put_at`."""
    if len(indices) == 1:
        axis, index = axes[0], indices[0]
        if index.dtype is not dtypes.bool_:
            return view, axes, indices
        if index.ndim == 1 or view._array.flags.c_contiguous:  # one index is cheaper than one for each dimension
            places = view._device.kernels.xp.flatnonzero(_checked_mask(view, axis, index)._array)
            return flatten(view, axis, axis + index.ndim - 1), axes, [wrap(places, view._device)]
    all_axes: list[int] = []
    all_indices: list[Tensor] = []
    for axis, index in zip(axes, indices):
        parts = nonzero(_checked_mask(view, axis, index), as_tuple=True) if index.dtype is dtypes.bool_ else (index,)
        all_axes += range(axis, axis + len(parts))
        all_indices += parts
    return view, all_axes, all_indices


def _checked_mask(view: Tensor, axis: int, mask: Tensor) -> Tensor:
    if mask._array.shape != view._array.shape[axis : axis + mask._array.ndim]:
        raise IndexError(
            f"The shape of the mask {list(mask.shape)} does not match the shape of the indexed tensor "
            f"{list(view.shape)} at index {axis}"
        )
    return mask


def _basic_view(input: Tensor, basic: tuple[Any, ...]) -> Tensor:
    return input if all(part is ... or part == _ALL for part in basic) else sliced(input, basic)


def _plain_view(input: Tensor, key: Any) -> Tensor | None:
    """The short way for the common keys that NumPy reads as PyTorch does; None for any other."""
    parts, ending = key if type(key) is tuple else (key,), (...,)
    for part in parts:
        kind = type(part)
        if kind is slice:
            if part.step is not None or type(part.start) not in _PLAIN_BOUNDS or type(part.stop) not in _PLAIN_BOUNDS:
                return None
        elif part is ...:
            ending = ()  # type: ignore[assignment]
        elif kind not in _PLAIN_BOUNDS:
            return None
    try:
        return sliced(input, parts + ending)
    except IndexError:
        return None


def _are_leading_indices(input: Tensor, parts: tuple[Any, ...]) -> bool:
    for part in parts:
        if type(part) is not Tensor or part.dtype is not dtypes.int64 or part._device is not input._device:
            return False
        if not part._array.ndim:
            return False
    return 0 < len(parts) <= input._array.ndim


@method()
def __getitem__(self: Tensor, key: Any) -> Tensor:
    if type(key) is int:
        return sliced(self, (key, ...))
    if _are_leading_indices(self, parts := key if type(key) is tuple else (key,)):
        return take_at(self, range(len(parts)), parts)
    if (view := _plain_view(self, key)) is not None:
        return view
    basic, axes, indices = _parse(self, key)
    if not indices:
        return sliced(self, basic)
    return take_at(*_without_masks(_basic_view(self, basic), axes, indices))


def _assign(view: Tensor, value: Any) -> None:
    if isinstance(value, _NUMBERS):
        view.fill_(value)
    else:
        view.copy_(_fitted(value if isinstance(value, Tensor) else as_tensor(value), view._array.shape))


@method()
def __setitem__(self: Tensor, key: Any, value: Any) -> None:
    if not self._private and (view := _plain_view(self, key)) is not None:
        return _assign(view, value)
    basic, axes, indices = _parse(self, key)
    view = _basic_view(self, basic)
    is_number = isinstance(value, _NUMBERS)
    if not indices:
        _assign(view, value)
    elif is_number and len(indices) == 1 and indices[0].dtype is dtypes.bool_:
        mask = _checked_mask(view, axes[0], indices[0])
        view.masked_fill_(mask.reshape(mask.shape + (1,) * (view.ndim - axes[0] - mask.ndim)), value)
    else:
        values = self.new_full((), value) if is_number else as_tensor(value, self.dtype, self._device)
        put_at(*_without_masks(view, axes, indices), values, accumulate=False)


@with_copying_form
def index_put_(self: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False) -> Tensor:
    """`self[*indices] = values`; with `accumulate`, `+=`, where repeated indices add up."""
    same_dtype("index_put", self, values)
    basic, axes, parts = _parse(self, tuple(indices))
    view, values = _basic_view(self, basic), values.to(self._device)
    if parts:
        put_at(*_without_masks(view, axes, parts), values, accumulate)
    else:
        _assign(view, view + values if accumulate else values)
    return self


def _flat_index(name: str, input: Tensor, index: Tensor) -> Tensor:
    common_device(input, index)
    if index.dtype is not dtypes.int64:
        raise RuntimeError(f"{name}(): Expected a long tensor for index, but got {index.dtype}")
    return index


@op()
def take(input: Tensor, index: Tensor) -> Tensor:
    """Index the flattened input."""
    return take_at(input.flatten(), (0,), (_flat_index("take", input, index),))


@with_copying_form
def put_(self: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    """Write, or add, where `take` would read."""
    if index.numel() != source.numel():
        raise IndexError(f"put_(): got {index.numel()} indices for {source.numel()} elements")
    flat = self.flatten()
    index_put_(flat, (_flat_index("put_", self, index).flatten(),), source.flatten(), accumulate)
    return self if flat._storage is self._storage else self.copy_(flat.view(self.shape))


@op()
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """`gather`, with the other dimensions broadcast."""
    _flat_index("take_along_dim", input, indices)
    if dim is None:
        return take(input, indices.flatten())
    if input.ndim != indices.ndim:
        raise RuntimeError(f"take_along_dim(): input has {input.ndim} dimensions, but indices have {indices.ndim}")
    if not input.ndim:
        return gather(input, dim, indices)
    axis = axis_of(dim, input.ndim)
    shape = list(broadcast((*x.shape[:axis], 1, *x.shape[axis + 1 :]) for x in (input, indices)))
    shape[axis] = -1
    return gathered(input.expand(shape), axis, indices.expand(shape), wraps=True)


def _boolean(name: str, input: Tensor, mask: Tensor) -> Tensor:
    common_device(input, mask)
    if mask.dtype is not dtypes.bool_:
        raise RuntimeError(f"{name}: expected BoolTensor for mask, but got {mask.dtype}")
    return mask


@op()
def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    shape = broadcast((input.shape, _boolean("masked_select", input, mask).shape))
    return input.expand(shape).flatten()[mask.expand(shape).flatten()]


@method()
def masked_scatter_(self: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """Write the source's first elements, in order, where the mask is true."""
    mask = _boolean("masked_scatter", self, mask).expand(self.shape)
    count = int(self._device.kernels.xp.count_nonzero(mask._array))
    if source.numel() < count:
        raise RuntimeError(f"masked_scatter: the mask selects {count} elements, but the source has {source.numel()}")
    return index_put_(self, (mask,), source.flatten()[:count])


@op()
def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    return masked_scatter_(input.expand(broadcast((input.shape, mask.shape))).clone(), mask, source)


@op()
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    xp, mask = input._device.kernels.xp, input.bool()._array
    places = xp.flatnonzero(mask)
    found = xp.empty((max(mask.ndim, 1), len(places)), places.dtype)
    for axis in range(mask.ndim - 1, 0, -1):
        outer = places // mask.shape[axis]
        found[axis], places = places - outer * mask.shape[axis], outer
    found[0] = places
    if as_tuple:
        return tuple(wrap(row, input._device) for row in found)
    return wrap(input._device.kernels.copy(found[: mask.ndim].T), input._device)


@op()
def argwhere(input: Tensor) -> Tensor:
    return nonzero(input)


def grid_indices(index: Tensor, axis: int) -> list[Tensor]:
    """Indices for all axes that pick `index` along one axis and stay in place along the others."""
    shape = index._array.shape
    return [
        index if other == axis else arange(size, device=index._device).view(size, *[1] * (len(shape) - other - 1))
        for other, size in enumerate(shape)
    ]
