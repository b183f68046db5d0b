"""The state of a parallel model, as the serial model has it."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from distnn.autograd import no_grad
from distnn.core.placement import placement_of
from distnn.core.tensor import Tensor
from distnn.nn import Module
from distnn.parallel.splits import gather_whole, local_part, whole_shape
from distnn.parallel.wrapper import Wrapper

__all__ = ["full_state_dict", "load_full_state_dict", "serial_state"]


def serial_state(model: Module) -> dict[str, Any]:
    """This rank's own parameters, with their placements, and buffers, under the serial model's keys."""
    modules = model.named_modules(remove_duplicate=False)
    wrappers = [f"{path}." if path else "" for path, module in modules if isinstance(module, Wrapper)]

    def unwrapped(key: str) -> str:
        for prefix in reversed(wrappers):
            if key.startswith(f"{prefix}module."):
                key = prefix + key.removeprefix(f"{prefix}module.")
        return key

    return OrderedDict((unwrapped(key), value) for key, value in model.state_dict(keep_vars=True).items())


def full_state_dict(model: Module) -> dict[str, Any]:
    """The serial model's `state_dict`, on every rank. All ranks must call it. Unsplit tensors are not copied."""
    state = serial_state(model)
    for key, value in state.items():
        if isinstance(value, Tensor):
            state[key] = gather_whole(value, placement_of(value)).detach()
    # A model of which each rank has only some layers knows how to fetch the others.
    return model._with_other_stages(state) if hasattr(model, "_with_other_stages") else state


@no_grad()
def load_full_state_dict(model: Module, state_dict: Mapping[str, Any]) -> None:
    """Give this rank its parts of the serial model's state. If anything is missing or misshapen, nothing changes."""
    own = {key: value for key, value in serial_state(model).items() if isinstance(value, Tensor)}
    for key, target in own.items():
        shape = whole_shape(target.shape, placement_of(target))
        if not isinstance(state_dict.get(key), Tensor) or state_dict[key].shape != shape:
            found = (
                f"has shape {list(state_dict[key].shape)}" if isinstance(state_dict.get(key), Tensor) else "is missing"
            )
            raise RuntimeError(f"the model needs `{key}` of shape {list(shape)}, but in the state it {found}")
    for key, target in own.items():
        target.copy_(local_part(state_dict[key], placement_of(target)))
