"""The parameters, buffers or children of a module, as a dictionary."""

from collections.abc import Iterator, MutableMapping
from typing import Any


class Members(MutableMapping[str, Any]):
    """Members are plain instance attributes, so that `self.weight` costs nothing. This views one kind of them."""

    def __init__(self, names: dict[str, Any], attributes: dict[str, Any]) -> None:
        self._names, self._attributes = names, attributes

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        return self._attributes[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._names.setdefault(name, True)
        self._attributes[name] = value

    def __delitem__(self, name: str) -> None:
        del self._names[name], self._attributes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return repr(dict(self))


def members(names: str) -> Any:
    """The property for the members that the attribute `names` lists."""

    def read(module: Any) -> Members:
        return Members(module.__dict__[names], module.__dict__)

    def replace(module: Any, new: Any) -> None:
        items, view = dict(new), read(module)
        view.clear()
        view.update(items)

    return property(read, replace)
