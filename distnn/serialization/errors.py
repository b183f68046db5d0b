"""What reading raises."""

import contextlib
import pickle
from collections.abc import Iterator


class UnreadableFileError(pickle.UnpicklingError, RuntimeError):
    """A file is damaged, is of another format, or holds something that is not admitted."""


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Whatever a file's contents make a parser raise becomes one error, which names the file."""
    try:
        yield
    except UnreadableFileError as error:
        raise UnreadableFileError(f"cannot load {name}: {error}") from error.__cause__
    except (OSError, MemoryError):
        raise
    except Exception as error:
        raise UnreadableFileError(f"cannot load {name}: it is damaged ({type(error).__name__}: {error})") from error


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise UnreadableFileError(complaint)
