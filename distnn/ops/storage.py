"""Where a tensor lies in memory, and ops that give it another place or shape there."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from distnn.autograd.aliasing import Placement, alias, as_strided_backward
from distnn.autograd.graph import node_of, record
from distnn.autograd.modes import enable_grad, mode
from distnn.core.binding import bind, method
from distnn.core.size import integers, new_shape
from distnn.core.tensor import Tensor, common_device, same_dtype, wrap
from distnn.ops.creation import empty, finished
from distnn.ops.declaration import op
from distnn.ops.formats import strides_for
from distnn.ops.views import squeeze, swapaxes, t, transpose, unsqueeze


@method()
def data_ptr(self: Tensor) -> int:
    return self._device.kernels.address(self._exposed()) if self._array.size else 0


@method()
def storage_offset(self: Tensor) -> int:
    return self._device.kernels.memory_of(self._array)[1]


class UntypedStorage:
    """The whole block of memory that a tensor lies in. Scripts compare these to find aliases."""

    def __init__(self, tensor: Tensor) -> None:
        self.device, self._memory = tensor._device, tensor._device.kernels.memory_of(tensor._exposed())[0]

    def data_ptr(self) -> int:
        return data_ptr(wrap(self._memory, self.device))

    def nbytes(self) -> int:
        return self._memory.nbytes

    size = nbytes


@method()
def untyped_storage(self: Tensor) -> UntypedStorage:
    return UntypedStorage(self)


@method()
def is_set_to(self: Tensor, tensor: Tensor) -> bool:
    return (data_ptr(self), self.shape, self.stride()) == (data_ptr(tensor), tensor.shape, tensor.stride())


def _placement(size: Sequence[int], stride: Sequence[int], offset: int) -> Placement:
    placement = Placement(new_shape((size,)), integers((stride,)), offset)
    if len(size) != len(stride) or min(*placement.strides, offset, 0) < 0:
        raise RuntimeError(
            f"size {list(size)} needs as many strides, and none of them or the offset may be negative, "
            f"but got strides {list(stride)} and offset {offset}"
        )
    return placement


@op()
def as_strided(input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None) -> Tensor:
    """A view of any elements of the memory that the input lies in."""
    kernels, array = input._device.kernels, input._exposed()
    memory, offset = kernels.memory_of(array)
    own = _placement(size, stride, offset if storage_offset is None else int(storage_offset))
    if 0 not in own.shape and own.end() > len(memory):
        raise RuntimeError(
            f"sizes {list(size)}, strides {list(stride)} and storage offset {own.offset} need {own.end()} elements, "
            f"and are out of bounds for a storage of {len(memory)}"
        )
    view = alias(input, own.within(wrap(memory, input._device)))
    if own.offset < kernels.memory_of(view._base._array)[1]:  # type: ignore[union-attr]
        view._base = None  # autograd places a view by counting from its base's start
    return record(view, as_strided_backward, (input,), own, Placement(array.shape, input.stride(), offset))


@op(method=False)
def empty_strided(size: Sequence[int], stride: Sequence[int], *, requires_grad: bool = False, **options: Any) -> Tensor:
    placement = _placement(size, stride, 0)
    memory = empty(placement.end(), **options)
    return finished(wrap(placement.within(memory), memory._device), requires_grad)


def _become(tensor: Tensor, other: Tensor) -> Tensor:
    """Take the other's memory and shape, and stay the leaf, or the untracked tensor, that this is."""
    base = tensor._base
    tensor.data = other
    tensor._storage, tensor._base = other._storage, base if other._storage is getattr(base, "_storage", None) else None
    return tensor


def _in_place_view(view: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(view)
    def in_place(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        node = node_of(self)
        if node is not None and node.is_leaf and mode.enabled:
            raise RuntimeError("a leaf Variable that requires grad is being used in an in-place operation.")
        with enable_grad():
            result = view(self, *args, **kwargs)
        if node is None or node.is_leaf:
            _become(self, result)
        else:
            self._array, self._node = result._array, result._node
            self._node.retainer, node.retainer = node.retainer, None
        if result._base is None:
            self._base = None
        return self

    return in_place


bind("squeeze_", _in_place_view(squeeze))
bind("unsqueeze_", _in_place_view(unsqueeze))
bind("t_", _in_place_view(t))
bind("as_strided_", _in_place_view(as_strided))
bind("swapaxes_", _in_place_view(swapaxes))
method("transpose_", "swapdims_")(_in_place_view(transpose))


@method()
def resize_(self: Tensor, *sizes: Any, memory_format: Any = None) -> Tensor:
    """Keeps the memory's contents from the tensor's start on. Elements beyond them are uninitialised."""
    shape, kernels, array = new_shape(sizes), self._device.kernels, self._exposed()
    if shape == array.shape and memory_format is None:
        return self
    if self.requires_grad:
        raise RuntimeError("cannot resize variables that require grad")
    (memory, offset), count = kernels.memory_of(array), math.prod(shape)
    flat = wrap(memory[offset : offset + count], self._device, self._storage)
    if len(flat) < count:
        flat, kept = self.new_empty(count), flat
        flat[: len(kept)] = kept
    strides = strides_for(memory_format, shape, array.itemsize)
    resized = flat._array.reshape(shape) if strides is None else kernels.restrided(flat._array, shape, strides)
    _become(self, wrap(resized, self._device, flat._storage))._base = None
    return self


@method()
def resize_as_(self: Tensor, the_template: Tensor, *, memory_format: Any = None) -> Tensor:
    return resize_(self, the_template.shape, memory_format=memory_format)


@method()
def set_(self: Tensor, source: Tensor | None = None) -> Tensor:
    """Share the source's memory, shape and strides; without a source, become empty."""
    source = self.new_empty(0) if source is None else source
    common_device(self, source)
    same_dtype("set_", self, source)
    if self.requires_grad and mode.enabled:
        raise RuntimeError("set_ cannot change a tensor that requires grad, outside no_grad()")
    _become(self, source)._base = None
    return self
