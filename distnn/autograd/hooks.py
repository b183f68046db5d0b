"""Tables of hooks, for tensors, modules and optimizers."""

import itertools
from collections.abc import Callable
from typing import Any

_ids = itertools.count()


class RemovableHandle:
    """Adds a hook to a table. `remove()`, or the end of a `with` block, takes it out."""

    def __init__(self, table: dict[int, Any], hook: Callable[..., Any], prepend: bool = False) -> None:
        self._tables, self.id = [table], next(_ids)
        while self.id in table:  # the table was unpickled
            self.id = next(_ids)
        table[self.id] = hook
        if prepend:
            for other in list(table)[:-1]:
                table[other] = table.pop(other)

    def mark(self, table: dict[int, bool], applies: bool) -> None:
        """If an option `applies` to this hook, list the hook in that option's table too."""
        if applies:
            table[self.id] = True
            self._tables.append(table)

    def remove(self) -> None:
        for table in self._tables:
            table.pop(self.id, None)

    def __enter__(self) -> "RemovableHandle":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()
