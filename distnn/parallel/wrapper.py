"""Modules that hold a model as `.module`, as PyTorch's parallel wrappers do."""

from typing import Any

from distnn.nn import Module

__all__ = ["DataParallel"]


class Wrapper(Module):
    module: Module

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        """The bare model's state loads too."""
        own = [key for key in state_dict if key.startswith(prefix)]
        if not any(key.startswith(f"{prefix}module.") for key in own):
            state_dict.update({f"{prefix}module.{key.removeprefix(prefix)}": state_dict.pop(key) for key in own})
        super()._load_from_state_dict(state_dict, prefix, *others)


class DataParallel(Wrapper):
    """Splits a batch over one process's GPUs. Without any, as here, it only calls `module`, like PyTorch's."""

    def __init__(self, module: Module, device_ids: Any = None, output_device: Any = None, dim: int = 0) -> None:
        super().__init__()
        self.module = module
        self.device_ids: list[int] = []

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)
