"""PyTorch's switches for trading exactness against speed. distnn has one way to run each op, so they change nothing."""

from collections.abc import Callable
from typing import Any

from distnn.core import devices

__all__ = [
    "are_deterministic_algorithms_enabled",
    "compile",
    "get_default_device",
    "get_float32_matmul_precision",
    "is_deterministic_algorithms_warn_only_enabled",
    "set_default_device",
    "set_float32_matmul_precision",
    "use_deterministic_algorithms",
]

_PRECISIONS = ("highest", "high", "medium")
_deterministic = _warn_only = False
_matmul_precision = "highest"


def compile(model: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Returns its argument, also as `@compile` and `@compile(...)`: kernels are compiled in any case."""
    return compile if model is None else model


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Every op is deterministic already."""
    global _deterministic, _warn_only
    _deterministic, _warn_only = bool(mode), bool(warn_only)


def are_deterministic_algorithms_enabled() -> bool:
    return _deterministic


def is_deterministic_algorithms_warn_only_enabled() -> bool:
    return _warn_only


def set_float32_matmul_precision(precision: str) -> None:
    """Products always have the highest precision."""
    global _matmul_precision
    if precision not in _PRECISIONS:
        raise ValueError(f"precision must be one of {_PRECISIONS}, not {precision!r}")
    _matmul_precision = precision


def get_float32_matmul_precision() -> str:
    return _matmul_precision


def get_default_device() -> devices.device:
    return devices.CPU


def set_default_device(device: Any) -> None:
    """Only the CPU can be the default."""
    if devices.resolve(device) is not devices.CPU:
        raise RuntimeError(f"the default device is always the CPU; pass device='{device}' where tensors are made")
