"""Joining tensors along a dimension, and cutting them apart."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from distnn.autograd.aliasing import alias
from distnn.autograd.graph import attach, parents_of, record, record_several
from distnn.core import dtypes
from distnn.core.size import axis_of, integers
from distnn.core.tensor import Tensor, common_device, wrap, wrap_result
from distnn.ops.declaration import op
from distnn.ops.formats import blank_result, strides_in_order
from distnn.ops.views import along, atleast_1d, atleast_2d, atleast_3d, indexed_axis, sliced
from distnn_kernels.formula import identity

Keys = Sequence[tuple[Any, ...]]


def _blank_for(parts: Sequence[Tensor], shape: tuple[int, ...]) -> Tensor:
    dtype = functools.reduce(dtypes.promote_types, {part.dtype for part in parts})
    common_device(*parts)
    return blank_result(next((part for part in parts if part._private), parts[0]), shape, dtype.numpy)


def _assemble(parts: Sequence[Tensor], keys: Keys, result: Tensor, backward: Any) -> Tensor:
    """Write each part at its key of a new tensor."""
    copy_into, array = result._device.kernels.copy_into, result._array
    for part, key in zip(parts, keys):
        copy_into(array[key], part._array)
    return record(result, backward, parts, keys)


def _joined_at_once(parts: Sequence[Tensor], arrays: tuple[Any, ...], dim: int, new_axis: bool) -> Tensor | None:
    """The result, outside the graph, if the device's short way serves these arrays. That shows that they fit."""
    device = parts[0]._device
    array = device.kernels.joined(arrays, operator.index(dim), new_axis)
    return None if array is None else wrap(array, device)


def cat_backward(grad: Tensor, needs: Any, keys: Keys) -> list[Tensor | None]:
    if grad._private and grad._node is None:
        kernels, dtype = grad._device.kernels, grad._array.dtype
        copies = [
            need and kernels.elementwise(identity, dtype, (grad._array[key],), dtype) for key, need in zip(keys, needs)
        ]
        return [None if copy is None else wrap_result(copy, grad._device) for copy in copies]
    return [need and sliced(grad, key) for key, need in zip(keys, needs)]


def stack_backward(grad: Tensor, needs: Any, keys: Keys) -> list[Tensor | None]:
    return cat_backward(grad, needs, keys)


def _arrays(tensors: Sequence[Tensor], name: str, error: type[Exception]) -> tuple[Any, ...]:
    if not isinstance(tensors, (list, tuple)):
        raise TypeError(f"{name}() takes a list or a tuple of tensors, not {type(tensors).__name__}")
    if not tensors:
        raise error(f"{name}() expected a non-empty list of Tensors")
    try:
        return tuple([tensor._array for tensor in tensors])
    except AttributeError:
        raise TypeError(f"{name}() takes tensors, but got {[type(tensor).__name__ for tensor in tensors]}") from None


def _spans(axis: int, sizes: Sequence[int]) -> Keys:
    before = (slice(None),) * axis
    return [(*before, slice(end - size, end)) for size, end in zip(sizes, itertools.accumulate(sizes))]


@functools.lru_cache(1024)
def _equal_spans(axis: int, total: int, step: int) -> Keys:
    if step < 0 or (step == 0 and total):
        raise RuntimeError(f"cannot split a dimension of size {total} into pieces of size {step}")
    return _spans(axis, [min(step, total - start) for start in range(0, total, step)] if total else [0])


@op("cat", "concat", "concatenate", method=False)
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    arrays = _arrays(tensors, "cat", ValueError)
    if (result := _joined_at_once(tensors, arrays, dim, False)) is not None:
        if (parents := parents_of(tensors)) is None:
            return result
        return attach(result, cat_backward, parents, _spans(dim % result.ndim, [array.shape[dim] for array in arrays]))
    # An empty vector joins anything, and only takes part in type promotion.
    shape = arrays[0].shape
    if shape == (0,):
        shape = next((array.shape for array in arrays if array.shape != shape), shape)
    axis = 0 if shape == (0,) else axis_of(dim, len(shape))
    before, after, sizes = shape[:axis], shape[axis + 1 :], []
    for number, array in enumerate(arrays):
        own = array.shape
        if not own:
            raise RuntimeError(f"zero-dimensional tensor (at position {number}) cannot be concatenated")
        if own != shape and (len(own) != len(shape) or own[:axis] != before or own[axis + 1 :] != after):
            if own == (0,):
                return cat([x.reshape(*before, 0, *after) if x.shape == own else x for x in tensors], axis)
            raise RuntimeError(
                f"Sizes of tensors must match except in dimension {axis}. "
                f"Expected shape {list(shape)} but got {list(own)} for tensor number {number} in the list."
            )
        sizes.append(own[axis])
    shape = (*before, sum(sizes), *after)
    return _assemble(tensors, _spans(axis, sizes), _blank_for(tensors, shape), cat_backward)


@functools.lru_cache(256)
def _places(axis: int, count: int) -> Keys:
    before = (slice(None),) * axis
    return [(*before, index, ...) for index in range(count)]


@op(method=False)
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    arrays = _arrays(tensors, "stack", RuntimeError)
    own, count = arrays[0].shape, len(arrays)
    axis = axis_of(dim, len(own) + 1)
    if (result := _joined_at_once(tensors, arrays, axis, True)) is not None:
        parents = parents_of(tensors)
        return result if parents is None else attach(result, stack_backward, parents, _places(axis, count))
    for number, array in enumerate(arrays):
        if array.shape != own:
            raise RuntimeError(
                f"stack expects each tensor to be equal size, but got {list(own)} at entry 0 "
                f"and {list(array.shape)} at entry {number}"
            )
    shape = (*own[:axis], count, *own[axis:])
    return _assemble(tensors, _places(axis, count), _blank_for(tensors, shape), stack_backward)


def _joined_as(name: str, tensors: Sequence[Tensor], widen: Callable[[Tensor], Tensor], dim: int) -> Tensor:
    _arrays(tensors, name, RuntimeError)
    parts = [widen(tensor) for tensor in tensors]
    return cat(parts, min(dim, parts[0].ndim - 1))


@op(method=False)
def hstack(tensors: Sequence[Tensor]) -> Tensor:
    return _joined_as("hstack", tensors, atleast_1d, 1)


@op("vstack", "row_stack", method=False)
def vstack(tensors: Sequence[Tensor]) -> Tensor:
    return _joined_as("vstack", tensors, atleast_2d, 0)


@op(method=False)
def dstack(tensors: Sequence[Tensor]) -> Tensor:
    return _joined_as("dstack", tensors, atleast_3d, 2)


@op(method=False)
def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    return _joined_as("column_stack", tensors, lambda x: x if x.ndim > 1 else x.reshape(x.numel(), 1), 1)


def cut(input: Tensor, axis: int, keys: Keys) -> tuple[Tensor, ...]:
    """Views at keys that cover one axis in order. One node serves them all."""
    array = input._exposed()
    pieces = tuple([alias(input, array[key]) for key in keys])
    record_several(pieces, split_backward, (input,), axis, keys, array.shape, array.strides)
    return pieces


def split_backward(
    grads: dict[int, Tensor], needs: Any, axis: int, keys: Keys, shape: tuple[int, ...], strides: tuple[int, ...]
) -> tuple[Tensor]:
    """The gradient lies as the input did, so that undoing the views that made the input copies nothing."""
    numbers = sorted(grads)
    parts, is_whole = [grads[number] for number in numbers], len(numbers) == len(keys)
    device, model = parts[0]._device, parts[0]._array
    strides = strides_in_order(shape, model.itemsize, shape, strides)
    if is_whole and list(strides) == sorted(strides, reverse=True):
        return ((cat if model.ndim == len(shape) else stack)(parts, axis),)
    array = (device.kernels.empty if is_whole else device.kernels.zeros)(shape, model.dtype, strides)
    return (_assemble(parts, [keys[number] for number in numbers], wrap(array, device), cat_backward),)


@op()
def split(
    tensor: Tensor, split_size_or_sections: Any = None, dim: int = 0, *, split_size: Any = None
) -> tuple[Tensor, ...]:
    axis, total = indexed_axis(tensor, dim, "split")
    sections = split_size if split_size_or_sections is None else split_size_or_sections
    if not isinstance(sections, (list, tuple)):
        return cut(tensor, axis, _equal_spans(axis, total, operator.index(sections)))
    sizes = integers(sections)
    if sum(sizes) != total or min(sizes, default=0) < 0:
        raise RuntimeError(f"split expects sizes that are non-negative and sum to {total}, but got {list(sizes)}")
    return cut(tensor, axis, _spans(axis, sizes))


@op()
def split_with_sizes(input: Tensor, split_sizes: Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    return split(input, list(split_sizes), dim)


@op()
def tensor_split(
    input: Tensor, indices_or_sections: Any = None, dim: int = 0, *, sections: Any = None, indices: Any = None
) -> tuple[Tensor, ...]:
    """Into a number of nearly equal pieces, or at the given indices."""
    given = [x for x in (indices_or_sections, sections, indices) if x is not None]
    if len(given) != 1:
        raise TypeError(f"tensor_split() takes either a number of sections or indices, but got {given}")
    (axis, total), where = indexed_axis(input, dim, "tensor_split"), given[0]
    if isinstance(where, Tensor):
        if where.dtype is not dtypes.int64 or where.ndim > 1:
            raise RuntimeError(f"tensor_split takes an int64 scalar or vector, not {where.dtype} {list(where.shape)}")
        where = where.tolist()
    if isinstance(where, Sequence):
        bounds = (0, *map(operator.index, where), total)  # pieces overlap if these fall
        return tuple(sliced(input, along(axis, slice(*pair))) for pair in itertools.pairwise(bounds))
    if where <= 0:
        raise RuntimeError(f"number of sections must be larger than 0, got {where}")
    size, longer = divmod(total, operator.index(where))
    return cut(input, axis, _spans(axis, [size + (number < longer) for number in range(where)]))


def _even_split(name: str, input: Tensor, where: Any, axis: int) -> tuple[Tensor, ...]:
    if input.ndim <= axis or (isinstance(where, int) and (where <= 0 or input.shape[axis] % where)):
        raise RuntimeError(f"{name} cannot split dimension {axis} of shape {list(input.shape)} by {where}")
    return tensor_split(input, where, axis)


@op()
def hsplit(input: Tensor, indices_or_sections: Any) -> tuple[Tensor, ...]:
    return _even_split("hsplit", input, indices_or_sections, int(input.ndim > 1))


@op()
def vsplit(input: Tensor, indices_or_sections: Any) -> tuple[Tensor, ...]:
    return _even_split("vsplit", input, indices_or_sections, 0)


@op()
def dsplit(input: Tensor, indices_or_sections: Any) -> tuple[Tensor, ...]:
    return _even_split("dsplit", input, indices_or_sections, 2)


@op()
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    (axis, total), chunks = indexed_axis(input, dim, "chunk"), operator.index(chunks)
    if chunks <= 0:
        raise RuntimeError(f"chunk expects `chunks` to be greater than 0, got: {chunks}")
    return cut(input, axis, _equal_spans(axis, total, -(-total // chunks)) if total else _spans(axis, [0] * chunks))


@op()
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    axis, total = indexed_axis(input, dim, "unbind", IndexError)
    return cut(input, axis, _places(axis, total))
