"""PyTorch's older way to name dtypes: `FloatTensor` and its kin, `Tensor.type` and `Tensor.new`."""

from typing import Any

from distnn.core import devices, dtypes
from distnn.core.binding import method
from distnn.core.tensor import Tensor
from distnn.ops.creation import construct
from distnn.ops.declaration import export

_NAMES = {
    dtypes.bool_: "BoolTensor", dtypes.uint8: "ByteTensor", dtypes.int8: "CharTensor", dtypes.int16: "ShortTensor",
    dtypes.int32: "IntTensor", dtypes.int64: "LongTensor", dtypes.float16: "HalfTensor",
    dtypes.bfloat16: "BFloat16Tensor", dtypes.float32: "FloatTensor", dtypes.float64: "DoubleTensor",
}  # fmt: skip


class TensorType(type):
    """Calling such a class makes a plain Tensor, and `isinstance` asks about the dtype and the device."""

    dtype: dtypes.dtype
    device_type: str

    def __call__(cls, *args: Any, device: Any = None) -> Tensor:
        if device is not None and devices.device(device).type != cls.device_type:
            raise RuntimeError(f"{cls.__name__} makes tensors on the {cls.device_type}, not on {device}")
        return construct(cls.dtype, args, device or cls.device_type)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, Tensor) and (instance.dtype, instance.device.type) == (cls.dtype, cls.device_type)


def _module(device_type: str) -> str:
    return "distnn" if device_type == "cpu" else f"distnn.{device_type}"


TENSOR_TYPES = {
    f"{_module(place)}.{name}": TensorType(
        name, (), {"dtype": dtype, "device_type": place, "__module__": _module(place)}
    )
    for place in ("cpu", "cuda")
    for dtype, name in _NAMES.items()
}
for _name in _NAMES.values():
    export(_name, TENSOR_TYPES[f"distnn.{_name}"])


@method("type")
def type_or_cast(self: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    """The name of the tensor's type; or the tensor as a dtype, a type such as `FloatTensor`, or a type's name."""
    if dtype is None:
        return f"{_module(self._device.type)}.{_NAMES[self.dtype]}"
    if dtype is Tensor:
        return self.to(devices.CPU, dtypes.get_default_dtype())
    if isinstance(dtype, str):
        package, _, rest = dtype.partition(".")
        if package not in ("distnn", "torch") or f"distnn.{rest}" not in TENSOR_TYPES:
            raise ValueError(f"invalid type: {dtype!r}")
        dtype = TENSOR_TYPES[f"distnn.{rest}"]
    if isinstance(dtype, TensorType):
        return self.to(None if self._device.type == dtype.device_type else dtype.device_type, dtype.dtype)
    return self.to(dtype=dtype)


@method()
def new(self: Tensor, *args: Any, device: Any = None) -> Tensor:
    """`Tensor(data)` or `Tensor(*sizes)`, of this tensor's dtype and device."""
    return construct(self.dtype, args, self._device if device is None else device)
