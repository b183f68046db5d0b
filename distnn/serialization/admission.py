"""The classes and functions that the user lets files name."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

_admitted: list[Any] = []  # as given: each a class or function, or a pair of one and its name in files


def _named(entry: Any) -> tuple[str, Any]:
    if isinstance(entry, tuple) and len(entry) == 2 and isinstance(entry[1], str):
        return entry[1], entry[0]
    if not hasattr(entry, "__qualname__"):
        raise TypeError(f"expected a class, a function, or a pair of one and its dotted name, but got {entry!r}")
    return f"{entry.__module__}.{entry.__qualname__}", entry


def admitted_by_name() -> dict[str, Any]:
    return dict(map(_named, _admitted))


def add_safe_globals(safe_globals: Iterable[Any]) -> None:
    """Let `load` use these classes and functions. A file may then call them with any arguments.

    An entry may be a pair `(cls, "module.Name")`, for a class that had another name when the file was saved.
    """
    entries = list(safe_globals)
    for entry in entries:
        _named(entry)
    _admitted.extend(entry for entry in entries if entry not in _admitted)


def get_safe_globals() -> list[Any]:
    return list(_admitted)


def clear_safe_globals() -> None:
    _admitted.clear()


@contextlib.contextmanager
def safe_globals(safe_globals: Iterable[Any]) -> Iterator[None]:
    """`add_safe_globals` for one block."""
    added = [entry for entry in safe_globals if entry not in _admitted]
    add_safe_globals(added)
    try:
        yield
    finally:
        _admitted[:] = [entry for entry in _admitted if entry not in added]
