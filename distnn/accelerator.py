"""What scripts ask about accelerators of any kind. This build has none."""

from typing import Any, NoReturn

from distnn.core.devices import device
from distnn.cuda import device_count, empty_cache, is_available

__all__ = [
    "current_accelerator",
    "current_device_index",
    "device_count",
    "empty_cache",
    "is_available",
    "set_device_index",
    "synchronize",
]


def current_accelerator(check_available: bool = False) -> device | None:
    return None


def _needs_accelerator(name: str) -> NoReturn:
    raise RuntimeError(f"distnn.accelerator.{name} needs an accelerator, but this build runs on the CPU only")


def current_device_index() -> int:
    _needs_accelerator("current_device_index")


def set_device_index(device: Any) -> None:
    """A negative index selects nothing."""
    if not (isinstance(device, int) and device < 0):
        _needs_accelerator("set_device_index")


def synchronize(device: Any = None) -> None:
    _needs_accelerator("synchronize")
