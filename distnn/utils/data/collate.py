"""Turning samples into batches."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from distnn.core import dtypes
from distnn.core.tensor import Tensor
from distnn.ops.creation import as_tensor, tensor
from distnn.ops.joining import stack
from distnn.utils.data.dataset import Subset, TensorDataset


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack tensors, arrays and numbers along a new first axis, inside any nesting of mappings and sequences."""
    first = batch[0]
    if isinstance(first, str | bytes):
        return batch
    if isinstance(first, Tensor | np.ndarray):
        return stack([as_tensor(sample) for sample in batch])
    if isinstance(first, int | float | np.generic):
        return tensor(batch, dtype=dtypes.float64 if isinstance(first, float) else None)
    if isinstance(first, Mapping):
        return {key: default_collate([sample[key] for sample in batch]) for key in first}
    if not isinstance(first, Sequence):
        raise TypeError(
            f"default_collate: batch must contain tensors, arrays, numbers, dicts or lists; found {type(first)}"
        )
    if len(lengths := set(map(len, batch))) > 1:
        raise RuntimeError(f"each element in list of batch should be of equal size, but got sizes {sorted(lengths)}")
    fields = [default_collate(column) for column in zip(*batch)]
    return first._make(fields) if hasattr(first, "_make") else fields


def fetch(dataset: Any, indices: Sequence[Any], collate_fn: Callable[[Any], Any]) -> Any:
    """One batch."""
    while type(dataset).__getitem__ is Subset.__getitem__:
        dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
    if collate_fn is default_collate and type(dataset).__getitem__ is TensorDataset.__getitem__:
        return list(dataset[tensor(indices)])  # all rows at once
    if hasattr(dataset, "__getitems__"):
        return collate_fn(dataset.__getitems__(indices))
    return collate_fn([dataset[index] for index in indices])
