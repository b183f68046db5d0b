"""Max pooling of bytes. It records no winners, and so can take a whole register of channels at a time."""

import functools
from math import prod

import numpy as np

from distnn_kernels.cpu.channels import channels_last, empty_channels_last
from distnn_kernels.cpu.jit import Longs, Pointer, Value, emitted, kernel
from distnn_kernels.cpu.jit.host import VECTOR_BYTES
from distnn_kernels.cpu.jit.values import Variable, loop
from distnn_kernels.formula import maximum, where
from distnn_kernels.windows import Spans

__all__ = ["max_pool_bytes"]


@emitted
def _pool_pixels(
    target: Pointer, image: Pointer, channels: Value, bounds: Pointer, sources: Pointer, pixels: Value
) -> None:
    # Masked bytes are slow. Instead the widest vector that fits is used, and the last one overlaps the one before.
    done = Variable(pixels * 0)
    for lanes in (VECTOR_BYTES >> halvings for halvings in range(VECTOR_BYTES.bit_length())):
        with loop(where(channels >= lanes, pixels, 0), done.get()) as pixel:
            first, last = bounds[pixel], bounds[pixel + 1]
            with loop(channels, 0, lanes) as wanted:
                channel = where(wanted < channels - lanes, wanted, channels - lanes)
                best = Variable(pixel.constant(np.iinfo(image.dtype).min, image.dtype, lanes))
                with loop(last, first) as tap:
                    best.set(maximum(best.get(), (image + (sources[tap] + channel)).load(lanes)))
                (target + (pixel * channels + channel)).store(best.get())
            done.set(pixel + 1)


@kernel
def _pool(
    start: int, stop: int, target: Pointer, x: Pointer, image_size: int, channels: int,
    bounds: Longs, sources: Longs, lines: int, pixels: int,
) -> None:  # fmt: skip
    """An item is one line of output, of so many `pixels`."""
    for item in range(start, stop):
        image, own_bounds = x + item // lines * image_size, bounds + item % lines * pixels
        _pool_pixels(target + item * pixels * channels, image, channels, own_bounds, sources, pixels)


@functools.lru_cache(64)
def _windows(spans: Spans, channels: int) -> tuple[np.ndarray, np.ndarray]:
    """(bounds, sources): output pixel `p` reads the pixels at the offsets `sources[bounds[p] : bounds[p + 1]]`."""
    sources, valid = np.zeros((1, 1), np.int64), np.ones((1, 1), bool)
    for table in spans.tables:
        starts, stops, steps = table.T[:, :, None]
        own = starts + steps * np.arange(-((starts - stops) // steps).min())
        shape = len(sources) * len(own), sources.shape[1] * own.shape[1]
        sources = (sources[:, None, :, None] + own[:, None]).reshape(shape)
        valid = (valid[:, None, :, None] & (own < stops)[:, None]).reshape(shape)
    return np.append(0, valid.sum(1).cumsum()), sources[valid] * channels


def max_pool_bytes(x: np.ndarray, spans: Spans) -> np.ndarray:
    """Each window's maximum, for uint8 or int8 of shape (batch, channels, *space)."""
    target = empty_channels_last((*x.shape[:2], *spans.counts), x.dtype)
    if target.size:
        channels, lines = x.shape[1], prod(spans.counts[:-1])
        geometry = x.size // len(x), channels, *_windows(spans, channels), lines, spans.counts[-1]
        _pool[x.dtype](len(x) * lines, x.size // 8, target, channels_last(x), *geometry)
    return target
