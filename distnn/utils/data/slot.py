"""Shared memory through which a loader and a worker pass one value at a time.

It is a `memfd`: it has no name that could be left behind, and does not count against the size of /dev/shm. Its pages
are reused, and arrays are copied out of it, so batches are ordinary tensors that may be kept in any number.
"""

import os
import pickle
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np

from distnn.core.devices import CPU

_LARGE_BYTES = 1 << 14  # smaller arrays travel inside the pickle
_BYTE, _SIZE = np.dtype(np.uint8), np.dtype(np.int64)


def _inherited(handle: Any) -> "Slot":
    return Slot(handle.detach())


class Slot:
    """Holds a count of parts, their sizes, a pickle, and the pickle's large arrays."""

    def __init__(self, descriptor: int | None = None) -> None:
        self._file = open(os.memfd_create("distnn-batch") if descriptor is None else descriptor, "r+b", 0)  # noqa: SIM115

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherited, (DupFd(self._file.fileno()),)

    def close(self) -> None:
        self._file.close()

    def put(self, value: Any) -> None:
        arrays: list[memoryview] = []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if (view := buffer.raw()).nbytes >= _LARGE_BYTES:
                arrays.append(view)
            return view.nbytes < _LARGE_BYTES

        parts = [memoryview(pickle.dumps(value, 5, buffer_callback=stays_inside)), *arrays]
        header = np.array([len(parts), *map(len, parts)], _SIZE)
        self._file.seek(0)
        for rest in (header.data.cast("B"), *parts):
            while rest:  # one call moves at most 2 GiB
                rest = rest[self._file.write(rest) :]

    def take(self) -> Any:
        self._file.seek(0)
        count = self._read(_SIZE.itemsize).view(_SIZE).item()
        pickled, *arrays = map(self._read, self._read(count * _SIZE.itemsize).view(_SIZE).tolist())
        return pickle.loads(pickled, buffers=arrays)

    def _read(self, size: int) -> Any:
        array = CPU.kernels.empty((size,), _BYTE)
        rest = array.data
        while rest:
            if not (done := self._file.readinto(rest)):
                raise EOFError(f"a loader's shared memory ends {len(rest)} bytes early")
            rest = rest[done:]
        return array
