"""Which pixels an interpolation reads, and how much each counts. These run on arrays, on tensors and in kernels."""

from typing import Any, NamedTuple

from distnn_kernels.formula import where

_SHARPNESS = -0.75


def cubic_weight(distance: Any, sharpness: float, near: bool) -> Any:
    """Keys' cubic filter, for distances up to one if `near` and otherwise from one to two."""
    if near:
        return ((sharpness + 2) * distance - (sharpness + 3)) * distance * distance + 1
    return (((distance - 5) * distance + 8) * distance - 4) * sharpness


def tap_weights(fraction: Any, taps: int) -> list[Any]:
    """For the 1, 2 or 4 neighbours of a position that lies `fraction` of the way between the middle two."""
    if taps < 4:
        return [1 - fraction, fraction][:taps]
    distances = (fraction + 1, fraction, 1 - fraction, 2 - fraction)
    return [cubic_weight(distance, _SHARPNESS, tap in (1, 2)) for tap, distance in enumerate(distances)]


def tap_slopes(fraction: Any, taps: int) -> list[Any]:
    """The derivatives of `tap_weights`."""
    if taps < 4:
        return [-1.0, 1.0] if taps == 2 else [0.0]

    def near(distance: Any) -> Any:
        return (3 * (_SHARPNESS + 2) * distance - 2 * (_SHARPNESS + 3)) * distance

    def far(distance: Any) -> Any:
        return ((3 * distance - 10) * distance + 8) * _SHARPNESS

    return [far(fraction + 1), near(fraction), -near(1 - fraction), -far(2 - fraction)]


class Sampling(NamedTuple):
    """How a grid's coordinates, which span an image from -1 to 1, read it. With "reflection" they stay within that."""

    taps: int
    padding: str
    align_corners: bool

    def position(self, coordinate: Any, size: Any) -> tuple[Any, Any]:
        """(the position in pixels, its derivative)"""
        rate = (size - 1) * 0.5 if self.align_corners else size * 0.5
        position = (coordinate + 1) * rate - (0 if self.align_corners else 0.5)
        if self.padding == "zeros" or self.taps != 2:
            return position, rate
        outside = (position <= 0) | (position >= size - 1)
        return where(outside, where(position <= 0, 0.0, size - 1.0), position), where(outside, 0.0, rate)

    def sources(self, position: Any, size: Any) -> tuple[Any, list[tuple[Any, Any]]]:
        """(the fraction; for each tap a pixel of the image, as a float, and whether it counts, or None if all do)"""
        base = position.round() if self.taps == 1 else position.floor()
        sources, mirror = [], 0 if self.align_corners else 1
        for tap in range(self.taps):
            place = base + (tap - (self.taps - 1) // 2)
            if self.padding == "reflection" and self.taps == 4:
                place = where(place < 0, -mirror - place, where(place < size, place, 2 * size - 2 + mirror - place))
            counts = (place >= 0) & (place < size) if self.padding == "zeros" else None
            sources.append((where(place > 0, where(place < size, place, size - 1.0), 0.0), counts))
        return base * 0 if self.taps == 1 else position - base, sources
