"""Rebuilds the tensors of PyTorch's pickles, inside the bounds of their storages."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from distnn.core import devices, dtypes
from distnn.core.size import Size
from distnn.core.tensor import Tensor, wrap
from distnn.nn.parameter import Parameter
from distnn.ops.copying import leaf_of_type
from distnn.ops.quantized import qscheme, quantize_per_channel, quantize_per_tensor
from distnn.serialization import torch_names
from distnn.serialization.errors import UnreadableFileError, require
from distnn.serialization.plain_values import few, naturals
from distnn.serialization.unpickler import Unpickler


class _StorageType(NamedTuple):
    dtype: dtypes.dtype


_QUANTIZED = {dtype.codes: dtype for dtype in (dtypes.quint8, dtypes.qint8)}
_CLASSES = torch_names.NAMED | {
    name: _StorageType(getattr(dtype, "codes", dtype)) for dtype, name in torch_names.STORAGE_NAMES.items()
}
_CLASSES |= {name.replace("torch.", "torch.cuda."): kind for name, kind in _CLASSES.items() if name.endswith("Storage")}
_CLASSES["torch.storage.UntypedStorage"] = _StorageType(dtypes.uint8)


def relocated(tensor: Tensor, location: str, map_location: Any) -> Tensor:
    """A tensor that was read into the CPU's memory, moved to where it was saved from or where `map_location` says."""
    if callable(map_location):
        if (moved := map_location(tensor, location)) is not None:
            return moved
    elif isinstance(map_location, dict):
        location = map_location.get(location, location)
    elif map_location is not None:
        location = map_location
    if location == "cpu":
        return tensor
    if devices.device(location).kernels is None:
        raise UnreadableFileError(
            f"its tensors would go to {location}, which is not available. Pass map_location='cpu'."
        )
    return tensor.to(location)


def _rebuild_tensor(
    storage: Any,
    offset: Any,
    shape: Any,
    strides: Any,
    requires_grad: Any = False,
    hooks: Any = None,
    notes: Any = None,
) -> Tensor:
    require(type(storage) is Tensor and storage.ndim == 1 and storage.is_contiguous(), "a tensor has no storage")
    require(not notes, "it holds a lazily negated or conjugated tensor; save tensor.resolve_neg() instead")
    require(len(few(shape)) == len(few(strides)), "a tensor's sizes and strides differ in number")
    naturals((offset, *shape, *strides), "a tensor's offset, sizes and strides")
    memory, kernels = storage._array, storage._device.kernels
    if 0 in shape:
        array = memory[:0].reshape(shape)
    else:
        end = offset + sum((size - 1) * stride for size, stride in zip(shape, strides)) + 1
        if end > memory.size:
            raise UnreadableFileError(
                f"a tensor of sizes {list(shape)}, strides {list(strides)} and offset {offset} needs {end} elements, "
                f"but its storage has {memory.size}"
            )
        array = kernels.restrided(memory[offset:], shape, [stride * memory.itemsize for stride in strides])
    tensor = wrap(array, storage._device, storage._storage)
    return tensor.requires_grad_() if requires_grad else tensor


def _rebuild_typed_tensor(
    storage: Any, offset: Any, shape: Any, strides: Any, requires_grad: Any, hooks: Any, dtype: Any, notes: Any = None
) -> Tensor:
    require(type(storage) is Tensor and dtype in dtypes.BY_NUMPY.values(), "a tensor has no storage or no dtype")
    return _rebuild_tensor(storage.view(dtype), offset, shape, strides, requires_grad, hooks, notes)


def _rebuild_quantized(
    storage: Any, offset: Any, shape: Any, strides: Any, grid: Any, requires_grad: Any, hooks: Any
) -> Tensor:
    """Quantizing some zeros checks the scales and zero points; the file's codes then take their place."""
    codes = _rebuild_tensor(storage, offset, shape, strides)
    scheme, scale, zero_point, *axis = few(grid)
    dtype = _QUANTIZED[codes.dtype]
    if scheme is qscheme.per_tensor_affine:
        blank: Any = quantize_per_tensor(codes.new_zeros(0, dtype=dtypes.float32), scale, zero_point, dtype)
    else:
        require(scheme is qscheme.per_channel_affine, "a tensor is quantized in a way that distnn lacks")
        require(scale.is_contiguous() and len(scale) == codes.size(*axis), "a quantized tensor lacks some scales")
        sizes = [1] * codes.ndim
        sizes[axis[0]] = len(scale)
        blank = quantize_per_channel(codes.new_zeros(sizes, dtype=dtypes.float32), scale, zero_point, axis[0], dtype)
    return blank.with_codes(codes)


def _with_attributes(tensor: Tensor, attributes: Any) -> Tensor:
    for name, value in (attributes or {}).items():
        if hasattr(Tensor, name) or name in Tensor.__annotations__:
            raise UnreadableFileError(f"it sets a tensor's {name}, which is not admitted")
        vars(tensor)[name] = value
    return tensor


def _rebuild_parameter(data: Any, requires_grad: Any, hooks: Any, attributes: Any = None) -> Tensor:
    return _with_attributes(Parameter(data, bool(requires_grad)), attributes)


def _rebuild_subclass(admitted: list[Any], rebuild: Any, kind: Any, arguments: Any, attributes: Any) -> Tensor:
    is_class = any(kind is known for known in (Tensor, Parameter, *admitted)) and issubclass(kind, Tensor)
    require(is_class and rebuild in (_rebuild_tensor, _rebuild_typed_tensor), "a tensor's class is not admitted")
    tensor = rebuild(*few(arguments))
    return _with_attributes(leaf_of_type(kind, tensor, tensor.requires_grad), attributes)


def _device(name: Any, index: Any = None) -> devices.device:
    require(type(name) is str and (index is None or type(index) is int), "a device has no name")
    return devices.device(name, index)


class TensorUnpickler(Unpickler):
    def __init__(
        self, read_storage: Callable[[str, int, np.dtype], np.ndarray], map_location: Any, **text: str
    ) -> None:
        """`read_storage(key, count, dtype)` gives a vector of that many elements, or raises."""
        super().__init__(**text)
        self._read_storage, self._map_location = read_storage, map_location
        self._storages: dict[str, Tensor] = {}
        self.classes |= _CLASSES
        self.constructors |= {Size: lambda sizes: Size(naturals(sizes, "sizes")), devices.device: _device}
        self.functions |= {
            "torch._utils._rebuild_tensor": _rebuild_tensor,
            torch_names.REBUILD_TENSOR: _rebuild_tensor,
            "torch._utils._rebuild_tensor_v3": _rebuild_typed_tensor,
            torch_names.REBUILD_QUANTIZED: _rebuild_quantized,
            torch_names.REBUILD_PARAMETER: _rebuild_parameter,
            torch_names.REBUILD_PARAMETER_WITH_STATE: _rebuild_parameter,
            torch_names.REBUILD_SUBCLASS: functools.partial(_rebuild_subclass, list(self.admitted.values())),
        }

    def persistent_load(self, identity: Any) -> Tensor:
        tag, kind, key, location, count, *view = few(identity)
        is_storage = tag == "storage" and type(kind) is _StorageType and type(key) is type(location) is str
        require(is_storage and not any(view), "it refers to something that is not a storage")
        if key not in self._storages:
            naturals((count,), "a storage's sizes")
            vector = wrap(self._read_storage(key, count, kind.dtype.numpy))
            self._storages[key] = relocated(vector, location, self._map_location)
        storage = self._storages[key]
        if not count:  # PyTorch lets tensors of several types share an empty storage
            return storage.new_empty(0, dtype=kind.dtype)
        require(storage.dtype is kind.dtype, "it uses one storage as two types")
        return storage
