"""Where the ranks' parts of a tensor lie after an op that changes its shape. None means: not along one axis."""

import math
from collections.abc import Sequence

from distnn.core.placement import Split, even_shares
from distnn.parallel.splits import Ranges


def shared_out(size: int, ranks: int, unit: int = 1, parts: int = 1) -> Ranges:
    """`range(size)` is `parts` equal runs, and each rank gets whole units of each."""
    length = size // parts
    return tuple(
        tuple(range(start + share.start * unit, start + share.stop * unit) for start in range(0, size, length))
        for share in even_shares(length // unit, ranks)
    )


def narrowed(split: Split, start: int, stop: int) -> Split | None:
    """Of a stretch of the split axis, if every rank has some of it."""

    def clip(run: range) -> range:
        return range(max(run.start, start) - start, min(run.stop, stop) - start)

    ranges = tuple(tuple(filter(None, map(clip, runs))) for runs in split.ranges)
    return split._replace(ranges=ranges) if all(ranges) else None


def _regrouped(runs: Sequence[range], old_step: int, repeats: int, size: int, step: int) -> tuple[range, ...] | None:
    """`runs` count in `old_step` elements. The result counts in `step`, along an axis of `size` that `repeats`."""
    bounds = [bound * old_step for run in runs for bound in (run.start, run.stop)]
    first = bounds[: len(runs) // repeats * 2]
    repeated = [bound + number * size * step for number in range(repeats) for bound in first]
    if repeated != bounds or first[-1] > size * step or any(bound % step for bound in first):
        return None
    return tuple(range(start // step, stop // step) for start, stop in zip(first[::2], first[1::2]))


def reshaped(split: Split, old: Sequence[int], new: Sequence[int]) -> Split | None:
    assert split.dim is not None
    if 0 in old:
        return None
    before, after = math.prod(old[: split.dim]), math.prod(old[split.dim + 1 :])
    for dim, size in enumerate(new):
        repeats, rest = divmod(math.prod(new[:dim]), before)
        if not rest:
            ranges = tuple(_regrouped(runs, after, repeats, size, math.prod(new[dim + 1 :])) for runs in split.ranges)
            if all(ranges):
                return split._replace(dim=dim, ranges=tuple(filter(None, ranges)))
    return None


def scaled(ranges: Ranges, factor: int) -> Ranges:
    return tuple(tuple(range(run.start * factor, run.stop * factor) for run in runs) for runs in ranges)
