"""Replacing a file all at once."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a path to write to. It takes the place of `path` if the block succeeds, and is removed otherwise."""
    target = os.path.realpath(path) if os.path.islink(path) else os.fspath(path)
    old_mode = os.stat(path).st_mode if os.path.exists(path) else None
    if old_mode is not None and not stat.S_ISREG(old_mode):  # a pipe or a device must stay what it is
        yield Path(path)
        return
    folder, name = os.path.split(target)
    partial = os.path.join(folder, f".{name[:40]}.{secrets.token_hex(4)}.partial")
    try:
        # Never more open than the old file, even while it is being written.
        os.close(os.open(partial, os.O_CREAT | os.O_EXCL, 0o666 if old_mode is None else 0o600))
    except (FileNotFoundError, NotADirectoryError):
        raise RuntimeError(f"Parent directory {Path(path).parent} does not exist.") from None
    try:
        mode = old_mode or os.stat(partial).st_mode
        yield Path(partial)
        os.chmod(partial, stat.S_IMODE(mode))  # the writer may have made the file anew
        os.replace(partial, target)
    except BaseException:
        with suppress(FileNotFoundError):
            os.unlink(partial)
        raise
