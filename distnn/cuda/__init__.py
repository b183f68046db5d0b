"""What scripts ask about CUDA. This build has none: questions get true answers, and what needs a GPU raises."""

from typing import Any, NoReturn

from distnn.core.lazy import submodule
from distnn.ops.tensor_types import TENSOR_TYPES


def is_available() -> bool:
    return False


def is_initialized() -> bool:
    return False


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return False


def device_count() -> int:
    return 0


def _needs_gpu(name: str) -> NoReturn:
    raise RuntimeError(f"distnn.cuda.{name} needs a GPU, but this build has no CUDA; check distnn.cuda.is_available()")


def current_device() -> int:
    _needs_gpu("current_device")


def set_device(device: Any) -> None:
    """A negative index selects nothing."""
    if not (isinstance(device, int) and device < 0):
        _needs_gpu("set_device")


def synchronize(device: Any = None) -> None:
    _needs_gpu("synchronize")


def get_device_name(device: Any = None) -> str:
    _needs_gpu("get_device_name")


def get_device_capability(device: Any = None) -> tuple[int, int]:
    _needs_gpu("get_device_capability")


def get_device_properties(device: Any = None) -> Any:
    _needs_gpu("get_device_properties")


def manual_seed(seed: int) -> None:
    """There is no GPU generator to seed."""


def get_rng_state_all() -> list[Any]:
    return []


def set_rng_state_all(new_states: list[Any]) -> None:
    if new_states:
        _needs_gpu("set_rng_state_all")


def empty_cache() -> None:
    """There is no GPU memory to release."""


def reset_peak_memory_stats(device: Any = None) -> None:
    """The peak is always zero."""


def memory_allocated(device: Any = None) -> int:
    return 0


manual_seed_all = manual_seed
max_memory_allocated = memory_reserved = max_memory_reserved = memory_allocated


def __getattr__(name: str) -> Any:
    return TENSOR_TYPES.get(f"{__name__}.{name}") or submodule(__name__, name)
