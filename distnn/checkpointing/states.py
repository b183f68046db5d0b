"""The states of models, optimizers and other objects, in terms that do not depend on how they are spread over ranks.

Each becomes pieces of tensors and a small record of everything else. A parameter is named by its model's name in the
Checkpointer and its key in the serial model: "model/layers.0.weight".
"""

import copy
import itertools
from typing import Any

from distnn.checkpointing.pieces import Pieces, Saved
from distnn.core.placement import placement_of
from distnn.core.tensor import Tensor
from distnn.nn import Module, Parameter
from distnn.optim import Optimizer
from distnn.parallel.state import serial_state

_PER_PARAMETER = ("params", "param_names")


def _listed(keys: list[str]) -> str:
    return ", ".join(keys[:5]) + (f" and {len(keys) - 5} more" if len(keys) > 5 else "")


class States:
    def __init__(self, objects: dict[str, Any]) -> None:
        self._objects = objects
        self._models = {name: serial_state(each) for name, each in objects.items() if isinstance(each, Module)}
        self._aliases: dict[Tensor, list[str]] = {}  # a tied parameter has several names
        for name, state in self._models.items():
            for key, value in state.items():
                if isinstance(value, Tensor):
                    self._aliases.setdefault(value, []).append(f"{name}/{key}")

    def model_keys(self) -> list[str]:
        return [key for names in self._aliases.values() for key in names]

    def check_nothing_is_left(self, saved: Saved, used: set[str]) -> None:
        """`used` holds all ranks' `model_keys`."""
        if left := [key for key in saved.index if key.partition("/")[0] in self._models and key not in used]:
            raise RuntimeError(f"it holds tensors that the model lacks: {_listed(left)}")

    def capture(self, pieces: Pieces) -> dict[str, Any]:
        """Adds this rank's pieces, and returns its records."""
        for tensor, keys in self._aliases.items():
            for key in keys:
                pieces.add(key, tensor, placement_of(tensor))
        records = {}
        for name, each in self._objects.items():
            if name in self._models:
                records[name] = {key: x for key, x in self._models[name].items() if not isinstance(x, Tensor)}
            elif isinstance(each, Optimizer):
                records[name] = self._capture_optimizer(name, each, pieces)
            else:
                records[name] = each.state_dict()
        return records

    def assemble(self, saved: Saved) -> dict[str, Any]:
        """For each object, the argument of its `load_state_dict`."""
        states = {}
        for name, each in self._objects.items():
            if not any(True for _ in saved.records(name)):
                raise RuntimeError(f"it holds no {name!r}, but {', '.join(map(repr, saved.file(0)['records']))}")
            if name in self._models:
                states[name] = self._assemble_model(name, saved)
            elif isinstance(each, Optimizer):
                states[name] = self._assemble_optimizer(name, each, saved)
            else:
                states[name] = copy.deepcopy(next(saved.records(name)))  # nothing may keep the file mapped
        return states

    def _assemble_model(self, name: str, saved: Saved) -> dict[str, Any]:
        state, missing = {}, []
        for key, own in self._models[name].items():
            if f"{name}/{key}" not in saved.index:
                if record := next((record for record in saved.records(name) if key in record), None):
                    state[key] = copy.deepcopy(record[key])
                else:
                    missing.append(f"{name}/{key}")
            elif isinstance(own, Tensor) and (isinstance(own, Parameter) or placement_of(own)):
                state[key] = saved.part_like(f"{name}/{key}", own, placement_of(own))
            else:  # some modules resize their buffers on loading
                state[key] = saved.whole(f"{name}/{key}").clone()
        if missing:
            raise RuntimeError(f"it lacks {_listed(missing)}")
        return state

    def _parameters(self, optimizer: Optimizer) -> list[list[tuple[Tensor, list[str]]]]:
        """Each group's parameters with their names. Those outside the models are numbered."""
        numbers = itertools.count()

        def names(parameter: Tensor) -> list[str]:
            if parameter in self._aliases:
                return self._aliases[parameter]
            if not parameter.numel():  # it stands in for the parameters of a pipeline stage that has none
                return []
            if placement_of(parameter):
                raise ValueError("an optimizer has parameters of a parallel model that the Checkpointer was not given")
            return [f"#{next(numbers)}"]

        return [[(parameter, names(parameter)) for parameter in group["params"]] for group in optimizer.param_groups]

    def _capture_optimizer(self, name: str, optimizer: Optimizer, pieces: Pieces) -> dict[str, Any]:
        # One that spreads its state over ranks would give all of it, and only this rank's is wanted.
        is_spread = hasattr(optimizer, "consolidate_state_dict")
        rest = dict(Optimizer.state_dict(optimizer) if is_spread else optimizer.state_dict())
        state, groups, parameters = dict(rest.pop("state")), [], {}
        for group, members in zip(rest.pop("param_groups"), self._parameters(optimizer), strict=True):
            settings = {key: value for key, value in group.items() if key not in _PER_PARAMETER}
            groups.append({"settings": settings, "parameters": [key for _, keys in members for key in keys]})
            for number, (parameter, keys) in zip(group["params"], members, strict=True):
                entries = state.pop(number, {})
                cut = [entry for entry, x in entries.items() if isinstance(x, Tensor) and x.shape == parameter.shape]
                other = {entry: value for entry, value in entries.items() if entry not in cut}
                for key in keys if entries else ():
                    parameters[key] = {"shape": list(parameter.shape), "cut": cut, "other": other}
                    for entry in cut:
                        pieces.add(f"{name}/{key}/{entry}", entries[entry], placement_of(parameter))
        return {"groups": groups, "parameters": parameters, "shared": state, "rest": rest}

    def _assemble_optimizer(self, name: str, optimizer: Optimizer, saved: Saved) -> dict[str, Any]:
        first = next(saved.records(name))
        state, groups, count = copy.deepcopy(first["shared"]), [], 0
        for place, members in enumerate(self._parameters(optimizer)):
            numbers = range(count, count := count + len(members))
            settings = _settings(name, saved, place, [keys[0] for _, keys in members if keys])
            groups.append(settings | {"params": list(numbers)})
            for number, (parameter, keys) in zip(numbers, members):
                if keys and (entries := _entries(name, saved, keys[0], parameter)):
                    state[number] = entries
        return copy.deepcopy(first["rest"]) | {"state": state, "param_groups": groups}


def _settings(name: str, saved: Saved, place: int, keys: list[str]) -> dict[str, Any]:
    """Those of the saved group that held the first of these parameters."""
    unknown, settings = set(keys), None
    for record in saved.records(name):
        for number, group in enumerate(record["groups"]):
            if settings is None and (keys[0] in group["parameters"] if keys else number == place):
                settings = group["settings"]
            unknown.difference_update(group["parameters"])
        if settings is not None and not unknown:
            return settings
    raise RuntimeError(f"its {name} did not have {_listed(sorted(unknown)) or f'a parameter group {place}'}")


def _entries(name: str, saved: Saved, key: str, parameter: Tensor) -> dict[str, Any]:
    found = next((record["parameters"][key] for record in saved.records(name) if key in record["parameters"]), None)
    if found is None:
        return {}
    entries = dict(found["other"])
    for entry, value in entries.items():
        if isinstance(value, Tensor) and value.ndim and found["shape"] != list(parameter.shape):
            raise RuntimeError(
                f"the {entry!r} of {key} in {name} is not shaped like its parameter, so it cannot be cut another way"
            )
    for entry in found["cut"]:
        entries[entry] = saved.part_like(f"{name}/{key}/{entry}", parameter, placement_of(parameter))
    return entries
