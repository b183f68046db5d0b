"""The gradient of a `sparse=True` lookup table: a dense tensor that remembers which of its rows were used."""

import weakref
from typing import Any

from distnn.autograd.modes import mode
from distnn.core.tensor import Storage, Tensor, wrap

# Arrays of gradients that have gone, each with its marks. Clearing those rows costs far less than a table of zeros.
Spares = list[tuple[Any, list[Any]]]
_spares_by_table: weakref.WeakKeyDictionary[Storage, Spares] = weakref.WeakKeyDictionary()


def spares_of(table: Tensor) -> Spares:
    return _spares_by_table.setdefault(table._storage, [])


class _MarkedStorage(Storage):
    is_aliased = False

    def __init__(self, spares: Spares) -> None:
        self.spares = spares
        self.mark([], is_complete=True)

    def mark(self, marks: list[Any], is_complete: bool) -> None:
        """`marks` are arrays of row numbers. If they are complete, all other rows are certainly zero."""
        self._marks, self._is_complete, self._marked_version = marks, is_complete, self.version

    def valid_marks(self) -> tuple[list[Any], bool]:
        if self.is_aliased or self._marked_version != self.version:
            return [], False
        return self._marks, self._is_complete


def _clear_rows(kernels: Any, array: Any, marks: list[Any]) -> None:
    for rows in marks:
        kernels.put(array, [rows], kernels.zeros(array.shape[1:], array.dtype), False)


class RowGradient(Tensor):
    """Marks survive adding another such gradient, and `zero_` clears them.

    Any other change in place, or any alias through which one could be made, voids the marks so far. From then on every
    row that is not zero counts as used too, so no part of the gradient is ever missed.
    """

    @staticmethod
    def summing(values: Tensor, rows: Tensor, shape: tuple[int, ...], spares: Spares) -> "RowGradient":
        """Zeros of `shape`, plus each of `values` at its row."""
        kernels, dtype = values._device.kernels, values._array.dtype
        array, old_marks = spares.pop() if spares else (None, [])
        if array is None or (array.shape, array.dtype) != (shape, dtype):
            array, old_marks = kernels.zeros(shape, dtype), []
        _clear_rows(kernels, array, old_marks)
        kernels.put(array, [rows._array], values._array, True)
        gradient, storage = object.__new__(RowGradient), _MarkedStorage(spares)
        gradient._array, gradient._device, gradient._storage = array, values._device, storage
        storage.mark([kernels.copy(rows._array)], is_complete=True)
        return gradient

    def _marks(self) -> tuple[list[Any], bool]:
        """A copy of this tensor, or one whose data was replaced, has an ordinary storage."""
        return self._storage.valid_marks() if isinstance(self._storage, _MarkedStorage) else ([], False)

    def _changed(self, marks: list[Any], is_complete: bool) -> Tensor:
        self._storage.version += 1
        if isinstance(self._storage, _MarkedStorage):
            self._storage.mark(marks, is_complete)
        return self

    def __del__(self) -> None:
        marks, is_complete = self._marks()
        if is_complete and not self._storage.held:
            self._storage.spares.append((self._array, marks))  # type: ignore[attr-defined]

    def _exposed(self) -> Any:
        self._storage.is_aliased = True  # type: ignore[attr-defined]
        return super()._exposed()

    def is_fully_marked(self) -> bool:
        return self._marks()[1]

    def add_(self, other: Any, *older: Any, alpha: Any = 1) -> Tensor:
        alike = isinstance(other, RowGradient) and other.shape == self.shape and other.dtype == self.dtype
        if mode.enabled or older or not alike or alpha != 1 or not other.is_fully_marked():
            return super().add_(other, *older, alpha=alpha)
        kernels, rows, (marks, is_complete) = self._device.kernels, used_rows(other)._array, self._marks()
        kernels.put(self._array, [rows], kernels.take(other._array, [rows]), True)
        return self._changed([*marks, rows], is_complete)

    def zero_(self) -> Tensor:
        marks, is_complete = self._marks()
        if is_complete and self._node is None:
            _clear_rows(self._device.kernels, self._array, marks)
        else:
            super().zero_()
        return self._changed([], is_complete=True)

    def coalesce(self) -> Tensor:
        return self

    def to_dense(self) -> Tensor:
        return self.clone()


def used_rows(gradient: Tensor) -> Tensor:
    """Their numbers, each once, in rising order."""
    xp = gradient._device.kernels.xp
    marks, is_complete = gradient._marks() if isinstance(gradient, RowGradient) else ([], False)
    others = xp.empty(0, xp.int64) if is_complete else (gradient != 0).any(1).nonzero(as_tuple=True)[0]._array
    rows = xp.sort(xp.concatenate([others, *marks]))
    return wrap(xp.concatenate([rows[:1], rows[1:][rows[1:] != rows[:-1]]]), gradient._device)
