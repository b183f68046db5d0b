"""Models by name."""

import functools
import os
from collections.abc import Callable
from typing import Any

from distnn.nn import Module
from distnn.serialization import load

Builder = Callable[..., Any]
_builders: dict[str, Builder] = {}


def register(name: str, kind: type[Module], *arguments: Any, **settings: Any) -> Builder:
    make = functools.partial(kind, *arguments, **settings)

    def build(pretrained: bool = False, progress: bool = True, *, weights: Any = None, **options: Any) -> Module:
        """`weights` is the path of a state dict, in PyTorch's format or safetensors. Other options go to the class."""
        is_file = isinstance(weights, str | os.PathLike) and os.path.isfile(weights)
        if not is_file and (pretrained or weights is not None):
            raise ValueError(
                f"{name}: distnn downloads no weights; pass weights=<the path of a .safetensors or .pth file>, "
                f"not {weights or 'pretrained=True'}"
            )
        model = make(**options)
        if is_file:
            model.load_state_dict(load(weights, map_location="cpu"))
        return model

    build.__name__ = build.__qualname__ = name
    build.__module__ = kind.__module__
    _builders[name] = build
    return build


def list_models() -> list[str]:
    return sorted(_builders)


def get_model_builder(name: str) -> Builder:
    if name.lower() not in _builders:
        raise ValueError(f"Unknown model {name}; there are {', '.join(list_models())}")
    return _builders[name.lower()]


def get_model(name: str, **config: Any) -> Module:
    return get_model_builder(name)(**config)
