"""What transforms share: a repr, and single random numbers from the default generator."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import distnn
from distnn.nn import Module


class Transform(Module):
    """A subclass keeps each of its constructor's arguments under the same name."""

    def extra_repr(self) -> str:
        names = [name for name in inspect.signature(type(self).__init__).parameters if name in vars(self)]
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


class Sometimes(Transform):
    """Applies `_change` with probability `p`."""

    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        if not 0 <= p <= 1:
            raise ValueError(f"the probability p must be between 0 and 1, but is {p}")
        self.p = p

    def _change(self, img: Any) -> Any:
        raise NotImplementedError

    def forward(self, img: Any) -> Any:
        fraction = (distnn.default_generator.words(1).item() & 0xFFFFFF) / 2**24  # what `rand(1)` would give
        return self._change(img) if fraction < self.p else img


def draw_between(bounds: Sequence[float]) -> float:
    return distnn.empty(1, dtype=distnn.float32).uniform_(*bounds).item()


def draw_corner(spare_rows: int, spare_columns: int) -> tuple[int, int]:
    """What `randint(spare + 1, (1,))` would give for each."""
    first, second = distnn.default_generator.words(2).tolist()
    return first % (spare_rows + 1), second % (spare_columns + 1)


def draw_boxes(area: int, scale: Sequence[float], ratio: Sequence[float]) -> Iterator[tuple[int, int]]:
    """Ten tries at two sides. Their product is a fraction `scale` of `area`, and their quotient is in `ratio`."""
    log_ratio = np.log(np.float32(ratio)).tolist()  # type: ignore[arg-type]
    for _ in range(10):
        size, aspect = area * draw_between(scale), float(np.exp(np.float32(draw_between(log_ratio))))
        yield round((size * aspect) ** 0.5), round((size / aspect) ** 0.5)


def checked_range(name: str, bounds: Any) -> tuple[float, float]:
    if np.shape(bounds) != (2,) or bounds[0] > bounds[1]:
        raise ValueError(f"{name} should be a pair (min, max), but got {bounds}")
    return float(bounds[0]), float(bounds[1])


def range_about(centre: float, name: str, spread: Any) -> tuple[float, float]:
    """`spread` is a distance to either side of the centre, or the range itself."""
    return checked_range(name, spread if np.ndim(spread) else (centre - spread, centre + spread))
