"""Tables of hooks, for tensors, modules and optimizers."""

import itertools
from collections.abc import Callable
from typing import Any

_ids = itertools.count()


class RemovableHandle:
    """Adds a hook to a table. `remove()`, or the end of a `with` block, takes it out."""

    def __init__(
        self, table: dict[int, Any], hook: Callable[..., Any] | tuple[Any, ...], prepend: bool = False
    ) -> None:
        self._table, self.id = table, next(_ids)
        while self.id in table:  # the table was unpickled
            self.id = next(_ids)
        table[self.id] = hook
        if prepend:
            for other in list(table)[:-1]:
                table[other] = table.pop(other)

    def remove(self) -> None:
        self._table.pop(self.id, None)

    def __enter__(self) -> "RemovableHandle":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()
