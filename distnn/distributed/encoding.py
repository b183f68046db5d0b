"""Python objects as data: a JSON tree, then the bytes of its arrays. Decoding runs no code that the sender chose.

Besides the plain types, it carries named tuples, dataclasses and enums whose class the receiver has already imported.
"""

import argparse
import collections
import dataclasses
import enum
import json
import pathlib
import sys
import types
from typing import Any

import numpy as np

from distnn.core import devices, dtypes
from distnn.core.size import Size
from distnn.core.tensor import Tensor, wrap
from distnn.distributed.arguments import flatten
from distnn.nn.parameter import Parameter

_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset, Size, collections.deque)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)}
_NAMESPACES = {kind.__name__: kind for kind in (argparse.Namespace, types.SimpleNamespace)}
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str)}
_DTYPES = {kind.name: kind for kind in dtypes.BY_NUMPY.values()}


def encode(thing: Any) -> np.ndarray:
    blocks: list[np.ndarray] = []
    tree = json.dumps([_tree(thing, blocks), [block.size for block in blocks]]).encode()
    return np.concatenate([np.frombuffer(len(tree).to_bytes(8, "little") + tree, np.uint8), *blocks])


def decode(payload: np.ndarray) -> Any:
    end = 8 + int.from_bytes(payload[:8].tobytes(), "little")
    tree, sizes = json.loads(payload[8:end].tobytes())
    return _build(tree, np.split(payload[end:], np.cumsum(sizes, dtype=np.int64)))


def _tree(thing: Any, blocks: list[np.ndarray]) -> Any:
    def block(flat: np.ndarray) -> int:
        blocks.append(flat.view(np.uint8))
        return len(blocks) - 1

    def each(things: Any) -> list[Any]:
        return [_tree(item, blocks) for item in things]

    kind = type(thing)
    name, path = kind.__name__, [kind.__module__, kind.__qualname__]
    if thing is None or kind in (bool, int, float, str):
        return thing
    if kind in _SEQUENCES.values():
        return ["sequence", name, each(thing)]
    if kind in _MAPPINGS.values():
        return ["mapping", name, each(thing), each(thing.values())]
    if kind is collections.defaultdict and thing.default_factory in _FACTORIES.values():
        return ["defaultdict", thing.default_factory.__name__, _tree(dict(thing), blocks)]
    if kind in _NAMESPACES.values():
        return ["namespace", name, _tree(vars(thing), blocks)]
    if kind in (bytes, bytearray):
        return [name, block(np.frombuffer(thing, np.uint8))]
    if isinstance(thing, Tensor):
        details = [str(thing.device), thing.requires_grad, isinstance(thing, Parameter)]
        return ["tensor", thing.dtype.name, list(thing.shape), block(flatten(thing)), *details]
    if (kind is np.ndarray or isinstance(thing, np.generic)) and thing.dtype.kind in "biufcmMSU":
        array = np.asarray(thing)
        return ["array", array.dtype.str, list(array.shape), block(array.ravel()), kind is not np.ndarray]
    if kind is complex:
        return ["complex", thing.real, thing.imag]
    if kind is range:
        return ["range", thing.start, thing.stop, thing.step]
    if kind is dtypes.dtype:
        return ["dtype", thing.name]
    if kind is devices.device or isinstance(thing, pathlib.PurePath):
        return ["device" if kind is devices.device else "path", str(thing)]
    if isinstance(thing, enum.Enum):
        return ["enum", path, thing.name]
    if isinstance(thing, tuple) and hasattr(kind, "_fields"):
        return ["namedtuple", path, each(thing)]
    if dataclasses.is_dataclass(kind):
        return ["dataclass", path, each(getattr(thing, field.name) for field in dataclasses.fields(kind))]
    raise TypeError(
        f"cannot send an object of type {'.'.join(path)}: objects travel as data, never as a pickle. Convert it to "
        "numbers, strings, bytes, tensors, arrays, or containers and dataclasses of them."
    )


def _imported_class(path: list[str]) -> Any:
    found: Any = sys.modules.get("__main__" if path[0] == "__mp_main__" else path[0])
    for name in path[1].split("."):
        found = getattr(found, "__dict__", {}).get(name)
    if not isinstance(found, type):
        raise TypeError(f"received an object of class {'.'.join(path)}, which this rank has not imported")
    return found


def _build(tree: Any, blocks: list[np.ndarray]) -> Any:
    def each(trees: list[Any]) -> list[Any]:
        return [_build(item, blocks) for item in trees]

    match tree:
        case None | bool() | int() | float() | str():
            return tree
        case ["sequence", name, items]:
            return _SEQUENCES[name](each(items))
        case ["mapping", name, keys, values]:
            return _MAPPINGS[name](dict(zip(each(keys), each(values))))
        case ["defaultdict", name, items]:
            return collections.defaultdict(_FACTORIES[name], _build(items, blocks))
        case ["namespace", name, items]:
            return _NAMESPACES[name](**_build(items, blocks))
        case ["bytes", index]:
            return blocks[index].tobytes()
        case ["bytearray", index]:
            return bytearray(blocks[index].data)
        case ["tensor", name, shape, index, device, requires_grad, is_parameter]:
            tensor = wrap(blocks[index].copy().view(_DTYPES[name].numpy).reshape(shape)).to(device)
            return Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)
        case ["array", name, shape, index, is_scalar]:
            array = np.frombuffer(blocks[index].copy(), name).reshape(shape)  # which refuses arrays of objects
            return array[()] if is_scalar else array
        case ["complex", real, imaginary]:
            return complex(real, imaginary)
        case ["range", *bounds]:
            return range(*bounds)
        case ["dtype", name]:
            return _DTYPES[name]
        case ["device", name]:
            return devices.device(name)
        case ["path", name]:
            return pathlib.Path(name)
        case ["enum", path, name] if issubclass(kind := _imported_class(path), enum.Enum):
            return kind[name]
        case ["namedtuple", path, items] if hasattr(kind := _imported_class(path), "_fields"):
            return tuple.__new__(kind, each(items))
        case ["dataclass", path, items] if hasattr(kind := _imported_class(path), "__dataclass_fields__"):
            instance = object.__new__(kind)
            for field, item in zip(dataclasses.fields(kind), each(items), strict=True):
                object.__setattr__(instance, field.name, item)
            return instance
    raise ValueError(f"received a malformed object: {str(tree)[:200]}")
