"""Share memory with other libraries through DLPack.

NumPy does the work. It has no bfloat16, so those elements pass through it as uint16, relabelled in the capsule.
"""

import ctypes
from typing import Any

import numpy as np

from distnn.core import dtypes
from distnn.core.binding import method
from distnn.core.tensor import Tensor
from distnn.ops.creation import from_numpy
from distnn.ops.declaration import op
from distnn_kernels.cpu.arrays import standalone

_UNSIGNED, _BFLOAT = 1, 4
_TYPE_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}  # by the capsule's name

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _type_code(capsule: Any) -> ctypes.c_uint8:
    name = _capsule_name(capsule)
    if name not in _TYPE_CODE_OFFSETS:
        raise RuntimeError(f"from_dlpack needs an unused DLPack capsule, but got one named {name!r}")
    return ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _TYPE_CODE_OFFSETS[name])


@method()
def __dlpack_device__(self: Tensor) -> tuple[int, int]:
    return self._array.__dlpack_device__()


@method()
def __dlpack__(self: Tensor, **options: Any) -> Any:
    if self.requires_grad:
        raise BufferError("Can't export tensors that require gradient, use tensor.detach()")
    if self.dtype is not dtypes.bfloat16:
        return self._exposed().__dlpack__(**options)
    capsule = self._exposed().view(np.uint16).__dlpack__(**options)
    _type_code(capsule).value = _BFLOAT
    return capsule


@op(method=False)
def to_dlpack(tensor: Tensor) -> Any:
    """A capsule, which one consumer may take."""
    return __dlpack__(tensor.detach())


class _Offer:
    """A capsule as the exporter that NumPy wants."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: Any) -> Any:
        return self._capsule


@op(method=False)
def from_dlpack(ext_tensor: Any, *, device: Any = None, copy: bool | None = None) -> Tensor:
    """A tensor over the memory of an object with `__dlpack__`, or of a capsule."""
    capsule = ext_tensor
    if hasattr(ext_tensor, "__dlpack__"):
        capsule = ext_tensor.__dlpack__(max_version=(1, 0))
    elif type(capsule).__name__ != "PyCapsule":
        raise TypeError(f"from_dlpack takes an object with __dlpack__ or a capsule, not {type(capsule).__name__}")
    code = _type_code(capsule)
    if is_bfloat16 := code.value == _BFLOAT:
        code.value = _UNSIGNED
    is_unversioned = _capsule_name(capsule) == b"dltensor"
    array = np.from_dlpack(_Offer(capsule))
    if is_unversioned:  # such a capsule cannot say that it is writable, so NumPy assumes that it is not
        array = standalone(array, writable=True)
    result = from_numpy(array.view(dtypes.bfloat16.numpy) if is_bfloat16 else array)
    return result.to(device, copy=bool(copy))
