"""PyTorch's format before 1.6, which many published weights still have: five pickles, and then the storages."""

import io
from typing import Any

import numpy as np

from distnn.core.devices import CPU
from distnn.serialization.archive import read_into
from distnn.serialization.errors import require
from distnn.serialization.tensor_unpickler import TensorUnpickler

MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")  # the first pickle holds this number


def read_legacy(data: bytes, map_location: Any, **text: str) -> Any:
    stream, vectors, room = io.BytesIO(data), {}, len(data)

    def reserve(key: str, count: int, dtype: np.dtype) -> np.ndarray:
        nonlocal room
        room -= count * dtype.itemsize
        require(room >= 0, f"it is truncated: its storages declare more than its {len(data)} bytes")
        vectors[key] = CPU.kernels.empty((count,), dtype)
        return vectors[key]

    # Only the object's pickle gives the storages' types, so a first pass over it finds them.
    survey = TensorUnpickler(reserve, "cpu", **text)
    for _ in ("magic", "version", "system"):
        survey.load(stream)
    start = stream.tell()
    survey.load(stream)
    keys = survey.load(stream)
    require(type(keys) is list and all(type(key) is str for key in keys), "its list of storages is damaged")
    require(sorted(keys) == sorted(vectors), "it lacks some of its storages")
    for key in keys:
        count = int.from_bytes(stream.read(8), "little")
        require(count == vectors[key].size, f"it is truncated or damaged at storage {key[:40]}")
        read_into(stream, vectors[key])
    stream.seek(start)
    return TensorUnpickler(lambda key, count, dtype: vectors[key], map_location, **text).load(stream)
