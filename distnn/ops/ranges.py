"""Evenly spaced values, and grids of values."""

import operator
from typing import Any

import numpy as np

from distnn.core import dtypes
from distnn.core.tensor import Tensor, common_device, same_dtype
from distnn.ops.creation import tensor
from distnn.ops.declaration import op
from distnn.ops.joining import stack


def _spaced(start: Any, end: Any, steps: int, precision: Any) -> np.ndarray:
    """Each half counts from its own end, so that both ends are exact."""
    if any(isinstance(bound, Tensor) and bound.ndim for bound in (start, end)):
        raise RuntimeError(f"start and end must be numbers or 0-dimensional tensors, but got {start} and {end}")
    if (steps := operator.index(steps)) < 0:
        raise RuntimeError(f"number of steps must be non-negative, but got {steps}")
    first, last = precision(float(start)), precision(float(end))
    step, places = float((last - first) / max(steps - 1, 1)), np.arange(steps)
    return np.where(places < max(steps // 2, 1), first + step * places, last - step * (steps - 1 - places))


@op(method=False)
def linspace(start: Any, end: Any, steps: int, *, dtype: Any = None, **options: Any) -> Tensor:
    dtype = dtypes.checked(dtype, dtypes.get_default_dtype())
    if not dtype.is_floating_point:
        start, end = int(start), int(end)
    values = _spaced(start, end, steps, np.float32 if dtype is dtypes.float32 else np.float64)
    return tensor(values, dtype=dtype, **options)


@op(method=False)
def logspace(start: Any, end: Any, steps: int, base: float = 10.0, *, dtype: Any = None, **options: Any) -> Tensor:
    with np.errstate(all="ignore"):
        values = float(base) ** _spaced(start, end, steps, np.float64)
    return tensor(values, dtype=dtype or dtypes.get_default_dtype(), **options)


@op(method=False)
def meshgrid(*tensors: Any, indexing: str | None = None) -> tuple[Tensor, ...]:
    """Each vector expanded along its own dimension of the grid; "xy" swaps the first two dimensions."""
    vectors = tensors[0] if len(tensors) == 1 and isinstance(tensors[0], list | tuple) else tensors
    if indexing not in (None, "ij", "xy"):
        raise RuntimeError(f'meshgrid: indexing must be one of "xy" or "ij", but received: {indexing}')
    if not vectors:
        raise RuntimeError("meshgrid expects a non-empty list of tensors")
    common_device(*vectors)
    same_dtype("meshgrid", *vectors)
    if any(vector.ndim > 1 for vector in vectors):
        raise RuntimeError(f"meshgrid takes vectors, but got shapes {[list(vector.shape) for vector in vectors]}")
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shape = [vectors[axis].numel() for axis in axes]
    return tuple(
        vector.reshape(shape[axis], *[1] * (len(shape) - axis - 1)).expand(shape) for axis, vector in zip(axes, vectors)
    )


@op(method=False)
def cartesian_prod(*tensors: Tensor) -> Tensor:
    grids = meshgrid(*tensors)
    return grids[0] if len(grids) == 1 else stack([grid.flatten() for grid in grids], 1)
