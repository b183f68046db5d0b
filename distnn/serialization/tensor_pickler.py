"""Pickles objects as PyTorch does: tensors refer to storages, which the archive holds separately."""

import codecs
import functools
import io
import mmap
import pickle
import struct
from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np

from distnn.core import devices, dtypes
from distnn.core.size import Size
from distnn.core.tensor import Tensor, wrap
from distnn.nn.parameter import Parameter
from distnn.ops.copying import user_attributes
from distnn.serialization import torch_names

_NAMES_BY_ID = {id(value): name for name, value in torch_names.NAMED.items()}
_PythonPickler: Any = pickle._Pickler
_NUMBERS = {kind: _PythonPickler.dispatch[kind] for kind in (int, float, bool, type(None))}


class _Encoded(NamedTuple):
    """Instructions that stand for one value."""

    code: bytes


def _global(dotted: str) -> bytes:
    module, _, name = dotted.rpartition(".")
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _text(text: str) -> bytes:
    return pickle.BINUNICODE + struct.pack("<I", len(text)) + text.encode("ascii")


@functools.lru_cache(1024)
def _integer(number: int) -> bytes:
    if number < 256:
        return pickle.BININT1 + bytes([number])
    return pickle.LONG1 + struct.pack("<Bq", 8, number)


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


_STORAGE_TYPES = {dtype: _text("storage") + _global(name) for dtype, name in torch_names.STORAGE_NAMES.items()}
_NO_HOOKS = _global("collections.OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE


class _TensorPickler(_PythonPickler):
    """The pickler in C cannot name a class that it cannot import, nor write a NumPy scalar as a plain number."""

    def __init__(self, stream: io.BytesIO, protocol: int) -> None:
        super().__init__(stream, protocol)
        self.storages: list[Tensor] = []
        self._numbers: dict[tuple[Any, ...], int] = {}

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        kind = type(obj)
        if kind in _NUMBERS:
            _NUMBERS[kind](self, obj)
        elif kind is _Encoded:
            self.write(obj.code)
        elif isinstance(obj, Tensor) and id(obj) not in self.memo:
            self._save_tensor(obj)
        elif id(obj) in _NAMES_BY_ID:
            self.write(_global(_NAMES_BY_ID[id(obj)]))
        elif isinstance(obj, np.generic) and obj.dtype.kind not in "mM" and not isinstance(obj.item(), np.generic):
            self.save(obj.item())
        elif kind is Size:
            self._save_call("torch.Size", tuple(obj))
        elif kind is devices.device:
            self._save_call("torch.device", str(obj))
        elif kind is bytes and not obj:  # PyTorch refuses pickle's own form of this
            self.save_reduce(codecs.encode, ("", "latin1"))
        else:
            super().save(obj, save_persistent_id)

    def _save_call(self, function: str, *arguments: Any) -> None:
        self.write(_global(function))
        self.save(arguments)
        self.write(pickle.REDUCE)

    def _save_tensor(self, tensor: Tensor) -> None:
        kind, attributes = type(tensor), user_attributes(tensor)
        if kind not in (Tensor, Parameter) and kind.__module__.startswith("distnn."):
            kind, attributes = Tensor, {}  # distnn's own ways of holding values are no part of a file
        attributes.pop("placement", None)  # it holds process groups
        rebuild = _global(torch_names.REBUILD_TENSOR)
        if tensor.is_quantized:
            self._save_quantized(tensor)
        elif kind is Parameter:
            data = _Encoded(rebuild + self._arguments(tensor, False) + pickle.REDUCE)
            arguments: tuple[Any, ...] = data, tensor.requires_grad, OrderedDict()
            if attributes:
                self._save_call(torch_names.REBUILD_PARAMETER_WITH_STATE, *arguments, attributes)
            else:
                self._save_call(torch_names.REBUILD_PARAMETER, *arguments)
        elif attributes or kind is not Tensor:
            encoded = _Encoded(self._arguments(tensor, tensor.requires_grad))
            self._save_call(torch_names.REBUILD_SUBCLASS, _Encoded(rebuild), kind, encoded, attributes)
        else:
            self.write(rebuild + self._arguments(tensor, tensor.requires_grad) + pickle.REDUCE)
        self.memoize(tensor)

    def _save_quantized(self, tensor: Any) -> None:
        grid = tensor.qscheme(), tensor._scale, tensor._zero_point, *([] if tensor._axis is None else [tensor._axis])
        view = map(_Encoded, self._view(tensor._codes, tensor.dtype))
        self._save_call(torch_names.REBUILD_QUANTIZED, *view, grid, False, OrderedDict())

    def _arguments(self, tensor: Tensor, requires_grad: bool) -> bytes:
        flag = pickle.NEWTRUE if requires_grad else pickle.NEWFALSE
        return _tuple(*self._view(tensor, tensor.dtype), flag, _NO_HOOKS)

    def _view(self, tensor: Tensor, dtype: dtypes.dtype) -> tuple[bytes, ...]:
        """(storage, offset, sizes, strides)"""
        device, array = tensor._device, tensor._exposed()
        is_whole = array.flags.c_contiguous and (array.base is None or isinstance(array.base, mmap.mmap))
        memory, offset = (array.reshape(-1), 0) if is_whole or not array.size else device.kernels.memory_of(array)
        place = device.name, device.kernels.address(memory), memory.size, dtype
        number = self._numbers.setdefault(place if array.size else (len(self.storages),), len(self.storages))
        if number == len(self.storages):
            self.storages.append(wrap(memory, device))
        storage = _tuple(_STORAGE_TYPES[dtype], _text(str(number)), _text(device.name), _integer(memory.size))
        return (
            storage + pickle.BINPERSID,
            _integer(offset),
            _tuple(*map(_integer, array.shape)),
            _tuple(*map(_integer, tensor.stride())),
        )


def pickled(obj: Any, protocol: int) -> tuple[bytes, list[Tensor]]:
    """The pickle, and the storages that it refers to by number, as vectors."""
    stream = io.BytesIO()
    pickler = _TensorPickler(stream, protocol)
    pickler.dump(obj)
    return stream.getvalue(), pickler.storages
