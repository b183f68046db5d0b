"""The Tensor: a strided array on a device, a version shared with its aliases, and a place in the autograd graph."""

from typing import Any

from distnn.core import devices, dtypes
from distnn.core.size import Size, axis_of
from distnn.core.tensor_methods import TensorMethods
from distnn_kernels.layout import dense_strides


class Storage:
    """What all aliases of one block of memory share."""

    version = 0  # counts in-place changes, so that backward can tell that a saved value is gone
    held = False  # someone besides the autograd engine can see this memory, so the engine must not reuse it
    # If so, the graph saves `locate(array)` instead of an array, and gets the array back from `refill` of that.
    is_refillable = False
    locate: Any
    refill: Any


class Tensor(TensorMethods):
    _array: Any  # a NumPy array on the CPU
    _storage: Storage
    _device: devices.device = devices.CPU
    # A kernel chose the array's layout, and users must see a contiguous one. Such a tensor has no aliases.
    _private = False
    _node: Any = None  # where gradients go; None unless the tensor requires them
    _grad: "Tensor | None" = None
    _base: "Tensor | None" = None  # of a view
    _base_node: Any = None  # the base's node when this view's own was last right
    _spread: Any = None  # or the tensor itself, while ranks hold only parts of it; reading `_array` gathers them

    __hash__ = object.__hash__
    __array_priority__ = 1000

    @property
    def shape(self) -> Size:
        return Size(self._array.shape)

    @property
    def ndim(self) -> int:
        return self._array.ndim

    @property
    def dtype(self) -> dtypes.dtype:
        return dtypes.BY_NUMPY[self._array.dtype]

    @property
    def device(self) -> devices.device:
        return self._device

    @property
    def is_cuda(self) -> bool:
        return self._device.type == "cuda"

    @property
    def _version(self) -> int:
        return self._storage.version

    def size(self, dim: int | None = None) -> Any:
        shape = self._array.shape
        if dim is None:
            return Size(shape)
        if not shape:
            raise IndexError(f"Dimension specified as {dim} but tensor has no dimensions")
        return shape[axis_of(dim, len(shape))]

    def dim(self) -> int:
        return self._array.ndim

    def numel(self) -> int:
        return self._array.size

    def element_size(self) -> int:
        return self._array.itemsize

    def is_floating_point(self) -> bool:
        return self._array.dtype in dtypes.FLOATS

    def stride(self, dim: int | None = None) -> Any:
        array = self._array
        if self._private or not array.size:
            strides = list(dense_strides(array.shape, range(array.ndim), 1))
        else:
            strides, inner_extent = [stride // array.itemsize for stride in array.strides], 1
            for axis in reversed(range(array.ndim)):
                if array.shape[axis] == 1:  # NumPy gives a new axis stride 0
                    strides[axis] = strides[axis] or inner_extent
                inner_extent = strides[axis] * array.shape[axis]
        return tuple(strides) if dim is None else strides[axis_of(dim, array.ndim)]

    def __len__(self) -> int:
        if not self._array.ndim:
            raise TypeError("len() of a 0-d tensor")
        return len(self._array)

    def _exposed(self) -> Any:
        """The array, in the layout that users see. Call this before making any alias."""
        if self._private:
            self._array, self._private = self._device.kernels.copy(self._array), False
        return self._array


_new = object.__new__


def wrap(array: Any, device: devices.device = devices.CPU, storage: Storage | None = None) -> Tensor:
    """A tensor over `array`; over new memory, unless `storage` says whose alias it is."""
    tensor = _new(Tensor)
    tensor._array, tensor._storage, tensor._device = array, storage or Storage(), device
    return tensor


def wrap_result(array: Any, device: devices.device) -> Tensor:
    """A tensor over a kernel's new array, which looks contiguous whatever its layout."""
    tensor = wrap(array, device)
    if not array.flags.c_contiguous:
        tensor._private = True
    return tensor


def common_device(first: Tensor, *others: Any) -> devices.device:
    """The device of an op's tensor arguments. Those after the first may be None."""
    other = first
    try:
        device = first._device
        for other in others:
            if other is not None and other._device is not device:
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but found {device} and {other._device}"
                )
    except AttributeError:
        raise TypeError(f"expected a Tensor, but got {type(other).__name__}") from None
    return device


def same_dtype(name: str, first: Tensor, *others: Tensor | None) -> None:
    """Kernels trust their operands to have one dtype."""
    dtype = first._array.dtype
    for other in others:
        if other is not None and other._array.dtype != dtype:
            raise RuntimeError(f"{name}: expected tensors of the same dtype, but got {first.dtype} and {other.dtype}")
