"""The gradient of a `sparse=True` lookup table: a dense tensor that remembers which of its rows were used."""

from typing import Any

from distnn.autograd.modes import mode
from distnn.core.tensor import Storage, Tensor, wrap


class RowGradient(Tensor):
    """Marks survive adding another such gradient, and `zero_` clears them.

    Any other change in place, or any alias through which one could be made, voids the marks so far. From then on every
    row that is not zero counts as used too, so no part of the gradient is ever missed.
    """

    _marks: list[Any]  # arrays of row numbers
    _marked_version: int
    _is_complete: bool  # unmarked rows are certainly zero
    _is_aliased = False

    @staticmethod
    def over(values: Tensor, rows: Tensor) -> "RowGradient":
        """Takes over the memory of `values`, which are zero outside `rows`."""
        gradient = object.__new__(RowGradient)
        gradient._array, gradient._device, gradient._storage = values._array, values._device, Storage()
        gradient._marks, gradient._marked_version, gradient._is_complete = [rows._array], 0, True
        return gradient

    def _valid_marks(self) -> list[Any]:
        if self._is_aliased or self._marked_version != self._storage.version:
            self._marks, self._is_complete = [], False
        return self._marks

    def _exposed(self) -> Any:
        self._is_aliased = True
        return super()._exposed()

    def is_fully_marked(self) -> bool:
        self._valid_marks()
        return self._is_complete

    def used_rows(self) -> Tensor:
        """Their numbers, each once, in rising order."""
        xp, marks = self._device.kernels.xp, self._valid_marks()
        others = xp.empty(0, xp.int64) if self._is_complete else _nonzero_rows(self)._array
        return wrap(xp.unique(xp.concatenate([others, *marks])), self._device)

    def add_(self, other: Any, *, alpha: Any = 1) -> Tensor:
        alike = isinstance(other, RowGradient) and other.shape == self.shape and other.dtype == self.dtype
        if mode.enabled or not alike or alpha != 1 or not other.is_fully_marked():
            return super().add_(other, alpha=alpha)
        kernels, rows = self._device.kernels, other.used_rows()._array
        self._marks = [*self._valid_marks(), rows]
        kernels.put(self._array, [rows], kernels.take(other._array, [rows]), True)
        self._marked_version = self._storage.version = self._storage.version + 1
        return self

    def zero_(self) -> Tensor:
        if self.is_fully_marked():
            self[self.used_rows()] = 0
        else:
            super().zero_()
        self._marks, self._marked_version, self._is_complete = [], self._storage.version, True
        return self


def _nonzero_rows(gradient: Tensor) -> Tensor:
    return (gradient != 0).any(1).nonzero(as_tuple=True)[0]


def used_rows(gradient: Tensor) -> Tensor:
    return gradient.used_rows() if isinstance(gradient, RowGradient) else _nonzero_rows(gradient)
