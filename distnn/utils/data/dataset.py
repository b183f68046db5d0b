"""Datasets, and ways to combine and split them."""

import bisect
import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from distnn.core.random import Generator, default_generator
from distnn.core.tensor import Tensor
from distnn.ops.creation import from_numpy
from distnn.ops.random import randperm
from distnn.utils.data.collate import default_collate

Sample = TypeVar("Sample", covariant=True)


def reads_by(kind: type, method: str) -> bool:
    """Whether a class has this way to read samples, and no subclass has changed what a sample is since."""
    for ancestor in kind.__mro__:
        if method in vars(ancestor):
            return True
        if "__getitem__" in vars(ancestor) or "__getitems__" in vars(ancestor):
            break
    return False


def samples_at(dataset: Any, indices: Sequence[Any]) -> Any:
    if read_all := getattr(dataset, "__getitems__", None):
        return read_all(indices)
    return [dataset[index] for index in indices]


def collated_at(dataset: Any, indices: Sequence[Any]) -> Any:
    """The samples under `default_collate`. A dataset's `_collated` gives the same, faster."""
    if reads_by(type(dataset), "_collated"):
        return dataset._collated(indices)
    return default_collate(samples_at(dataset, indices))


class Dataset(Generic[Sample]):
    """Subclasses define `__getitem__` and `__len__`, and may define `__getitems__` to read a batch's samples."""

    def __getitem__(self, index: Any) -> Sample:
        raise NotImplementedError(f"{type(self).__name__} does not define __getitem__")

    def __add__(self, other: "Dataset[Any]") -> "Dataset[Any]":
        return ConcatDataset([self, other])


class IterableDataset(Dataset[Sample], Iterable[Sample]):
    """Subclasses define `__iter__`. Each loader worker runs all of it, unless it consults `get_worker_info()`."""

    def __add__(self, other: Dataset[Any]) -> Dataset[Any]:
        return ChainDataset([self, other])


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """Sample i is row i of each tensor."""

    def __init__(self, *tensors: Tensor) -> None:
        if len({len(tensor) for tensor in tensors}) > 1:
            raise AssertionError(f"Size mismatch between tensors: {[len(tensor) for tensor in tensors]} rows")
        self.tensors = tensors

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(tensor[index] for tensor in self.tensors)

    def _collated(self, indices: Sequence[Any]) -> Any:
        rows = np.array(indices)
        if rows.dtype.kind != "i" or not all(isinstance(tensor, Tensor) for tensor in self.tensors):
            return default_collate(samples_at(self, indices))
        return list(self[from_numpy(rows.astype(np.int64, copy=False))])

    def __len__(self) -> int:
        return len(self.tensors[0])


class StackDataset(Dataset[Any]):
    """Sample i is a tuple, or a dict, of each dataset's sample i."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if bool(args) == bool(kwargs):
            raise ValueError("StackDataset takes one or more datasets, either all by position or all by name")
        self.datasets, self._parts = args or kwargs, args or tuple(kwargs.values())
        if len(set(map(len, self._parts))) > 1:
            raise ValueError(f"Size mismatch between datasets: {list(map(len, self._parts))} samples")

    def _joined(self, fields: Iterable[Any]) -> Any:
        return dict(zip(self.datasets, fields)) if isinstance(self.datasets, dict) else tuple(fields)

    def __getitem__(self, index: Any) -> Any:
        return self._joined([part[index] for part in self._parts])

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        if not reads_by(type(self), "__getitems__"):
            return [self[index] for index in indices]
        columns = [samples_at(part, indices) for part in self._parts]
        return [self._joined(fields) for fields in zip(*columns, strict=True)]

    def __len__(self) -> int:
        return len(self._parts[0])


class ConcatDataset(Dataset[Sample]):
    """Map-style datasets, one after another."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        if not self.datasets:
            raise AssertionError("datasets should not be an empty iterable")
        if any(isinstance(dataset, IterableDataset) for dataset in self.datasets):
            raise AssertionError("ConcatDataset does not support IterableDataset; use ChainDataset")
        self.cumulative_sizes = list(itertools.accumulate(map(len, self.datasets)))

    def __getitem__(self, index: Any) -> Sample:
        size = self.cumulative_sizes[-1]
        if not -size <= index < size:
            raise (ValueError if index < 0 else IndexError)(f"index {index} is out of range for {size} samples")
        index = index % size
        part = bisect.bisect_right(self.cumulative_sizes, index)
        return self.datasets[part][index - (self.cumulative_sizes[part - 1] if part else 0)]

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]


class ChainDataset(IterableDataset[Any]):
    """Iterable datasets, one after another."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = datasets

    def _parts(self) -> Iterator[Any]:
        for dataset in self.datasets:
            if not isinstance(dataset, IterableDataset):
                raise AssertionError(f"ChainDataset only supports IterableDataset, not {type(dataset).__name__}")
            yield dataset

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self._parts())

    def __len__(self) -> int:
        return sum(map(len, self._parts()))


class Subset(Dataset[Sample]):
    """The samples of `dataset` at `indices`."""

    def __init__(self, dataset: Dataset[Sample], indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def _outer(self, indices: Sequence[int]) -> list[int]:
        return [self.indices[index] for index in indices]

    def __getitem__(self, index: Any) -> Sample:
        return self.dataset[self._outer(index) if isinstance(index, list) else self.indices[index]]

    def __getitems__(self, indices: Sequence[int]) -> list[Sample]:
        if not reads_by(type(self), "__getitems__"):
            return [self[index] for index in indices]
        return samples_at(self.dataset, self._outer(indices))

    def _collated(self, indices: Sequence[int]) -> Any:
        return collated_at(self.dataset, self._outer(indices))

    def __len__(self) -> int:
        return len(self.indices)


def _sizes_of_fractions(fractions: Sequence[float], total: int) -> list[int]:
    if not all(0 <= fraction <= 1 for fraction in fractions):
        raise ValueError(f"fractions must be between 0 and 1, but got {list(fractions)}")
    sizes = [math.floor(total * fraction) for fraction in fractions]
    for extra in range(total - sum(sizes)):
        sizes[extra % len(sizes)] += 1
    if 0 in sizes:
        warnings.warn(f"Length of split at index {sizes.index(0)} is 0, so that dataset is empty", stacklevel=3)
    return sizes


def random_split(
    dataset: Any, lengths: Sequence[Any], generator: Generator | None = default_generator
) -> list[Subset[Any]]:
    """Disjoint random subsets. `lengths` are counts that sum to the dataset's length, or fractions that sum to 1."""
    total = len(dataset)
    if math.isclose(sum(lengths), 1):
        lengths = _sizes_of_fractions(lengths, total)
    if sum(lengths) != total or min(lengths) < 0:
        raise ValueError(f"the lengths {list(lengths)} must be non-negative and sum to the dataset's length, {total}")
    order = randperm(total, generator=generator).tolist()
    return [Subset(dataset, order[end - size : end]) for size, end in zip(lengths, itertools.accumulate(lengths))]
