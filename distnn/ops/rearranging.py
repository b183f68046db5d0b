"""Copies with the elements repeated or in another order."""

import itertools
import math
import operator
from typing import Any

from distnn.autograd.graph import record
from distnn.core import dtypes
from distnn.core.binding import method
from distnn.core.size import axes_of, axis_of, integers, new_shape
from distnn.core.tensor import Tensor, wrap
from distnn.ops.creation import arange
from distnn.ops.declaration import op
from distnn.ops.formats import blank_result
from distnn.ops.scattering import index_select
from distnn.ops.views import reshaped

Shape = tuple[int, ...]

_SHORT_RUN = 24  # elements; shorter runs of repeats are faster to index than to broadcast


def _spread(input: Tensor, spaced: Shape, filled: Shape, shape: Shape) -> Tensor:
    """The input seen as `spaced`, broadcast to `filled`, in new memory of `shape`."""
    kernels, array = input._device.kernels, input._array
    result = kernels.empty(shape, array.dtype)
    kernels.copy_into(result.reshape(filled), array.reshape(spaced))
    return record(wrap(result, input._device), repeat_backward, (input,), array.shape, spaced, filled)


def repeat_backward(grad: Tensor, needs: Any, shape: Shape, spaced: Shape, filled: Shape) -> tuple[Tensor]:
    return (reshaped(reshaped(grad, filled)._sum_to(spaced), shape),)


@method()
def repeat(self: Tensor, *sizes: Any, repeats: Any = None) -> Tensor:
    counts, own = new_shape(sizes if repeats is None else (repeats,)), self._array.shape
    if len(counts) < len(own):
        raise RuntimeError(f"repeat needs a count for each dimension of shape {list(own)}, but got {list(counts)}")
    spaced: Shape = ()
    filled: Shape = ()
    shape: Shape = ()
    for count, size in zip(counts, (1,) * (len(counts) - len(own)) + own):
        spaced, filled, shape = spaced + (1, size), filled + (count, size), shape + (count * size,)
    return _spread(self, spaced, filled, shape)


@op()
def tile(input: Tensor, *sizes: Any, dims: Any = None) -> Tensor:
    counts = integers(sizes if dims is None else (dims,))
    return repeat(input, (1,) * (input._array.ndim - len(counts)) + counts)


def _repeated_places(repeats: Tensor) -> Tensor:
    """Each place of a vector, as often as the vector says."""
    if repeats.ndim != 1 or repeats.dtype not in (dtypes.int32, dtypes.int64):
        raise RuntimeError(f"repeats must be an int32 or int64 vector, not {repeats.dtype} {list(repeats.shape)}")
    xp, counts = repeats._device.kernels.xp, repeats._array
    if counts.size and counts.min() < 0:
        raise RuntimeError(f"repeats can not be negative, but got {counts.min()}")
    return wrap(xp.repeat(xp.arange(counts.size, dtype=counts.dtype), counts), repeats._device)


def _repeated_evenly(input: Tensor, shape: Shape, axis: int, count: int) -> Tensor:
    if count < 0:
        raise RuntimeError(f"repeats can not be negative, but got {count}")
    before, after, length = shape[: axis + 1], shape[axis + 1 :], shape[axis] * count
    if input._array.ndim and 0 < count * math.prod(after) < _SHORT_RUN:
        return index_select(input, axis, arange(length, device=input._device) // count)
    return _spread(input, (*before, 1, *after), (*before, count, *after), (*shape[:axis], length, *after))


@op()
def repeat_interleave(
    input: Tensor, repeats: Any = None, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    """Each slice along `dim`, or each element, `repeats` times in a row: one count, or a count for each."""
    if dim is None and repeats is not None:
        input = input.flatten()
    axis, shape = axis_of(dim or 0, input._array.ndim), input._array.shape or (1,)
    if repeats is None:
        result = _repeated_places(input)
    elif isinstance(repeats, Tensor) and (repeats.ndim > 1 or repeats.numel() != 1):
        if repeats.shape != (shape[axis],):
            raise RuntimeError(
                f"repeats must have one count or one for each of {shape[axis]} slices, but has shape "
                f"{list(repeats.shape)}"
            )
        result = index_select(input, axis, _repeated_places(repeats))
    else:
        result = _repeated_evenly(input, shape, axis, operator.index(repeats))
    if output_size is not None and output_size != result.shape[axis]:
        raise RuntimeError(f"repeat_interleave: output_size is {output_size}, but should be {result.shape[axis]}")
    return result


def flip_backward(grad: Tensor, needs: Any, axes: Shape) -> tuple[Tensor]:
    return (flip(grad, axes),)


@op()
def flip(input: Tensor, *order: Any, dims: Any = None) -> Tensor:
    array = input._array
    axes = axes_of(integers(order if dims is None else (dims,)), array.ndim)
    result = blank_result(input, array.shape)
    input._device.kernels.flip_into(result._array, array, axes if array.ndim else ())
    return record(result, flip_backward, (input,), axes)


def _flip_one(name: str, input: Tensor, axis: int) -> Tensor:
    if input.ndim <= axis:
        raise RuntimeError(f"{name}: Input must be >= {axis + 1}-d, but has shape {list(input.shape)}")
    return flip(input, axis)


@op()
def flipud(input: Tensor) -> Tensor:
    return _flip_one("flipud", input, 0)


@op()
def fliplr(input: Tensor) -> Tensor:
    return _flip_one("fliplr", input, 1)


@method()
def __reversed__(self: Tensor) -> Tensor:
    return flip(self, 0)


@op()
def rot90(input: Tensor, k: int = 1, dims: Any = (0, 1)) -> Tensor:
    if len(dims) != 2 or input.ndim < 2:
        raise RuntimeError(f"rot90 turns two dimensions, but got dims {list(dims)} and shape {list(input.shape)}")
    first, second = axes_of(dims, input.ndim)
    flipped = flip(input, [(), (second,), (first, second), (first,)][k % 4])
    return flipped.transpose(first, second) if k % 2 else flipped


def roll_backward(grad: Tensor, needs: Any, shifts: list[int]) -> tuple[Tensor]:
    return (_rolled(grad, [-shift for shift in shifts]),)


def _rolled(input: Tensor, shifts: list[int]) -> Tensor:
    """There is a shift for each axis. Every element is copied once."""
    array, moves = input._array, []
    for shift, size in zip(shifts, array.shape):
        cut = shift % (size or 1)
        wrapped = [(slice(cut), slice(size - cut, size))] if cut else []
        moves.append([(slice(cut, size), slice(size - cut)), *wrapped])
    result = blank_result(input, array.shape)
    for block in itertools.product(*moves):
        target, source = zip(*block)
        input._device.kernels.copy_into(result._array[target], array[source])
    return record(result, roll_backward, (input,), shifts)


@op()
def roll(input: Tensor, shifts: Any, dims: Any = None) -> Tensor:
    shifts, dims = integers((shifts,)), () if dims is None else integers((dims,))
    if len(shifts) != (len(dims) or 1):
        raise RuntimeError(f"roll: shifts {list(shifts)} and dimensions {list(dims)} must align")
    if not dims:
        return _rolled(input.flatten(), list(shifts)).view(input.shape)
    if not input._array.ndim:
        raise IndexError(f"Dimension specified as {dims[0]} but tensor has no dimensions")
    by_axis = [0] * input._array.ndim
    for shift, dim in zip(shifts, dims):
        by_axis[axis_of(dim, len(by_axis))] += shift
    return _rolled(input, by_axis)
