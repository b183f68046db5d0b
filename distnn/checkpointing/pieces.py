"""A checkpoint holds the serial model's tensors as pieces, from which any other way of cutting them is put together."""

import functools
import itertools
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from distnn import distributed as dist
from distnn.checkpointing.folder import Manifest
from distnn.core.placement import Split
from distnn.core.tensor import Tensor
from distnn.ops.creation import from_numpy
from distnn.parallel.splits import whole_shape
from distnn.serialization import load

Runs = list[list[int]]  # [start, stop] pairs along one dimension of the whole tensor, which a piece holds end to end
Region = list[Runs]


def region_of(shape: Sequence[int], placement: Sequence[Split]) -> Region:
    """Where this rank's part, of this shape, lies in the whole tensor."""
    region = [[[0, size]] for size in whole_shape(shape, placement)]
    for split in reversed(placement):
        if split.dim is not None:
            outer = _with_offsets(region[split.dim])
            region[split.dim] = [
                [start + first - offset, start + last - offset]
                for run in split.ranges[dist.get_rank(split.group)]
                for start, stop, offset in outer
                if (first := max(run.start, offset)) < (last := min(run.stop, offset + stop - start))
            ]
    return region


def _with_offsets(runs: Runs) -> list[tuple[int, int, int]]:
    """(start, stop, the run's place in the piece)"""
    offsets = itertools.accumulate((stop - start for start, stop in runs), initial=0)
    return [(start, stop, offset) for (start, stop), offset in zip(runs, offsets)]


def _overlaps(wanted: Runs, held: Runs) -> list[tuple[slice, slice]]:
    """The stretches that both have, as places in the one and in the other."""
    found = []
    for sides in itertools.product(_with_offsets(wanted), _with_offsets(held)):
        first, last = max(side[0] for side in sides), min(side[1] for side in sides)
        if first < last:
            target, source = (slice(offset + first - start, offset + last - start) for start, _, offset in sides)
            found.append((target, source))
    return found


class Pieces:
    """What one rank has to offer to a checkpoint."""

    def __init__(self) -> None:
        self._tensors: dict[str, Tensor] = {}
        self.inventory: dict[str, dict[str, Any]] = {}

    def add(self, key: str, tensor: Tensor, placement: Sequence[Split]) -> None:
        array = _on_host(tensor)
        self._tensors[key] = tensor
        self.inventory[key] = {
            "shape": list(whole_shape(tensor.shape, placement)),
            "region": region_of(tensor.shape, placement),
            # Replicas that differ, such as unsynchronised running statistics, must each be kept.
            "content": [array.nbytes, zlib.crc32(array.reshape(-1).view(np.uint8).data)],
        }

    def written_by(self, rank: int, index: dict[str, Any]) -> dict[str, Tensor]:
        """As tensors that span no more than their own elements, though they may be views of a larger buffer."""
        own = [key for key in self._tensors if any(piece["file"] == rank for piece in index[key]["pieces"])]
        return {key: from_numpy(_on_host(self._tensors[key])) for key in own}


def _on_host(tensor: Tensor) -> np.ndarray:
    return np.asarray(tensor._device.kernels.to_host(tensor._array), order="C")


def share_out(inventories: list[dict[str, Any]]) -> dict[str, Any]:
    """The manifest's index of tensors. A piece that several ranks hold goes to the one with least to write so far."""
    index: dict[str, Any] = {}
    distinct: dict[tuple[Any, ...], dict[str, Any]] = {}
    for rank, inventory in enumerate(inventories):
        for key, offer in inventory.items():
            entry = index.setdefault(key, {"shape": offer["shape"], "pieces": []})
            if entry["shape"] != offer["shape"]:
                raise RuntimeError(f"{key} has shape {offer['shape']} on rank {rank}, but {entry['shape']} on another")
            identity = (*offer["content"], str(offer["region"]), key)
            if identity not in distinct:
                distinct[identity] = {"region": offer["region"], "ranks": []}
                entry["pieces"].append(distinct[identity])
            distinct[identity]["ranks"].append(rank)
    loads = [0] * len(inventories)
    writers: dict[tuple[Any, ...], int] = {}  # tied tensors go to one file, where they share their storage
    for (size, checksum, _, _), piece in sorted(distinct.items(), reverse=True):
        content = size, checksum, *piece["ranks"]
        if content not in writers:
            writers[content] = min(piece["ranks"], key=loads.__getitem__)
            loads[writers[content]] += size
        piece["file"] = writers[content]
    return index


class Saved:
    """A checkpoint as one rank reads it. Files are mapped when first needed, so a rank reads only its own parts."""

    def __init__(self, folder: Path, manifest: Manifest, rank: int, ranks: int) -> None:
        self.index, names = manifest["tensors"], [entry["name"] for entry in manifest["files"]]
        self.ranks = len(names)
        self._predecessor = rank if ranks == self.ranks else 0  # whose copy to take, where ranks had different ones
        self.file = functools.cache(lambda number: load(folder / names[number], "cpu", mmap=True))

    def records(self, name: str) -> Iterator[Any]:
        """What the ranks saved under this name besides pieces, the most fitting rank's first."""
        for number in dict.fromkeys([self._predecessor, *range(self.ranks)]):
            if name in (records := self.file(number)["records"]):
                yield records[name]

    def part_like(self, key: str, like: Tensor, placement: Sequence[Split]) -> Tensor:
        shape, saved_shape = list(whole_shape(like.shape, placement)), self.index[key]["shape"]
        if shape != saved_shape:
            raise RuntimeError(f"{key} has shape {shape}, but was saved with shape {saved_shape}")
        return self._part(key, like.shape, region_of(like.shape, placement))

    def whole(self, key: str) -> Tensor:
        shape = self.index[key]["shape"]
        return self._part(key, shape, region_of(shape, ()))

    def _part(self, key: str, shape: Sequence[int], region: Region) -> Tensor:
        pieces: dict[str, Any] = {}
        for piece in sorted(self.index[key]["pieces"], key=lambda piece: self._predecessor not in piece["ranks"]):
            pieces.setdefault(str(piece["region"]), piece)
        if str(region) in pieces:
            return self._stored(key, pieces[str(region)])
        part = self._stored(key, next(iter(pieces.values()))).new_empty(shape)
        filled = 0
        for piece in pieces.values():
            for block in itertools.product(*map(_overlaps, region, piece["region"])):
                target, source = zip(*block)
                part._array[target] = self._stored(key, piece)._array[source]
                filled += part._array[target].size
        if filled < part.numel():
            raise RuntimeError(f"only {filled} of the {part.numel()} elements of {key} that this rank needs were saved")
        return part

    def _stored(self, key: str, piece: dict[str, Any]) -> Tensor:
        return self.file(piece["file"])["pieces"][key]
