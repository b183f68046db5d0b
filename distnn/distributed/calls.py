"""How a call is described to other ranks and to people."""

import contextlib
import hashlib
import linecache
import os
import sys
import threading
from collections.abc import Iterator
from types import FrameType

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def digest(text: str) -> int:
    """63 bits that are the same in every process."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


class Call:
    """All that the ranks of a collective must agree on, in words."""

    __slots__ = ("key", "text")

    def __init__(self, text: str) -> None:
        self.text, self.key = text, digest(text)


class _Context(threading.local):
    line = ""  # on a communication thread: where the running operation was asked for
    hint = ""
    call: Call | None = None  # the user's call, while a step of it runs under another name
    limit: float | None = None  # the seconds that one wait may last


context = _Context()


@contextlib.contextmanager
def hint(text: str) -> Iterator[None]:
    """Reports on calls made inside show `text`, which says what they are for and what may have gone wrong."""
    outer, context.hint = context.hint, text
    try:
        yield
    finally:
        context.hint = outer


def source_line() -> str:
    """The innermost line of the user's code, and any hint."""
    if context.line:
        return context.line
    frame: FrameType = sys._getframe(1)
    while frame.f_back and (frame.f_code.co_filename.startswith(_PACKAGE) or _is_contextlib(frame)):
        frame = frame.f_back
    path = frame.f_code.co_filename
    code = linecache.getline(path, frame.f_lineno).strip()
    line = f"{path}:{frame.f_lineno}: {code}" if code else f"{path}:{frame.f_lineno}"
    return f"{line}\n    ({context.hint})" if context.hint else line


def _is_contextlib(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "contextlib"
