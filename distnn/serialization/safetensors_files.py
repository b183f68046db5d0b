"""The safetensors format: a flat mapping of names to tensors."""

import errno
import re
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors
import safetensors.numpy

from distnn.core import dtypes
from distnn.core.tensor import Tensor, wrap
from distnn.serialization.errors import UnreadableFileError, require
from distnn.serialization.tensor_unpickler import relocated

SUFFIX = ".safetensors"
_METADATA = {"format": "pt"}  # Hugging Face's loaders ask for it
_DTYPES = {
    "BOOL": dtypes.bool_, "U8": dtypes.uint8, "I8": dtypes.int8, "I16": dtypes.int16, "I32": dtypes.int32,
    "I64": dtypes.int64, "F16": dtypes.float16, "BF16": dtypes.bfloat16, "F32": dtypes.float32, "F64": dtypes.float64,
}  # fmt: skip


def _arrays(tensors: Any) -> dict[str, np.ndarray]:
    advice = f"a {SUFFIX} file holds only a mapping of names to tensors; use another extension, such as .pt"
    if not isinstance(tensors, Mapping):
        raise TypeError(f"cannot save a {type(tensors).__name__}: {advice}")
    for name, tensor in tensors.items():
        if not isinstance(name, str) or name == "__metadata__" or not isinstance(tensor, Tensor) or tensor.is_quantized:
            raise TypeError(f"cannot save the {type(tensor).__name__} under the key {name!r}: {advice}")
    return {
        name: tensor._device.kernels.to_host(tensor.detach().contiguous()._array) for name, tensor in tensors.items()
    }


def write_safetensors(tensors: Any, target: Path | IO[bytes]) -> None:
    if not isinstance(target, Path):
        target.write(safetensors.numpy.save(_arrays(tensors), _METADATA))
        return
    try:
        safetensors.numpy.save_file(_arrays(tensors), target, _METADATA)
    except safetensors.SafetensorError as error:
        number = re.search(r"os error (\d+)", str(error))
        raise OSError(int(number[1]) if number else errno.EIO, str(error)) from None


def _dtype(name: str, code: str) -> np.dtype:
    require(code in _DTYPES, f"its tensor {name} has the type {code}, which distnn lacks")
    return _DTYPES[code].numpy


def read_safetensors(source: Path | IO[bytes], map_location: Any) -> dict[str, Tensor]:
    arrays = {}
    try:
        if isinstance(source, Path):
            with safetensors.safe_open(source, "numpy") as file:
                for name in file.offset_keys():
                    _dtype(name, file.get_slice(name).get_dtype())
                    arrays[name] = file.get_tensor(name)
        else:
            for name, entry in safetensors.deserialize(source.read()):
                arrays[name] = np.frombuffer(entry["data"], _dtype(name, entry["dtype"])).reshape(entry["shape"])
    except safetensors.SafetensorError as error:
        raise UnreadableFileError(f"it is not a whole safetensors file ({error})") from None
    return {name: relocated(wrap(array), "cpu", map_location) for name, array in arrays.items()}
