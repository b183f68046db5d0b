"""PyTorch's format: an uncompressed zip, whose one folder holds `data.pkl` and a file in `data/` for each storage."""

import io
import mmap
import struct
import sys
import types
import zipfile
import zlib
from typing import IO, Any

import numpy as np

from distnn.core.devices import CPU
from distnn.serialization.errors import UnreadableFileError, require
from distnn.serialization.tensor_pickler import pickled
from distnn.serialization.tensor_unpickler import TensorUnpickler

MAGIC = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # the magic, then the lengths of the name and of the extra fields
_ALIGNMENT = 64  # of each record in the file, so that it can be mapped into memory
_PADDING_FIELD, _ZIP64_FIELD_BYTES = struct.Struct("<2sH"), 20
_BEST_DEFLATION = 1032
_CHUNK_BYTES = 1 << 20  # a chunk is still in the cache when it is written, after its checksum


def write_archive(obj: Any, stream: IO[bytes], protocol: int) -> None:
    data, storages = pickled(obj, protocol)
    # Unable to seek, zipfile puts each checksum after its record, as PyTorch does, and so saves a flush a record.
    sink: Any = types.SimpleNamespace(write=stream.write, flush=getattr(stream, "flush", lambda: None))
    with zipfile.ZipFile(sink, "w") as archive:
        _write_record(archive, "data.pkl", memoryview(data))
        _write_record(archive, "byteorder", memoryview(sys.byteorder.encode()))
        for number, storage in enumerate(storages):
            host = storage._device.kernels.to_host(storage._array)
            _write_record(archive, f"data/{number}", host.view(np.uint8).data)
        _write_record(archive, "version", memoryview(b"3\n"))


def _write_record(archive: zipfile.ZipFile, name: str, data: memoryview) -> None:
    info, is_large = zipfile.ZipInfo(f"archive/{name}"), len(data) >= 1 << 30
    header = _LOCAL_HEADER.size + len(info.filename) + _PADDING_FIELD.size + _ZIP64_FIELD_BYTES * is_large
    padding = -(archive.start_dir + header) % _ALIGNMENT
    info.extra = _PADDING_FIELD.pack(b"FB", padding) + bytes(padding)
    with archive.open(info, "w", force_zip64=is_large) as record:
        for start in range(0, len(data), _CHUNK_BYTES):
            record.write(data[start : start + _CHUNK_BYTES])
    info.extra = b""  # the directory needs no padding


def read_into(stream: Any, array: np.ndarray) -> None:
    rest = array.view(np.uint8).data
    while rest:
        count = stream.readinto(rest)
        require(count, "it is truncated")
        rest = rest[count:]


class _Archive:
    """`zipfile` reads the directory. Records go straight into their arrays, once the file is known to hold them."""

    def __init__(self, stream: IO[bytes], is_mapped: bool) -> None:
        self._stream, self._size = stream, stream.seek(0, io.SEEK_END)
        try:
            self._zip = zipfile.ZipFile(stream)
        except (zipfile.BadZipFile, OSError) as error:
            raise UnreadableFileError("it is truncated or damaged: its zip directory cannot be read") from error
        self._records = {info.filename.partition("/")[2]: info for info in self._zip.infolist()}
        require("data.pkl" in self._records, "it is a zip file, but not one from distnn.save or torch.save")
        require("constants.pkl" not in self._records, "it is a TorchScript archive; save the model's state_dict()")
        declared = sum(info.compress_size for info in self._records.values())
        require(declared <= self._size, f"its records declare {declared} bytes, but the file has {self._size}")
        self._mapping = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY) if is_mapped else None
        self._is_swapped = self.checked_bytes("byteorder", b"little").decode() != sys.byteorder

    def checked_bytes(self, name: str, default: bytes = b"") -> bytes:
        if name not in self._records:
            return default
        info = self._records[name]
        data = self._vector(info, np.dtype(np.uint8)).tobytes()
        require(info.CRC in (0, zlib.crc32(data)), f"its {name} does not match its checksum")  # PyTorch can omit it
        return data

    def storage(self, key: str, count: int, dtype: np.dtype) -> np.ndarray:
        info, size = self._records.get(f"data/{key}"), count * dtype.itemsize
        if info is None or info.file_size != size:
            raise UnreadableFileError(
                f"storage {key[:40]} declares {size} bytes but has {info.file_size if info else 0}"
            )
        vector = self._vector(info, dtype)
        return vector.byteswap() if self._is_swapped else vector

    def _vector(self, info: zipfile.ZipInfo, dtype: np.dtype) -> np.ndarray:
        start, shape = self._start_of(info), (info.file_size // dtype.itemsize,)
        if info.compress_type == zipfile.ZIP_STORED and self._mapping is not None and not start % dtype.itemsize:
            return np.ndarray(shape, dtype, self._mapping, start)
        vector = CPU.kernels.empty(shape, dtype)
        if info.compress_type == zipfile.ZIP_STORED:
            read_into(self._stream, vector)
        else:
            with self._zip.open(info) as record:
                read_into(record, vector)
        return vector

    def _start_of(self, info: zipfile.ZipInfo) -> int:
        """Also moves the stream there."""
        complaint = f"its record {info.filename} is damaged, or declares more bytes than the file has"
        growth = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: _BEST_DEFLATION}.get(info.compress_type, 0)
        require(info.file_size <= growth * info.compress_size, complaint)
        require(0 <= info.header_offset <= self._size - _LOCAL_HEADER.size, complaint)
        self._stream.seek(info.header_offset)
        magic, *lengths = _LOCAL_HEADER.unpack(self._stream.read(_LOCAL_HEADER.size))
        start = self._stream.seek(sum(lengths), io.SEEK_CUR)
        require(magic == MAGIC and start + info.compress_size <= self._size, complaint)
        return start


def read_archive(stream: IO[bytes], map_location: Any, is_mapped: bool, **text: str) -> Any:
    archive = _Archive(stream, is_mapped)
    return TensorUnpickler(archive.storage, map_location, **text).load(io.BytesIO(archive.checked_bytes("data.pkl")))
