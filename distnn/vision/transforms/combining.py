"""Transforms made of others."""

import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from distnn.vision.transforms.base import Sometimes

Step = Callable[[Any], Any]


def in_turn(steps: Iterable[Step], img: Any) -> Any:
    for step in steps:
        img = step(img)
    return img


class _Several:
    def __init__(self, transforms: Sequence[Step]) -> None:
        self.transforms = transforms

    def __repr__(self) -> str:
        lines = "".join(f"\n    {step}" for step in self.transforms)
        return f"{type(self).__name__}({lines}\n)"


class Compose(_Several):
    """All the transforms, in order."""

    def __call__(self, img: Any) -> Any:
        return in_turn(self.transforms, img)


class RandomOrder(_Several):
    """All the transforms, shuffled by Python's `random`."""

    def __call__(self, img: Any) -> Any:
        order = list(self.transforms)
        random.shuffle(order)
        return in_turn(order, img)


class RandomChoice(_Several):
    """One of the transforms, chosen by Python's `random` with weights `p`."""

    def __init__(self, transforms: Sequence[Step], p: Sequence[float] | None = None) -> None:
        super().__init__(transforms)
        self.p = p

    def __call__(self, *args: Any) -> Any:
        return random.choices(self.transforms, self.p)[0](*args)


class RandomApply(Sometimes):
    """All the transforms with probability `p`, and otherwise none."""

    def __init__(self, transforms: Iterable[Step], p: float = 0.5) -> None:
        super().__init__(p)
        self.transforms = transforms

    def _change(self, img: Any) -> Any:
        return in_turn(self.transforms, img)


class Lambda:
    def __init__(self, lambd: Step) -> None:
        if not callable(lambd):
            raise TypeError(f"Argument lambd should be callable, got {type(lambd).__name__!r}")
        self.lambd = lambd

    def __call__(self, img: Any) -> Any:
        return self.lambd(img)

    def __repr__(self) -> str:
        return "Lambda()"
