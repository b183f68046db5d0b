"""Joining tensors along a dimension, and cutting them apart."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

from distnn.autograd.aliasing import alias
from distnn.autograd.graph import record, record_several
from distnn.core import dtypes
from distnn.core.size import axis_of, integers
from distnn.core.tensor import Tensor, common_device, wrap, wrap_result
from distnn.ops.declaration import op
from distnn.ops.views import along, indexed_axis, sliced
from distnn_kernels.formula import identity
from distnn_kernels.layout import axis_order, dense_strides

Keys = Sequence[tuple[Any, ...]]


def _assemble(parts: Sequence[Tensor], keys: Keys, shape: tuple[int, ...], backward: Any, fill: bool = False) -> Tensor:
    """A new tensor with each part at its key; with `fill`, zeros elsewhere."""
    device = common_device(*parts)
    dtype = functools.reduce(dtypes.promote_types, {part.dtype for part in parts}).numpy
    # Images stay channels-last between convolutions.
    model = next((part._array for part in parts if part._private and part._array.ndim == len(shape)), None)
    strides = None if model is None else dense_strides(shape, axis_order(model.shape, [model.strides]), dtype.itemsize)
    result = wrap(device.kernels.empty(shape, dtype, strides), device)
    result._private = model is not None
    if fill:
        device.kernels.copy_into(result._array, 0)
    for part, key in zip(parts, keys):
        device.kernels.copy_into(result._array[key], part._array)
    return record(result, backward, parts, keys)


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


def _listed(tensors: Sequence[Tensor], name: str, error: type[Exception]) -> list[Tensor]:
    if not isinstance(tensors, list | tuple):
        raise TypeError(f"{name}() takes a list or a tuple of tensors, not {type(tensors).__name__}")
    if not tensors:
        raise error(f"{name}() expected a non-empty list of Tensors")
    if not all(isinstance(tensor, Tensor) for tensor in tensors):
        raise TypeError(f"{name}() takes tensors, but got {[type(tensor).__name__ for tensor in tensors]}")
    return list(tensors)


def _spans(axis: int, sizes: Sequence[int]) -> Keys:
    return [along(axis, slice(end - size, end)) for size, end in zip(sizes, itertools.accumulate(sizes))]


@op("cat", "concat", "concatenate", method=False)
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    tensors = _listed(tensors, "cat", ValueError)
    # An empty vector joins anything, and only takes part in type promotion.
    model = next((tensor for tensor in tensors if tensor._array.shape != (0,)), None)
    if model is None:
        model, dim = tensors[0], 0
    axis, shape = axis_of(dim, model._array.ndim), model._array.shape
    before, after = shape[:axis], shape[axis + 1 :]
    for number, tensor in enumerate(tensors):
        own = tensor._array.shape
        if not own:
            raise RuntimeError(f"zero-dimensional tensor (at position {number}) cannot be concatenated")
        if own == (0,):
            tensors[number] = tensor.reshape(*before, 0, *after)
        elif len(own) != len(shape) or own[:axis] != before or own[axis + 1 :] != after:
            raise RuntimeError(
                f"Sizes of tensors must match except in dimension {axis}. "
                f"Expected shape {list(shape)} but got {list(own)} for tensor number {number} in the list."
            )
    sizes = [tensor._array.shape[axis] for tensor in tensors]
    return _assemble(tensors, _spans(axis, sizes), (*before, sum(sizes), *after), cat_backward)


@op(method=False)
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    tensors = _listed(tensors, "stack", RuntimeError)
    shape = tensors[0]._array.shape
    axis = axis_of(dim, len(shape) + 1)
    for number, tensor in enumerate(tensors):
        if tensor._array.shape != shape:
            raise RuntimeError(
                f"stack expects each tensor to be equal size, but got {list(shape)} at entry 0 "
                f"and {list(tensor.shape)} at entry {number}"
            )
    keys = [along(axis, index) for index in range(len(tensors))]
    return _assemble(tensors, keys, (*shape[:axis], len(tensors), *shape[axis:]), stack_backward)


def cut(input: Tensor, keys: Keys) -> tuple[Tensor, ...]:
    """Views at keys that cover the input without overlap. One node serves them all."""
    array = input._exposed()
    pieces = tuple(alias(input, array[key]) for key in keys)
    record_several(pieces, split_backward, (input,), keys, array.shape)
    return pieces


def split_backward(grads: dict[int, Tensor], needs: Any, keys: Keys, shape: tuple[int, ...]) -> tuple[Tensor]:
    used = [keys[number] for number in grads]
    return (_assemble(list(grads.values()), used, shape, cat_backward, fill=len(used) < len(keys)),)


@op()
def split(
    tensor: Tensor, split_size_or_sections: Any = None, dim: int = 0, *, split_size: Any = None
) -> tuple[Tensor, ...]:
    axis, total = indexed_axis(tensor, dim, "split")
    sections = split_size if split_size_or_sections is None else split_size_or_sections
    if isinstance(sections, list | tuple):
        sizes = integers(sections)
        if sum(sizes) != total or min(sizes, default=0) < 0:
            raise RuntimeError(f"split expects sizes that are non-negative and sum to {total}, but got {list(sizes)}")
    else:
        step = operator.index(sections)
        if step < 0 or (step == 0 and total):
            raise RuntimeError(f"cannot split a dimension of size {total} into pieces of size {step}")
        sizes = tuple(min(step, total - start) for start in range(0, total, step)) if total else (0,)
    return cut(tensor, _spans(axis, sizes))


@op()
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    total = indexed_axis(input, dim, "chunk")[1]
    if chunks <= 0:
        raise RuntimeError(f"chunk expects `chunks` to be greater than 0, got: {chunks}")
    return split(input, -(-total // chunks) if total else [0] * chunks, dim)


@op()
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    axis, total = indexed_axis(input, dim, "unbind", IndexError)
    return cut(input, [along(axis, index) for index in range(total)])
