"""Settings that change what ops do, such as whether they record a graph. Each thread has its own settings."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any


class _Mode(threading.local):
    enabled = True
    autocast: Any = None  # or, by device type, the half dtype that products run in
    batch_peers: Any = None  # or a function that gives a batch norm's input its `Peers`
    on_new_parameter: Any = None  # or a function that sees each parameter that a module registers


mode = _Mode()


@contextlib.contextmanager
def setting(**values: Any) -> Iterator[None]:
    before = {name: getattr(mode, name) for name in values}
    vars(mode).update(values)
    try:
        yield
    finally:
        vars(mode).update(before)


def is_grad_enabled() -> bool:
    return mode.enabled


class _GradMode:
    """A context manager and a decorator."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._previous: tuple[bool, ...] = ()

    def __enter__(self) -> None:
        self._previous += (mode.enabled,)
        mode.enabled = self._enabled

    def __exit__(self, *exception: object) -> None:
        mode.enabled, self._previous = self._previous[-1], self._previous[:-1]

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def inside(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with _GradMode(self._enabled):
                return call(*args, **kwargs)

        def run(*args: Any, **kwargs: Any) -> Any:
            return inside(function, *args, **kwargs)

        def iterate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            # The mode holds while the generator runs, and not while it is suspended.
            generator = function(*args, **kwargs)
            resume, message = generator.send, None
            while True:
                try:
                    item = inside(resume, message)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, message = generator.send, (yield item)
                except BaseException as error:
                    resume, message = generator.throw, error

        return functools.wraps(function)(iterate if inspect.isgeneratorfunction(function) else run)


def no_grad(function: Callable[..., Any] | None = None) -> Any:
    """Record no graph, in a `with` block or a decorated function."""
    return _GradMode(False)(function) if function else _GradMode(False)


def enable_grad(function: Callable[..., Any] | None = None) -> Any:
    return _GradMode(True)(function) if function else _GradMode(True)


def inference_mode(mode: Any = True) -> Any:
    """The same as `no_grad`; its tensors stay usable with autograd afterwards."""
    return no_grad(mode) if callable(mode) else _GradMode(not mode)


class set_grad_enabled(_GradMode):
    """Takes effect at once; as a context manager or a decorator, only for its extent."""

    def __init__(self, mode: bool) -> None:
        super().__init__(bool(mode))
        super().__enter__()

    def __enter__(self) -> None:
        if not self._previous:
            super().__enter__()

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        self.__exit__()
        return super().__call__(function)
