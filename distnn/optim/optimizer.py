"""The base of all optimizers."""

import copy
import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from distnn.autograd import enable_grad
from distnn.autograd.attributes import clear_gradients
from distnn.autograd.hooks import RemovableHandle
from distnn.core.tensor import Tensor

Group = dict[str, Any]
StateDict = dict[str, Any]
Params = Iterable[Tensor] | Iterable[Group] | Iterable[tuple[str, Tensor]]
ParamsT = Params  # PyTorch's name, which subclasses import
Hook = Callable[..., Any]


class _Required:
    def __repr__(self) -> str:
        return "<required parameter>"


required = _Required()  # as a default: each group must give this setting itself
_global_pre_hooks: dict[int, Hook] = {}
_global_post_hooks: dict[int, Hook] = {}


def register_optimizer_step_pre_hook(hook: Hook) -> RemovableHandle:
    """Like `register_step_pre_hook`, for every optimizer."""
    return RemovableHandle(_global_pre_hooks, hook)


def register_optimizer_step_post_hook(hook: Hook) -> RemovableHandle:
    """Like `register_step_post_hook`, for every optimizer."""
    return RemovableHandle(_global_post_hooks, hook)


def _between_hooks(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        self = args[0]
        self._opt_called = True
        # Through a subclass's `super().step()`, the hooks are already running.
        if not (self._hooks or _global_pre_hooks or _global_post_hooks) or type(self).step is not hooked:
            return step(*args, **kwargs)
        for hook in [*_global_pre_hooks.values(), *self._hooks_for("before step")]:
            changed = hook(self, args, kwargs)
            if changed is not None:
                if not isinstance(changed, tuple) or len(changed) != 2:
                    raise RuntimeError(f"a step pre-hook must return None or (args, kwargs), but got {changed!r}")
                args, kwargs = changed
        loss = step(*args, **kwargs)
        for hook in [*self._hooks_for("after step"), *_global_post_hooks.values()]:
            hook(self, args, kwargs)
        return loss

    return hooked


def evaluate(closure: Callable[[], Any] | None) -> Any:
    if closure is None:
        return None
    with enable_grad():
        return closure()


class Optimizer:
    """Holds `param_groups`, each a dict of "params" and settings, and `state`, a dict for each parameter."""

    defaults: dict[str, Any]
    _host_scalars: tuple[str, ...] = ("step",)  # entries of the state that keep their dtype, and stay on the CPU
    # These have defaults since wrappers such as Lookahead often skip `__init__`.
    _hooks: dict[str, dict[int, Hook]] | None = None
    _opt_called = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if getattr(cls.step, "__code__", None) is not Optimizer.step.__code__:
            cls.step = _between_hooks(cls.step)  # type: ignore[method-assign]

    def __init__(self, params: Params, defaults: dict[str, Any]) -> None:
        if isinstance(params, Tensor):
            raise TypeError("params should be an iterable of Tensors or dicts, but got a Tensor")
        self.defaults = defaults
        self.state: defaultdict[Any, dict[str, Any]] = defaultdict(dict)
        self.param_groups: list[Group] = []
        groups: list[Any] = list(params)
        if not groups:
            raise ValueError("optimizer got an empty parameter list")
        for group in groups if isinstance(groups[0], dict) else [{"params": groups}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Group) -> None:
        """Its "params" are a tensor, tensors, or (name, tensor) pairs. Settings that it lacks come from `defaults`."""
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, but got {type(param_group).__name__}")
        params, names = _params_and_names(param_group["params"])
        if not self.defaults.get("differentiable") and not all(x.is_leaf or x._node.retainer for x in params):
            raise ValueError("can't optimize a non-leaf Tensor")
        if len(set(params)) != len(params):
            warnings.warn("a parameter group has duplicate parameters, which each step will update twice", stacklevel=3)
        if not set(params).isdisjoint(self._all_params()):
            raise ValueError("some parameters appear in more than one parameter group")
        param_group["params"] = params
        if names:
            param_group["param_names"] = names
        if any(("param_names" in group) != ("param_names" in param_group) for group in self.param_groups):
            raise ValueError("either all parameter groups have names for their parameters, or none has")
        for name, default in self.defaults.items():
            if param_group.setdefault(name, default) is required:
                raise ValueError(f"parameter group didn't specify a value of required optimization parameter {name}")
        self.param_groups.append(param_group)

    def _all_params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            clear_gradients(group["params"], set_to_none)

    @_between_hooks
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define step()")

    def _register(self, moment: str, hook: Hook, prepend: bool = False) -> RemovableHandle:
        self._hooks = self._hooks or {}
        return RemovableHandle(self._hooks.setdefault(moment, {}), hook, prepend)

    def _hooks_for(self, moment: str) -> list[Hook]:
        return list(self._hooks.get(moment, {}).values()) if self._hooks else []

    def register_step_pre_hook(self, hook: Hook) -> RemovableHandle:
        """`hook(optimizer, args, kwargs)` may return new (args, kwargs)."""
        return self._register("before step", hook)

    def register_step_post_hook(self, hook: Hook) -> RemovableHandle:
        """`hook(optimizer, args, kwargs)`"""
        return self._register("after step", hook)

    def register_state_dict_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """`hook(optimizer)`"""
        return self._register("before saving", hook, prepend)

    def register_state_dict_post_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """`hook(optimizer, state_dict)` may return a new state_dict."""
        return self._register("after saving", hook, prepend)

    def register_load_state_dict_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """`hook(optimizer, state_dict)` may return a new state_dict."""
        return self._register("before loading", hook, prepend)

    def register_load_state_dict_post_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """`hook(optimizer)`"""
        return self._register("after loading", hook, prepend)

    def _run_hooks(self, moment: str) -> None:
        for hook in self._hooks_for(moment):
            hook(self)

    def _through_hooks(self, moment: str, state_dict: StateDict) -> StateDict:
        for hook in self._hooks_for(moment):
            changed = hook(self, state_dict)
            state_dict = state_dict if changed is None else changed
        return state_dict

    def state_dict(self) -> StateDict:
        """`state` and `param_groups`, with each parameter replaced by its number. The state is not copied."""
        self._run_hooks("before saving")
        numbers: dict[Tensor, int] = {}
        for number, param in enumerate(self._all_params()):
            numbers.setdefault(param, number)
        state = {numbers[key] if isinstance(key, Tensor) else key: value for key, value in self.state.items()}
        groups = [
            {name: value for name, value in group.items() if name != "params"}
            | {"params": [numbers[param] for param in group["params"]]}
            for group in self.param_groups
        ]
        return self._through_hooks("after saving", {"state": state, "param_groups": groups})

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Copy in the state and the settings, matching parameters by order. An error changes nothing."""
        state_dict = self._through_hooks("before loading", dict(state_dict))
        groups = copy.deepcopy(state_dict["param_groups"])
        saved_sizes, sizes = ([len(group["params"]) for group in side] for side in (groups, self.param_groups))
        if saved_sizes != sizes:
            raise ValueError(f"the loaded parameter groups have sizes {saved_sizes}, but the optimizer's have {sizes}")
        saved = state_dict["state"]
        loaded: dict[Any, tuple[Tensor, Any]] = {}
        for group, own in zip(groups, self.param_groups):
            for number, param in zip(group["params"], own["params"]):
                if number in saved:
                    loaded[number] = param, self._adopted(saved[number], param)
                    self._check_loaded(loaded[number][1], param, group, number)
            group["params"] = own["params"]
            if "param_names" in own:
                group.setdefault("param_names", own["param_names"])
        state: dict[Any, Any] = defaultdict(dict, [loaded.get(key, (key, value)) for key, value in saved.items()])
        self.__setstate__({"state": state, "param_groups": groups})
        self._run_hooks("after loading")

    def _adopted(self, value: Any, param: Tensor, name: Any = None) -> Any:
        """A copy of some saved state, with its tensors on the parameter's device and of its dtype."""
        if isinstance(value, Tensor):
            if name in self._host_scalars:
                return value.detach().to("cpu", copy=True)
            dtype = param.dtype if param.is_floating_point() and value.is_floating_point() else value.dtype
            return value.detach().to(param.device, dtype, copy=True)
        if isinstance(value, dict):
            return {key: self._adopted(item, param, key) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(self._adopted(item, param) for item in value)
        return value

    def _check_loaded(self, state: dict[str, Any], param: Tensor, group: Group, number: int) -> None:
        """Raise ValueError if this saved state cannot be the parameter's."""

    def __getstate__(self) -> dict[str, Any]:
        return {"defaults": self.defaults, "state": self.state, "param_groups": self.param_groups}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    def __repr__(self) -> str:
        text = f"{type(self).__name__} ("
        for number, group in enumerate(self.param_groups):
            text += f"\nParameter Group {number}\n"
            text += "".join(f"    {name}: {group[name]}\n" for name in sorted(group) if name != "params")
        return text + ")"


def _params_and_names(given: Any) -> tuple[list[Tensor], list[str]]:
    if isinstance(given, set):
        raise TypeError("optimizer parameters need an order that is the same on every run; a set has none")
    entries = [given] if isinstance(given, Tensor) else list(given)
    names = [entry[0] for entry in entries if isinstance(entry, tuple)]
    if 0 < len(names) < len(entries):
        raise ValueError(f"either all parameters have names or none has, but {len(names)} of {len(entries)} do")
    params = [entry[1] for entry in entries] if names else entries
    for param in params:
        if not isinstance(param, Tensor):
            raise TypeError(f"optimizer can only optimize Tensors, but one of the params is {type(param).__name__}")
    return params, names
