"""The world's ranks as a grid with named axes."""

import math

import numpy as np

from distnn.distributed.calls import Call
from distnn.distributed.process_group import ProcessGroup
from distnn.distributed.world import new_group, resolve


class Mesh:
    """`Mesh(data=2, pipeline=2, tensor=2)`. All ranks make it together. One size may be -1, for whatever is left.

    The last axis varies fastest, so that its groups are neighbouring ranks, which most likely share a host.
    """

    def __init__(self, **sizes: int) -> None:
        world = resolve(None)
        world.run(world.team.barrier, Call(_describe(sizes)))
        free = [name for name, size in sizes.items() if size == -1]
        if not sizes or len(free) > 1 or not all(type(n) is int and (n > 0 or n == -1) for n in sizes.values()):
            raise ValueError(f"a mesh needs named axes with positive sizes, one of which may be -1: {_describe(sizes)}")
        fixed = abs(math.prod(sizes.values()))
        if world.size() % fixed if free else world.size() != fixed:
            needed = f"a multiple of {fixed}" if free else fixed
            raise ValueError(f"{_describe(sizes)} needs {needed} ranks, but the world has {world.size()}")
        self.shape = sizes | dict.fromkeys(free, world.size() // fixed)
        self._grid = np.arange(world.size()).reshape(*self.shape.values())
        self.coordinates = dict(zip(self.shape, np.argwhere(self._grid == world.rank())[0].tolist()))
        self._groups: dict[frozenset[str], ProcessGroup] = {}
        for name in self.shape:
            self.group(name)

    def group(self, *names: str) -> ProcessGroup:
        """The ranks that differ from this one only along these axes. For several, the first call is collective."""
        if not names or not all(name in self.shape for name in names):
            raise KeyError(f"{self} has the axes {list(self.shape)}, but was asked for {list(names)}")
        if (key := frozenset(names)) not in self._groups:
            line = tuple(slice(None) if name in key else at for name, at in self.coordinates.items())
            self._groups[key] = new_group(self._grid[line].ravel().tolist())
        return self._groups[key]

    def rank(self, *names: str) -> int:
        return self.group(*names).rank()

    def size(self, *names: str) -> int:
        return self.group(*names).size() if names else self._grid.size

    def __repr__(self) -> str:
        return _describe(self.shape)


def _describe(sizes: dict[str, int]) -> str:
    return f"Mesh({', '.join(f'{name}={size!r}' for name, size in sizes.items())})"
