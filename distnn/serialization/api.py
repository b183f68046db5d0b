"""`save` and `load`."""

import contextlib
import io
import os
import pickle
from pathlib import Path
from typing import IO, Any

from distnn.core import devices
from distnn.serialization import archive, legacy
from distnn.serialization.atomic import replacing
from distnn.serialization.errors import UnreadableFileError, reading, require
from distnn.serialization.safetensors_files import SUFFIX, read_safetensors, write_safetensors
from distnn.serialization.unpickler import Unpickler

File = str | os.PathLike[str] | IO[bytes]
_BUFFER_BYTES = 1 << 18


def _name_of(f: Any, method: str) -> str:
    if isinstance(f, str | os.PathLike):
        return os.fspath(f)
    if isinstance(f, io.TextIOBase) or not hasattr(f, method):
        raise TypeError(f"expected a path or a binary file with a {method} method, but got a {type(f).__name__}")
    return str(getattr(f, "name", "the stream"))


def _check_pickle_module(module: Any) -> None:
    if module is not None and module is not pickle:
        raise ValueError(f"pickle_module must be pickle, not {module!r}: distnn has its own pickler and unpickler")


def save(
    obj: object,
    f: File,
    pickle_module: Any = pickle,
    pickle_protocol: int = 2,
    _use_new_zipfile_serialization: bool = True,
) -> None:
    """Write `obj` in PyTorch's zip format; or, if the name ends in ".safetensors", a mapping of tensors in that one.

    A path keeps its old contents unless the whole save succeeds. NumPy scalars become Python's numbers.
    """
    _check_pickle_module(pickle_module)
    if not 2 <= pickle_protocol <= pickle.HIGHEST_PROTOCOL:
        raise ValueError(f"pickle_protocol must be from 2 to {pickle.HIGHEST_PROTOCOL}, but got {pickle_protocol}")
    is_safetensors = _name_of(f, "write").lower().endswith(SUFFIX)
    with contextlib.ExitStack() as stack:
        target = stack.enter_context(replacing(f)) if isinstance(f, str | os.PathLike) else f
        if is_safetensors and isinstance(target, Path) and target.is_file():
            write_safetensors(obj, target)
            return
        stream = stack.enter_context(target.open("wb", _BUFFER_BYTES)) if isinstance(target, Path) else target
        if is_safetensors:
            write_safetensors(obj, stream)
        else:
            archive.write_archive(obj, stream, pickle_protocol)


def load(
    f: File,
    map_location: Any = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    encoding: str = "utf-8",
    errors: str = "strict",
) -> Any:
    """Read a file from `save` or `torch.save`, or a safetensors file.

    Whatever `weights_only` says, the file may hold only tensors, plain Python and NumPy values, and what `safe_globals`
    admits. `map_location` is a device, a dict from saved to new devices, or `function(storage, saved_device)`, whose
    storage is a vector. With `mmap`, a zip file's tensors are read when they are used; changes stay out of the file.
    """
    _check_pickle_module(pickle_module)
    if not (map_location is None or callable(map_location) or isinstance(map_location, dict)):
        map_location = str(devices.resolve(map_location))
    name, path = _name_of(f, "read"), Path(f) if isinstance(f, str | os.PathLike) else None
    if mmap and path is None:
        raise ValueError("f must be a file path in order to use the mmap argument")
    with _opened(f) as stream, reading(name):
        start = stream.tell()
        head = stream.read(32)
        stream.seek(start)
        require(head, "it is empty")
        if head.startswith(archive.MAGIC):
            return archive.read_archive(stream, map_location, bool(mmap), encoding=encoding, errors=errors)
        if legacy.MAGIC in head:
            return legacy.read_legacy(stream.read(), map_location, encoding=encoding, errors=errors)
        if head[8:9] == b"{" or name.lower().endswith(SUFFIX):
            return read_safetensors(path or stream, map_location)
        raise UnreadableFileError(f"it is neither in PyTorch's format nor safetensors; it starts with {head!r}")


def load_pickle(f: File, encoding: str = "utf-8", errors: str = "strict") -> Any:
    """Read a plain pickle of Python's values and NumPy's arrays, such as CIFAR's, under the same rules as `load`.

    Python 2's strings are decoded with `encoding`: "latin1" gives text and "bytes" leaves them as they are.
    """
    name = _name_of(f, "read")
    with _opened(f) as stream, reading(name):
        return Unpickler(encoding, errors).load(io.BytesIO(stream.read()))


def _opened(f: File) -> contextlib.AbstractContextManager[IO[bytes]]:
    return open(f, "rb") if isinstance(f, str | os.PathLike) else contextlib.nullcontext(f)
