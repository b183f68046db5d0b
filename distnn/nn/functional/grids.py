"""Reading images at arbitrary places. A grid holds (x, y) or (x, y, z), from -1 to 1 across the image."""

import functools
import operator
import warnings
from collections.abc import Sequence

import numpy as np

from distnn.autograd.fusion import fused
from distnn.core.size import integers
from distnn.core.tensor import Tensor, common_device, same_dtype
from distnn.ops.autocasting import autocasts_to_float32
from distnn.ops.creation import arange
from distnn.ops.indexing import take_at
from distnn.ops.joining import stack
from distnn.ops.reductions import at_least_float32
from distnn_kernels.interpolation import Sampling, tap_weights

__all__ = ["affine_grid", "grid_sample"]

_TAPS = {"nearest": 1, "bilinear": 2, "bicubic": 4}
_PADDINGS = ("zeros", "border", "reflection")


def _aligned(align_corners: bool | None) -> bool:
    if align_corners is None:
        warnings.warn("align_corners is not given to a grid function, and defaults to False", stacklevel=3)
    return bool(align_corners)


@fused("grid_sample")
def grid_sampler(input: Tensor, grid: Tensor, sampling: Sampling) -> Tensor:
    batch, _, *space = input.shape
    axes = len(space)
    indices, factors = [arange(batch, device=input.device).view(batch, *[1] * axes)], []
    for axis, size in enumerate(space):
        # A size in the grid's own dtype keeps `where` from falling back to the default one.
        extent = grid.new_full((), size)
        fraction, sources = sampling.sources(sampling.position(grid[..., -1 - axis], extent)[0], extent)
        weights = tap_weights(fraction, sampling.taps)
        weights = [weight if counts is None else weight * counts for weight, (_, counts) in zip(weights, sources)]
        shape = (sampling.taps, *[1] * (axes - 1 - axis), *grid.shape[:-1])  # each axis's taps get a leading dimension
        indices.append(stack([place for place, _ in sources]).long().clamp(max=size - 1).view(shape))
        factors.append(stack(weights).view(*shape, 1))
    neighbours = take_at(input, (0, *range(2, 2 + axes)), indices)
    return (neighbours * functools.reduce(operator.mul, factors)).sum(tuple(range(axes))).movedim(-1, 1).contiguous()


@autocasts_to_float32
def grid_sample(
    input: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Tensor:
    """Input (batch, channels, *space) and grid (batch, *places, 2 or 3) give (batch, channels, *places)."""
    if mode not in _TAPS or padding_mode not in _PADDINGS:
        raise ValueError(
            f"grid_sample(): expected a mode in {list(_TAPS)} and a padding_mode in {list(_PADDINGS)}, "
            f"but got {mode!r} and {padding_mode!r}"
        )
    common_device(input, grid)
    same_dtype("grid_sample", input, grid)
    shape, places = input._array.shape, grid._array.shape
    axes = len(shape) - 2
    if axes not in (2, 3) or (len(places), places[:1], places[-1:]) != (axes + 2, shape[:1], (axes,)) or 0 in shape[2:]:
        raise RuntimeError(
            f"grid_sample(): expected a 4D or 5D input with a non-empty space, and a grid of as many dimensions, the "
            f"same batch size and a coordinate for each spatial axis, but got sizes {list(shape)} and {list(places)}"
        )
    if mode == "bicubic" and axes == 3:
        raise RuntimeError(f"grid_sample(): bicubic interpolation only supports 4D input, but got size {list(shape)}")
    if not input.is_floating_point():
        raise NotImplementedError(f"grid_sample is not implemented for {input.dtype}")
    grid = at_least_float32(grid)
    if padding_mode == "reflection":
        grid = grid - 4 * (grid.detach() / 4).round()
        grid = grid.where(grid.detach().abs() <= 1, 2 * grid.detach().sign() - grid)
    sampling = Sampling(_TAPS[mode], padding_mode, _aligned(align_corners))
    return grid_sampler(at_least_float32(input), grid, sampling).to(input.dtype)


@functools.lru_cache(16)
def _pixel_centres(space: tuple[int, ...], align_corners: bool) -> np.ndarray:
    """(pixels, axes + 1): each pixel's coordinates, and a one."""
    ends = [1 if align_corners and size > 1 else (size - 1) / size for size in space]
    centres = np.meshgrid(*[np.linspace(-end, end, size) for end, size in zip(ends, space)], indexing="ij")
    return np.stack([*centres[::-1], np.ones(space)], -1).reshape(-1, len(space) + 1)


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid for a result of `size`, (batch, channels, *space), under matrices (batch, 2, 3) or (batch, 3, 4)."""
    common_device(theta)
    size = integers((size,))
    axes = len(size) - 2
    if not theta.is_floating_point():
        raise ValueError(f"Expected theta to have floating point type, but got {theta.dtype}")
    if axes not in (2, 3):
        raise NotImplementedError(f"affine_grid only supports 4D and 5D sizes, but got size {list(size)}")
    if theta.shape[1:] != (axes, axes + 1) or min(size) < 1:
        raise ValueError(
            f"Expected matrices of shape Nx{axes}x{axes + 1} and a positive size, "
            f"but got {list(theta.shape)} and {list(size)}"
        )
    if len(theta) != size[0]:
        raise RuntimeError(f"affine_grid: {len(theta)} matrices do not match the batch of size {list(size)}")
    centres = theta.new_tensor(_pixel_centres(size[2:], _aligned(align_corners)))
    return (centres @ theta.mT).view(size[0], *size[2:], axes)
