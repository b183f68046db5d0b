"""Compiled code on disk. A missing, damaged or unwritable cache costs time and nothing else."""

import contextlib
import functools
import hashlib
import os
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path

import filelock
import llvmlite.binding
import numba

import distnn_kernels
from distnn_kernels.cpu.jit import host

_PACKAGE = Path(distnn_kernels.__file__).parent
_IMPORT = re.compile(r"^from distnn_kernels\.([\w.]+) import (\([^)]*\)|.*)", re.MULTILINE)
_CHECKSUM_BYTES = 32
_QUIET_SECONDS = 2
_LOCK_SECONDS = 60  # past this, the holder is probably stopped: compile without it

_seconds_compiling = 0.0


def folder() -> Path:
    if chosen := os.environ.get("DISTNN_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "distnn")


@functools.cache
def _source_digest(path: Path) -> bytes:
    """Covers a file and every kernel file that it imports, since Numba compiles their code into it."""
    source = path.read_text(encoding="utf-8")
    digest = hashlib.sha256(source.encode())
    for module, names in _IMPORT.findall(source):
        base = _PACKAGE.joinpath(*module.split("."))
        for name in re.findall(r"\w+", names):
            candidates = (base.with_suffix(".py"), base / f"{name}.py", base / "__init__.py")
            digest.update(_source_digest(next(filter(_exists, candidates))))
    return digest.digest()


_exists = functools.cache(Path.exists)


def key(source_file: str, *details: object) -> str:
    """A name for the code that this source, with these details, compiles to on this machine."""
    processor = numba.config.CPU_NAME or llvmlite.binding.get_host_cpu_name()
    setting = (sys.version, numba.__version__, llvmlite.__version__, processor, host.FEATURES, host.VECTOR_BYTES)
    sources = _source_digest(Path(source_file)) + _source_digest(Path(__file__).with_name("__init__.py"))
    return hashlib.sha256(sources + repr((setting, details)).encode()).hexdigest()[:32]


def fetch(name: str, build: Callable[[], bytes]) -> bytes:
    """The stored entry, or else `build()`'s. Of the processes that want an entry at once, one builds it."""
    path = folder() / name
    if entry := _read(path):
        return entry
    started = time.monotonic()
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, NotImplementedError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            held.enter_context(filelock.FileLock(f"{path}.lock", timeout=_LOCK_SECONDS).acquire(poll_interval=0.01))
        if entry := _read(path):
            return entry
        entry = build()
        with contextlib.suppress(OSError):
            path.write_bytes(hashlib.sha256(entry).digest() + entry)  # the checksum exposes a torn write
    _report_wait(time.monotonic() - started)
    return entry


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, entry = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return entry if hashlib.sha256(entry).digest() == checksum else None


def _report_wait(seconds: float) -> None:
    global _seconds_compiling
    if _seconds_compiling <= _QUIET_SECONDS < _seconds_compiling + seconds:
        print(f"distnn: compiling kernels for this processor; later runs load them from {folder()}", file=sys.stderr)
    _seconds_compiling += seconds
