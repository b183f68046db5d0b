"""Convolution in any number of dimensions, and its two gradients. Images come out channels-last."""

from math import gcd, prod

import numpy as np

from distnn_kernels.cpu.channels import channels_last, empty_channels_last
from distnn_kernels.cpu.convolution_plan import plan_pixels, plan_taps
from distnn_kernels.cpu.jit import Longs, Pointer, kernel
from distnn_kernels.cpu.jit.simd import clear, item_size, null
from distnn_kernels.cpu.jit.threads import get_num_threads
from distnn_kernels.cpu.mapping import contiguous, copy, copy_into
from distnn_kernels.cpu.memory import empty, zeros
from distnn_kernels.cpu.precision import widened
from distnn_kernels.cpu.reduction import reduce
from distnn_kernels.cpu.tile import multiply_cycles, multiply_panel, panel_width
from distnn_kernels.layout import ceil_div
from distnn_kernels.windows import Window

__all__ = ["convolve", "convolve_transposed", "correlate"]

_PASS_BYTES = 256 << 10  # of weights, swept over all rows before the next ones
_FEW_CHANNELS = 16  # a tap with fewer cannot fill tiles alone

Windows = tuple[Window, ...]


@kernel
def _sweep_pixels(
    start: int, stop: int, target: Pointer, source: Pointer, weights: Pointer, bias: Pointer,
    slabs: Longs, regions: Longs, pairs: Longs, slab_count: int, images: int, batch: int,
    source_image: int, target_image: int, groups: int, channels: int, filters: int, width: int, panel_size: int,
) -> None:  # fmt: skip
    """An item is one panel of filters of one group, over one slab of one chunk. Channels and filters are a group's."""
    panels = (filters + width - 1) // width
    for item in range(start, stop):
        place, packed = divmod(item, groups * panels)
        group, panel = divmod(packed, panels)
        chunk, slab_index = divmod(place, slab_count)
        slab, image, column = slabs + 4 * slab_index, chunk * images, group * filters + panel * width
        a = source + (image * source_image + slab[0] + group * channels)
        c = target + (image * target_image + slab[1] + column)
        for index in range(slab[2], slab[3]):
            region = regions + 5 * index
            rows, blocks, depth = region[1] * min(images, batch - image), region[3], region[4]
            step = max(1, _PASS_BYTES // max(1, depth * width * item_size(c)))
            for block in range(0, max(blocks, 1), step):
                multiply_panel(
                    c, min(width, filters - panel * width), a, 1, weights + packed * panel_size, width,
                    pairs + 2 * region[0], rows, pairs + 2 * (region[2] + block), min(step, blocks - block), depth,
                    bias + column if bias and block == 0 else null(bias), block > 0,
                )  # fmt: skip


@kernel
def _sweep_taps(
    start: int, stop: int, sums: Pointer, source: Pointer, gradient: Pointer,
    slabs: Longs, regions: Longs, pairs: Longs, slab_count: int, images: int, batch: int,
    source_image: int, pixel_step: int, pixels: int, groups: int, channels: int, filters: int, width: int,
    taps: int, shares: int,
) -> None:  # fmt: skip
    """An item is one panel of filters of one group, summed over one share of the slabs into that share's `sums`."""
    panels, places = (filters + width - 1) // width, (batch + images - 1) // images * slab_count
    for item in range(start, stop):
        share, packed = divmod(item, groups * panels)
        group, panel = divmod(packed, panels)
        columns = min(width, filters - panel * width)
        c = sums + ((share * taps * channels * groups + group) * filters + panel * width)
        for row in range(taps * channels):
            clear(c + row * groups * filters, columns)
        for place in range(places * share // shares, places * (share + 1) // shares):
            chunk, slab_index = divmod(place, slab_count)
            slab, image = slabs + 4 * slab_index, chunk * images
            a = source + (image * source_image + slab[0] + group * channels)
            b = gradient + ((packed * batch + image) * pixels * width + slab[1])
            for index in range(slab[2], slab[3]):
                region = regions + 5 * index
                multiply_panel(
                    c, columns, a, pixel_step, b, width, pairs + 2 * region[0], region[1],
                    pairs + 2 * region[2], region[3] * min(images, batch - image), region[4], null(c), True,
                )  # fmt: skip


def _pack_panels(matrices: np.ndarray, width: int) -> np.ndarray:
    """(groups, ..., columns) as a contiguous (groups, panels, ..., width), padded with zeros."""
    groups, *middle, columns = matrices.shape
    if columns == width:
        return contiguous(matrices)
    whole, spare = divmod(columns, width)
    packed = empty((groups, ceil_div(columns, width), *middle, width), matrices.dtype)
    if whole:
        panels = matrices[..., : whole * width].reshape(groups, *middle, whole, width)
        copy_into(packed[:, :whole], np.moveaxis(panels, -2, 1))
    if spare:
        copy_into(packed[:, whole], 0)
        copy_into(packed[:, whole, ..., :spare], matrices[..., whole * width :])
    return packed


def _apply_filters(
    source: np.ndarray, matrices: np.ndarray, bias: np.ndarray | None, windows: Windows, transposed: bool
) -> np.ndarray:
    """`matrices` is (groups, taps, channels, filters)."""
    (groups, taps, channels, filters), batch, dtype = matrices.shape, len(source), source.dtype
    space = [window.inputs if transposed else window.outputs for window in windows]
    target = empty_channels_last((batch, groups * filters, *space), dtype)
    if target.size:
        width = panel_width(filters, dtype)
        images, slabs, regions, pairs = plan_pixels(
            windows, transposed, batch, groups * channels, groups * filters, groups, width, dtype.itemsize
        )
        panels = groups * ceil_div(filters, width)
        _sweep_pixels[dtype](
            ceil_div(batch, images) * len(slabs) * panels,
            multiply_cycles(batch * prod(space) * taps * channels * panels * width, dtype),
            target, channels_last(source), _pack_panels(matrices, width), bias, slabs, regions, pairs, len(slabs),
            images, batch, source.size // batch, target.size // batch, groups, channels, filters, width,
            taps * channels * width,
        )  # fmt: skip
    return target


def _by_group(weight: np.ndarray, groups: int) -> np.ndarray:
    """(groups, filters, channels, taps)"""
    return weight.reshape(groups, len(weight) // groups, weight.shape[1], prod(weight.shape[2:]))


@widened
def convolve(x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None, windows: Windows, groups: int) -> np.ndarray:
    matrices = _by_group(weight, groups).transpose(0, 3, 2, 1)
    return _apply_filters(x, matrices, None if bias is None else contiguous(bias), windows, False)


@widened
def convolve_transposed(
    x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None, windows: Windows, groups: int
) -> np.ndarray:
    """The gradient of `convolve` for its input, where `x` is that of its output."""
    matrices = _by_group(weight, groups)[..., ::-1].transpose(0, 3, 1, 2)
    return _apply_filters(x, matrices, None if bias is None else contiguous(bias), windows, True)


def _padded(x: np.ndarray, windows: Windows) -> tuple[np.ndarray, Windows]:
    reaches = [(window.outputs - 1) * window.stride + (window.taps - 1) * window.dilation + 1 for window in windows]
    space = [max(reach, window.padding + window.inputs) for reach, window in zip(reaches, windows)]
    padded = empty_channels_last((*x.shape[:2], *space), x.dtype)
    copy_into(padded, 0)
    inside = [slice(window.padding, window.padding + window.inputs) for window in windows]
    copy_into(padded[:, :, *inside], x)
    return padded, tuple(window._replace(inputs=size, padding=0) for window, size in zip(windows, space))


@widened
def correlate(x: np.ndarray, gradient: np.ndarray, windows: Windows, groups: int) -> np.ndarray:
    """The gradient of `convolve` for its weight."""
    batch, dtype = len(x), x.dtype
    channels, filters = x.shape[1] // groups, gradient.shape[1] // groups
    shape = (groups * filters, channels, *[window.taps for window in windows])
    if not (x.size and gradient.size):
        return zeros(shape, dtype)
    if channels < _FEW_CHANNELS and any(window.padding for window in windows):
        x, windows = _padded(x, windows)
    width, taps, pixels = panel_width(filters, dtype), prod(shape[2:]), prod(gradient.shape[2:])
    images, slabs, regions, pairs = plan_taps(
        windows, batch, groups * channels, groups * filters, groups, width, dtype.itemsize
    )
    matrices = np.moveaxis(gradient.reshape(batch, groups, filters, *gradient.shape[2:]), (1, 2), (0, -1))
    panels, threads = groups * ceil_div(filters, width), get_num_threads()
    shares = min(ceil_div(batch, images) * len(slabs), 1 if panels >= 4 * threads else threads // gcd(threads, panels))
    sums = empty((shares, taps, channels, groups * filters), dtype)
    _sweep_taps[dtype](
        shares * panels, multiply_cycles(batch * pixels * taps * channels * panels * width, dtype),
        sums, channels_last(x), _pack_panels(matrices, width), slabs, regions, pairs, len(slabs), images, batch,
        x.size // batch, windows[-1].stride * groups * channels, pixels, groups, channels, filters, width, taps, shares,
    )  # fmt: skip
    return copy((reduce(sums, "sum", (0,)) if shares > 1 else sums)[0].T).reshape(shape)
