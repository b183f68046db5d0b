"""A module's `state_dict`, out and in."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from distnn.autograd import no_grad
from distnn.autograd.hooks import RemovableHandle
from distnn.core.tensor import Tensor
from distnn.nn.parameter import Parameter

_EXTRA_STATE = "_extra_state"
Hook = Callable[..., Any]


class _IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not self.missing_keys and not self.unexpected_keys:
            return "<All keys matched successfully>"
        return f"_IncompatibleKeys(missing_keys={self.missing_keys}, unexpected_keys={self.unexpected_keys})"


class Stateful:
    """The part of `Module` that saves and loads. Subclasses may define `get_extra_state` and `set_extra_state`."""

    _version = 1
    _modules: Any
    _parameter_names: dict[str, bool]
    _buffer_names: dict[str, bool]  # true for those that `state_dict` holds
    _state_dict_pre_hooks: dict[int, Hook]
    _state_dict_hooks: dict[int, Hook]
    _load_state_dict_pre_hooks: dict[int, Hook]
    _load_state_dict_post_hooks: dict[int, Hook]

    def register_state_dict_pre_hook(self, hook: Hook) -> RemovableHandle:
        """`hook(module, prefix, keep_vars)`"""
        return RemovableHandle(self._state_dict_pre_hooks, hook)

    def register_state_dict_post_hook(self, hook: Hook) -> RemovableHandle:
        """`hook(module, state_dict, prefix, local_metadata)`"""
        return RemovableHandle(self._state_dict_hooks, hook)

    def register_load_state_dict_pre_hook(self, hook: Hook) -> RemovableHandle:
        """`hook(module, *the arguments of _load_from_state_dict)`"""
        return RemovableHandle(self._load_state_dict_pre_hooks, hook)

    def register_load_state_dict_post_hook(self, hook: Hook) -> RemovableHandle:
        """`hook(module, incompatible_keys)`"""
        return RemovableHandle(self._load_state_dict_post_hooks, hook)

    def _stored(self) -> Iterator[tuple[str, Tensor]]:
        for names in (self._parameter_names, self._buffer_names):
            for name, persistent in list(names.items()):
                if persistent and (tensor := self.__dict__[name]) is not None:
                    yield name, tensor

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, tensor in self._stored():
            destination[prefix + name] = tensor if keep_vars else tensor.detach()
        if get_extra_state := getattr(type(self), "get_extra_state", None):
            destination[prefix + _EXTRA_STATE] = get_extra_state(self)

    def state_dict(self, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> dict[str, Any]:
        """Parameters and persistent buffers by name. They share memory with the module's own."""
        if destination is None:
            destination = OrderedDict()
            destination._metadata = OrderedDict()
        metadata = {"version": self._version}
        getattr(destination, "_metadata", {})[prefix[:-1]] = metadata
        for hook in self._state_dict_pre_hooks.values():
            hook(self, prefix, keep_vars)
        self._save_to_state_dict(destination, prefix, keep_vars)
        for name, child in self._modules.items():
            if child is not None:
                child.state_dict(destination=destination, prefix=f"{prefix}{name}.", keep_vars=keep_vars)
        for hook in self._state_dict_hooks.values():
            hook(self, destination, prefix, metadata)
        return destination

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Load this module's own tensors, not its children's, and add what is wrong to the three lists."""
        for hook in self._load_state_dict_pre_hooks.values():
            hook(self, state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        own = dict(self._stored())
        set_extra_state = getattr(type(self), "set_extra_state", None)
        expected = [prefix + name for name in (*own, *[_EXTRA_STATE] * bool(set_extra_state))]
        for key in expected:
            name = key.removeprefix(prefix)
            if key not in state_dict:
                missing_keys += [key] * strict
            elif name not in own:
                set_extra_state(self, state_dict[key])  # type: ignore[misc]
            elif fault := self._load_tensor(
                name, state_dict[key], local_metadata.get("assign_to_params_buffers", False)
            ):
                error_msgs.append(fault.replace("{key}", key))
        children = tuple(f"{prefix}{name}." for name, child in self._modules.items() if child is not None)
        strangers = [key for key in state_dict if key.startswith(prefix) and not key.startswith(children)]
        unexpected_keys += [key for key in strangers if strict and key not in expected]

    def _load_tensor(self, name: str, source: Any, assign: bool) -> str | None:
        """Returns what is wrong, if anything."""
        target = self.__dict__[name]
        if not isinstance(source, Tensor):
            return f'While copying the parameter named "{{key}}", expected a Tensor but received {type(source)}'
        if target.ndim == 0 and source.shape == (1,):
            source = source[0]
        if source.shape != target.shape:
            return (
                f"size mismatch for {{key}}: copying a param with shape {source.shape} from checkpoint, "
                f"the shape in current model is {target.shape}."
            )
        with no_grad():
            if not assign:
                target.copy_(source)
            elif isinstance(target, Parameter):
                parameter = source if isinstance(source, Parameter) else Parameter(source, False)
                setattr(self, name, parameter.requires_grad_(target.requires_grad))
            else:
                setattr(self, name, source)
        return None

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> _IncompatibleKeys:
        """Copy values in; with `assign`, adopt the given tensors instead."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"Expected state_dict to be dict-like, got {type(state_dict)}.")
        keys, metadata = _IncompatibleKeys([], []), getattr(state_dict, "_metadata", {})
        faults: list[str] = []

        def load(module: Stateful, state: dict[str, Any], prefix: str) -> None:
            notes = {**metadata.get(prefix[:-1], {}), "assign_to_params_buffers": assign}
            module._load_from_state_dict(state, prefix, notes, True, *keys, faults)
            for name, child in module._modules.items():
                if child is not None:
                    start = f"{prefix}{name}."
                    load(child, {key: value for key, value in state.items() if key.startswith(start)}, start)
            for hook in module._load_state_dict_post_hooks.values():
                hook(module, keys)

        state = dict(state_dict)
        if "module" not in self._modules and all(key.startswith("module.") for key in state):
            state = {
                key.removeprefix("module."): value for key, value in state.items()
            }  # saved from a parallel wrapper
        load(self, state, "")
        for kind, names in (("Unexpected", keys.unexpected_keys), ("Missing", keys.missing_keys)):
            if strict and names:
                listed = ", ".join(f'"{name}"' for name in names)
                faults.insert(0, f"{kind} key(s) in state_dict: {listed}. ")
        if faults:
            raise RuntimeError("\n\t".join([f"Error(s) in loading state_dict for {type(self).__name__}:", *faults]))
        return keys
