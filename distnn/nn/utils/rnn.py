"""Batches of sequences of different lengths: as lists, padded to one length, or packed without padding."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from distnn.core import dtypes
from distnn.core.tensor import Tensor
from distnn.nn.functional.recurrence import checked_sizes
from distnn.ops.creation import as_tensor
from distnn.ops.joining import cat

__all__ = [
    "PackedSequence",
    "invert_permutation",
    "pack_padded_sequence",
    "pack_sequence",
    "pad_packed_sequence",
    "pad_sequence",
    "unpack_sequence",
    "unpad_sequence",
]


def invert_permutation(permutation: Tensor | None) -> Tensor | None:
    return None if permutation is None else permutation.argsort()


class _PackedFields(NamedTuple):
    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None
    unsorted_indices: Tensor | None


def _converter(dtype: dtypes.dtype) -> Any:
    return lambda self: self.to(dtype)


class PackedSequence(_PackedFields):
    """`data` holds the first elements of all sequences, longest first, then the second ones, and so on.

    `batch_sizes` counts the sequences at each step. `sorted_indices` gives the original place of each sorted
    sequence, and `unsorted_indices` the reverse; both are None if the sequences came sorted.
    """

    def __new__(
        cls,
        data: Any,
        batch_sizes: Tensor | None = None,
        sorted_indices: Tensor | None = None,
        unsorted_indices: Tensor | None = None,
    ) -> Self:
        if batch_sizes is None:
            if not isinstance(data, list | tuple) or len(data) != 2:
                raise AssertionError("without batch_sizes, data must be a pair (data, batch_sizes)")
            data, batch_sizes = data
        if batch_sizes.device.type != "cpu":
            raise ValueError(f"batch_sizes should always be on the CPU, but is on {batch_sizes.device}")
        if unsorted_indices is None:
            unsorted_indices = invert_permutation(sorted_indices)
        return super().__new__(cls, data, batch_sizes, sorted_indices, unsorted_indices)

    def _with_data(self, data: Tensor) -> Self:
        if data is self.data:
            return self
        return type(self)(data, self.batch_sizes, *[x if x is None else x.to(data.device) for x in self[2:]])

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Like `Tensor.to`, on the data. The indices follow it, and `batch_sizes` stays on the CPU."""
        return self._with_data(self.data.to(*args, **kwargs))

    def cuda(self, *args: Any, **kwargs: Any) -> Self:
        return self._with_data(self.data.cuda(*args, **kwargs))

    def cpu(self) -> Self:
        return self._with_data(self.data.cpu())

    def pin_memory(self) -> Self:
        return self._with_data(self.data.pin_memory())

    def is_pinned(self) -> bool:
        return self.data.is_pinned()

    @property
    def is_cuda(self) -> bool:
        return self.data.is_cuda

    double, float, half = map(_converter, (dtypes.float64, dtypes.float32, dtypes.float16))
    long, int, short = map(_converter, (dtypes.int64, dtypes.int32, dtypes.int16))
    char, byte = map(_converter, (dtypes.int8, dtypes.uint8))


def _places(counts: Any) -> tuple[np.ndarray, np.ndarray]:
    """For groups of these sizes laid end to end: each element's group, and its place within it."""
    groups = np.repeat(np.arange(len(counts)), counts)
    return groups, np.arange(len(groups)) - (np.cumsum(counts) - counts)[groups]


def _counts_above(falling: np.ndarray) -> np.ndarray:
    """How many values exceed 0, 1, 2 and so on: batch sizes from sorted lengths, and the reverse."""
    return np.searchsorted(-falling, -np.arange(falling[0]))


def _padded(
    elements: Tensor, steps: Any, sequences: Any, length: int, batch: int, batch_first: bool, padding_value: float
) -> Tensor:
    shape, key = ((batch, length), (sequences, steps)) if batch_first else ((length, batch), (steps, sequences))
    padded = elements.new_full((*shape, *elements.shape[1:]), padding_value)
    padded[key] = elements
    return padded


def _host_lengths(lengths: Any) -> np.ndarray:
    lengths = as_tensor(lengths, dtypes.int64)
    if lengths.ndim != 1 or lengths.device.type != "cpu":
        raise RuntimeError(f"lengths should be 1D and on the CPU, but got a {lengths.ndim}D {lengths.device} tensor")
    return lengths.numpy()


def pack_padded_sequence(
    input: Tensor, lengths: Tensor | Sequence[int], batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """Drop the padding of (time, batch, *), or of (batch, time, *). `enforce_sorted` says that lengths never rise."""
    counts = _host_lengths(lengths)
    if input.ndim < 2 or not input.numel():
        raise RuntimeError(f"Cannot pack a tensor of size {list(input.shape)}: it is empty or has no batch")
    length, batch = input.shape[1::-1] if batch_first else input.shape[:2]
    if len(counts) != batch:
        raise RuntimeError(f"Expected `len(lengths)` to be equal to batch_size, but got {len(counts)} and {batch}")
    if counts.min() <= 0 or counts.max() > length:
        raise RuntimeError(f"Lengths of all samples have to be from 1 to {length}, but got {counts.tolist()}")
    if enforce_sorted and (np.diff(counts) > 0).any():
        raise RuntimeError(f"lengths {counts.tolist()} are not in decreasing order; pass enforce_sorted=False")
    order = np.argsort(-counts, kind="stable")
    sizes = _counts_above(counts[order])
    steps, ranks = _places(sizes)
    data = input[order[ranks], steps] if batch_first else input[steps, order[ranks]]
    return PackedSequence(data, as_tensor(sizes), None if enforce_sorted else as_tensor(order, device=input.device))


def pad_packed_sequence(
    sequence: PackedSequence, batch_first: bool = False, padding_value: float = 0.0, total_length: int | None = None
) -> tuple[Tensor, Tensor]:
    """The inverse of `pack_padded_sequence`: (padded sequences, lengths), both in the original order."""
    sizes = np.array(checked_sizes(sequence.data, sequence.batch_sizes))
    if total_length is not None and total_length < len(sizes):
        raise ValueError(f"Expected total_length={total_length} to be at least the longest length, {len(sizes)}")
    (steps, sequences), lengths = _places(sizes), _counts_above(sizes)
    if sequence.unsorted_indices is not None:
        ranks = sequence.unsorted_indices.cpu().numpy()
        sequences, lengths = np.argsort(ranks)[sequences], lengths[ranks]
    shape = total_length or len(sizes), len(lengths)
    return _padded(sequence.data, steps, sequences, *shape, batch_first, padding_value), as_tensor(lengths)


def pad_sequence(
    sequences: Iterable[Tensor], batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Tensor:
    """Tensors (length, *) to one of (longest, batch, *), or of (batch, longest, *), in the first one's dtype."""
    if not isinstance(sequences, Iterable):
        raise RuntimeError(f"pad_sequence: Expected iterable for input sequences, but got {type(sequences)}")
    if padding_side not in ("left", "right"):
        raise RuntimeError(f"Expected padding_side to be one of left or right, but got {padding_side}.")
    parts = list(sequences)
    if not parts:
        raise RuntimeError("pad_sequence received an empty list of sequences")
    elements, lengths = cat(parts).to(parts[0].dtype), np.array([len(part) for part in parts])
    (owners, steps), longest = _places(lengths), int(lengths.max())
    if padding_side == "left":
        steps += longest - lengths[owners]
    return _padded(elements, steps, owners, longest, len(parts), batch_first, padding_value)


def unpad_sequence(padded_sequences: Tensor, lengths: Tensor, batch_first: bool = False) -> list[Tensor]:
    """The inverse of `pad_sequence`."""
    padded = padded_sequences.unbind(0 if batch_first else 1)
    return [sequence[:length].clone() for sequence, length in zip(padded, as_tensor(lengths).tolist(), strict=True)]


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """Pack tensors (length, *)."""
    lengths = [len(sequence) for sequence in sequences]
    return pack_padded_sequence(pad_sequence(sequences), lengths, enforce_sorted=enforce_sorted)


def unpack_sequence(packed_sequences: PackedSequence) -> list[Tensor]:
    """The inverse of `pack_sequence`."""
    return unpad_sequence(*pad_packed_sequence(packed_sequences, batch_first=True), batch_first=True)
