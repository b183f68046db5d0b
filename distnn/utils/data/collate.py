"""Turning samples into batches."""

import copy
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from distnn.core import dtypes
from distnn.core.tensor import Tensor
from distnn.ops.creation import as_tensor, from_numpy, tensor
from distnn.ops.joining import stack

_NOT_NUMBERS = "SUO"  # NumPy's kinds of dtype


def _mapping_like(model: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    try:
        if not isinstance(model, MutableMapping):
            return type(model)(items)  # type: ignore[call-arg]
        twin = copy.copy(model)  # it may have attributes of its own
        twin.update(items)
        return twin
    except TypeError:
        return items


def _sequence_like(model: Sequence[Any], fields: list[Any]) -> Any:
    if isinstance(model, tuple):
        return type(model)(*fields) if hasattr(model, "_fields") else fields
    try:
        return type(model)(fields)  # type: ignore[call-arg]
    except TypeError:
        return fields


def _stack_arrays(batch: Sequence[Any]) -> Tensor:
    shape, dtype = batch[0].shape, batch[0].dtype
    if all(type(array) is np.ndarray and array.shape == shape and array.dtype == dtype for array in batch):
        return from_numpy(np.array(batch))
    return stack([as_tensor(array) for array in batch])


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack tensors, arrays and numbers along a new first axis, inside any nesting of mappings and sequences."""
    first = batch[0]
    if isinstance(first, Tensor):
        return stack(list(batch))
    if isinstance(first, str | bytes):
        return batch
    if isinstance(first, np.ndarray) and first.dtype.kind not in _NOT_NUMBERS:
        return _stack_arrays(batch)
    if isinstance(first, int | float | np.generic):
        return tensor(batch, dtype=dtypes.float64 if isinstance(first, float) else None)
    if isinstance(first, Mapping):
        return _mapping_like(first, {key: default_collate([sample[key] for sample in batch]) for key in first})
    if not isinstance(first, Sequence):
        found = first.dtype if isinstance(first, np.ndarray) else type(first)
        raise TypeError(
            f"default_collate: batch must contain tensors, numpy arrays, numbers, dicts or lists; found {found}"
        )
    if len(lengths := set(map(len, batch))) > 1:
        raise RuntimeError(f"each element in list of batch should be of equal size, but got sizes {sorted(lengths)}")
    return _sequence_like(first, [default_collate(column) for column in zip(*batch)])


def default_convert(data: Any) -> Any:
    """Make tensors of NumPy's arrays and numbers, inside any nesting of mappings and sequences."""
    if isinstance(data, np.ndarray | np.generic):
        return data if data.dtype.kind in _NOT_NUMBERS else as_tensor(data)
    if isinstance(data, Mapping):
        return _mapping_like(data, {key: default_convert(value) for key, value in data.items()})
    if isinstance(data, Sequence) and not isinstance(data, str | bytes):
        return _sequence_like(data, [default_convert(part) for part in data])
    return data
