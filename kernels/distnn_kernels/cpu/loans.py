"""Lend memory out, and know when it is back."""

import weakref

import numpy as np

__all__ = ["watched_alias"]


def watched_alias(array: np.ndarray) -> tuple[np.ndarray, weakref.ref[np.ndarray]]:
    """An alias of a contiguous array, and a reference that dies with the last view of that alias."""
    # A view keeps alive the first array in its chain of bases that rests on something other than an array.
    root = np.frombuffer(array.reshape(-1).view(np.uint8).data, np.uint8)
    return np.ndarray(array.shape, array.dtype, root), weakref.ref(root)
