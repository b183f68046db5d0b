"""The gradient of a `sparse=True` lookup table: a dense tensor that remembers which of its rows were used."""

from typing import Any

from distnn.autograd.modes import mode
from distnn.core.tensor import Storage, Tensor, wrap

# Arrays of gradients that have gone, each with its marks. Clearing those rows costs far less than a table of zeros.
Spares = list[tuple[Any, list[Any]]]


class RowGradient(Tensor):
    """Marks survive adding another such gradient, and `zero_` clears them.

    Any other change in place, or any alias through which one could be made, voids the marks so far. From then on every
    row that is not zero counts as used too, so no part of the gradient is ever missed.
    """

    _marks: list[Any]  # arrays of row numbers
    _marked: tuple[Storage, int] | None = None  # the storage, and its version, that the marks describe
    _is_complete = False  # unmarked rows are certainly zero
    _is_aliased = False
    _spares: Spares

    @staticmethod
    def summing(values: Tensor, rows: Tensor, shape: tuple[int, ...], spares: Spares) -> "RowGradient":
        """Zeros of `shape`, plus each of `values` at its row."""
        kernels, dtype = values._device.kernels, values._array.dtype
        array, marks = spares.pop() if spares else (None, [])
        if array is None or (array.shape, array.dtype) != (shape, dtype):
            array, marks = kernels.zeros(shape, dtype), []
        gradient = object.__new__(RowGradient)
        gradient._array, gradient._device, gradient._storage = array, values._device, Storage()
        gradient._spares = spares
        gradient._clear_rows(marks)
        kernels.put(array, [rows._array], values._array, True)
        gradient._mark([kernels.copy(rows._array)], is_complete=True)
        return gradient

    def __del__(self) -> None:
        if self.is_fully_marked() and not self._storage.held:
            self._spares.append((self._array, self._marks))

    def _clear_rows(self, marks: list[Any]) -> None:
        kernels = self._device.kernels
        for rows in marks:
            kernels.put(self._array, [rows], kernels.zeros(self._array.shape[1:], self._array.dtype), False)

    def _mark(self, marks: list[Any], is_complete: bool) -> None:
        self._marks, self._is_complete, self._marked = marks, is_complete, (self._storage, self._storage.version)

    def _exposed(self) -> Any:
        self._is_aliased = True
        return super()._exposed()

    def is_fully_marked(self) -> bool:
        if self._marked is None or self._marked[0] is not self._storage:  # someone else's memory was assigned
            self._is_aliased = True
        if self._is_aliased or self._marked != (self._storage, self._storage.version):
            self._mark([], is_complete=False)
        return self._is_complete

    def used_rows(self) -> Tensor:
        """Their numbers, each once, in rising order."""
        xp = self._device.kernels.xp
        others = xp.empty(0, xp.int64) if self.is_fully_marked() else _nonzero_rows(self)._array
        rows = xp.sort(xp.concatenate([others, *self._marks]))
        return wrap(xp.concatenate([rows[:1], rows[1:][rows[1:] != rows[:-1]]]), self._device)

    def add_(self, other: Any, *, alpha: Any = 1) -> Tensor:
        alike = isinstance(other, RowGradient) and other.shape == self.shape and other.dtype == self.dtype
        if mode.enabled or not alike or alpha != 1 or not other.is_fully_marked():
            return super().add_(other, alpha=alpha)
        kernels, rows, is_complete = self._device.kernels, other.used_rows()._array, self.is_fully_marked()
        kernels.put(self._array, [rows], kernels.take(other._array, [rows]), True)
        self._storage.version += 1
        self._mark([*self._marks, rows], is_complete)
        return self

    def zero_(self) -> Tensor:
        if self.is_fully_marked() and self._node is None:
            self._clear_rows(self._marks)
            self._storage.version += 1
        else:
            super().zero_()
        self._mark([], is_complete=True)
        return self


def _nonzero_rows(gradient: Tensor) -> Tensor:
    return (gradient != 0).any(1).nonzero(as_tuple=True)[0]


def used_rows(gradient: Tensor) -> Tensor:
    return gradient.used_rows() if isinstance(gradient, RowGradient) else _nonzero_rows(gradient)
