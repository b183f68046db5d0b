"""Tensors as text, in PyTorch's format."""

import dataclasses
import math
from typing import Any

import numpy as np

from distnn.core import devices, dtypes
from distnn.core.binding import method
from distnn.core.tensor import Tensor
from distnn.ops.declaration import export

_PREFIX = "tensor("


@dataclasses.dataclass
class _Options:
    precision: int = 4
    threshold: float = 1000
    edgeitems: int = 3
    linewidth: int = 80
    sci_mode: bool | None = None


_PROFILES = {"default": _Options(), "short": _Options(precision=2, edgeitems=2), "full": _Options(threshold=math.inf)}
_options = _Options()


def set_printoptions(
    precision: int | None = None,
    threshold: float | None = None,
    edgeitems: int | None = None,
    linewidth: int | None = None,
    profile: str | None = None,
    sci_mode: bool | None = None,
) -> None:
    global _options
    if profile is not None and profile not in _PROFILES:
        raise ValueError(f"profile must be one of {list(_PROFILES)}, not {profile!r}")
    given: dict[str, Any] = {
        "precision": precision,
        "threshold": threshold,
        "edgeitems": edgeitems,
        "linewidth": linewidth,
    }
    changes = {name: value for name, value in given.items() if value is not None}
    _options = dataclasses.replace(_PROFILES[profile] if profile else _options, sci_mode=sci_mode, **changes)


export("set_printoptions", set_printoptions)


class _Column:
    """One format and width for all the numbers that are shown."""

    def __init__(self, shown: np.ndarray, floating: bool) -> None:
        self.spec, self.point = "", ""
        measured = shown.ravel()
        if floating:
            measured = measured[np.isfinite(measured) & (measured != 0)]
            sizes, whole = np.abs(measured), bool((measured == np.ceil(measured)).all())
            spread = measured.size and (sizes.max() > min(1e8, 1000 * sizes.min()) or sizes.min() < 1e-4)
            scientific = spread if _options.sci_mode is None else _options.sci_mode
            self.spec = f".{_options.precision}e" if scientific else ".0f" if whole else f".{_options.precision}f"
            self.point = "." if whole and not scientific else ""
        self.width = max((len(self._bare(value)) for value in measured.tolist()), default=1)

    def _bare(self, value: Any) -> str:
        return format(value, self.spec) + (self.point if math.isfinite(value) else "")

    def text(self, value: Any) -> str:
        return self._bare(value).rjust(self.width)


def _nested(shown: np.ndarray, gaps: list[bool], column: _Column, indent: int) -> str:
    if not shown.ndim:
        return column.text(shown.item())
    if shown.ndim == 1:
        items, separator = [column.text(value) for value in shown.tolist()], ",\n"
    else:
        items, separator = (
            [_nested(part, gaps[1:], column, indent + 1) for part in shown],
            "," + "\n" * (shown.ndim - 1),
        )
    if gaps[0]:
        items.insert(_options.edgeitems, " ..." if shown.ndim == 1 and items else "...")
    if shown.ndim == 1:
        count = max(1, (_options.linewidth - indent) // (column.width + 2))
        items = [", ".join(items[start : start + count]) for start in range(0, len(items), count)]
    return "[" + (separator + " " * (indent + 1)).join(items) + "]"


def _body(tensor: Tensor) -> str:
    array, edge = tensor._array, _options.edgeitems
    gaps = [array.size > _options.threshold and size > 2 * edge for size in array.shape]
    shown = tensor._device.kernels.to_host(array)
    if any(gaps):
        shown = shown[
            np.ix_(*[np.r_[:edge, size - edge : size] if gap else range(size) for size, gap in zip(array.shape, gaps)])
        ]
    shown = shown.astype(np.float64) if tensor.is_floating_point() else shown
    with np.errstate(over="ignore"):
        return _nested(shown, gaps, _Column(shown, tensor.is_floating_point()), len(_PREFIX))


@method()
def __repr__(self: Tensor) -> str:
    notes = [] if self._device is devices.CPU else [f"device='{self._device}'"]
    implied = [dtypes.get_default_dtype()]
    if self.numel():
        implied += [dtypes.int64, dtypes.bool_]
    elif self.ndim != 1:
        notes.append(f"size={tuple(self.shape)}")
    if self.dtype not in implied:
        notes.append(f"dtype={self.dtype}")
    if self.requires_grad:
        notes.append("requires_grad=True" if self.is_leaf else f"grad_fn=<{self.grad_fn.name()}>")
    text = _PREFIX + (_body(self) if self.numel() else "[]")
    used = len(text) - text.rfind("\n") + 1
    for note in notes:
        if used + len(note) + 2 > _options.linewidth:
            text, used = f"{text},\n{' ' * len(_PREFIX)}{note}", len(_PREFIX) + len(note)
        else:
            text, used = f"{text}, {note}", used + len(note) + 2
    return text + ")"


@method()
def __format__(self: Tensor, spec: str) -> str:
    if self.ndim == 0 or (spec and self.numel() == 1):
        return format(self.item(), spec)
    return object.__format__(self, spec)
