"""Where the rest of a parameter is, when a model is spread over ranks.

`parameter.placement` lists its splits, innermost first. `distnn.parallel` makes them. Code below that layer needs only
`over_ranks`, to turn a figure for this rank's parameters into the whole model's.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from distnn.core.tensor import Tensor

SHARDS, TENSOR, STAGES = range(3)  # every rank reduces over its groups in this order
_COMBINE: dict[str, Callable[[float, float], float]] = {
    "sum": lambda a, b: a + b,
    "max": lambda a, b: a if a > b or a != a else b,
    "min": lambda a, b: a if a < b or a != a else b,
}
_NEUTRAL = {"sum": 0.0, "max": -float("inf"), "min": float("inf")}


class Split(NamedTuple):
    """The ranks of `group` hold different parts of a parameter or, without a `dim`, different parameters."""

    level: int
    group: Any
    reduce: Callable[[float, str, Any], float]  # (this rank's figure, "sum", "max" or "min", group)
    dim: int | None = None
    # For each rank of the group, the ranges along `dim` that it holds, end to end.
    ranges: tuple[tuple[range, ...], ...] = ()
    counted: bool = True  # false for a copy of a parameter that another rank counts


def even_shares(count: int, ranks: int) -> list[range]:
    """`range(count)` in one run a rank; the first ranks get any extra."""
    each, extra = divmod(count, ranks)
    starts = [rank * each + min(rank, extra) for rank in range(ranks + 1)]
    return list(map(range, starts, starts[1:]))


def placement_of(parameter: Tensor) -> tuple[Split, ...]:
    return parameter.__dict__.get("placement", ())


def is_spread(parameters: Iterable[Tensor]) -> bool:
    return any("placement" in parameter.__dict__ for parameter in parameters)


def over_ranks(parameters: Iterable[Tensor], measure: Callable[[list[Tensor]], float], op: str) -> float:
    """The "sum", "max" or "min" of `measure(some parameters)` over the whole model, each element counted once.

    This is a collective. Pass parameters whether or not they have gradients, so that all ranks make the same calls.
    """
    kinds: dict[tuple[Any, ...], list[Tensor]] = {}
    for parameter in parameters:
        splits = placement_of(parameter)
        members = kinds.setdefault(tuple(split[:3] for split in splits), [])
        if all(split.counted for split in splits):
            members.append(parameter)
    figures = {route: measure(members) if members else _NEUTRAL[op] for route, members in kinds.items()}
    for level in (SHARDS, TENSOR, STAGES):
        for route in [route for route in figures if route and route[0][0] == level]:
            (_, group, reduce), rest = route[0], route[1:]
            figures[rest] = _COMBINE[op](figures.get(rest, _NEUTRAL[op]), reduce(figures.pop(route), op, group))
    return figures.get((), _NEUTRAL[op])
