"""Random tensors. Numbers are drawn on the host, in the order and by the recipes that give PyTorch's."""

import math
from typing import Any

import numpy as np

from distnn.core import dtypes
from distnn.core.binding import method
from distnn.core.random import Generator, default_generator
from distnn.core.tensor import Tensor, wrap
from distnn.ops.creation import empty, empty_like, filling, tensor
from distnn.ops.declaration import op
from distnn_kernels.cpu.shuffle import permutation
from distnn_kernels.layout import axis_order

_BLOCK = 16  # PyTorch turns uniform numbers into normal ones this many at a time
_MANTISSA_BITS = {dtypes.float16: 11, dtypes.bfloat16: 8, dtypes.float32: 24, dtypes.float64: 53}


def fill_in_memory_order(target: Tensor, values: np.ndarray) -> Tensor:
    order = range(target.ndim) if target.is_contiguous() else axis_order(target.shape, [target.stride()])
    arranged = values.reshape([target.shape[axis] for axis in order]).transpose(np.argsort(order))
    return target.copy_(wrap(arranged))


def unit_uniform(generator: Generator | None, count: int, dtype: dtypes.dtype) -> np.ndarray:
    """Numbers in [0, 1) with the dtype's precision, as float32 or float64."""
    generator, bits = generator or default_generator, _MANTISSA_BITS[dtype]
    if dtype is dtypes.float64:
        return (generator.double_words(count) & (2**bits - 1)) * 2.0**-bits
    return (generator.words(count) & (2**bits - 1)).astype(np.float32) * np.float32(2.0**-bits)


def _floating(target: Tensor, name: str) -> dtypes.dtype:
    if not target.is_floating_point():
        raise NotImplementedError(f"{name} is not implemented for {target.dtype}")
    return target.dtype


@method()
def uniform_(
    self: Tensor, a: float = 0, b: float = 1, *, generator: Generator | None = None, **bounds: float
) -> Tensor:
    dtype, low, high = _floating(self, "uniform_"), float(bounds.pop("from", a)), float(bounds.pop("to", b))
    if bounds:
        raise TypeError(f"uniform_() got unexpected keyword arguments {list(bounds)}")
    if not low <= high:
        raise RuntimeError(f"uniform_ expects to return a [from, to) range, but found from={low} > to={high}")
    unit = unit_uniform(generator, self.numel(), dtypes.float64 if dtype is dtypes.float64 else dtypes.float32)
    low, high = (dtype.numpy.type(bound).astype(unit.dtype) for bound in (low, high))
    values = (unit.astype(np.float64) * (high - low) + low).astype(dtype.numpy)
    return fill_in_memory_order(self, np.where(values == high, dtype.numpy.type(low), values))


def _normal_blocks(unit: np.ndarray) -> np.ndarray:
    """Box and Muller's transform, pairing the halves of each block."""
    first, second = unit.reshape(-1, 2, _BLOCK // 2).transpose(1, 0, 2)
    radius, angle = np.sqrt(-2 * np.log(1 - first)), 2 * math.pi * second
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1).ravel()


def _normal_singles(generator: Generator, count: int) -> np.ndarray:
    spare = [] if generator.spare_normal is None or not count else [generator.spare_normal]
    turn, distance = unit_uniform(generator, (count - len(spare) + 1) // 2 * 2, dtypes.float64).reshape(-1, 2).T
    radius, angle = np.sqrt(-2 * np.log1p(-distance)), 2 * math.pi * turn
    values = np.concatenate([spare, np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1).ravel()])
    if count:
        generator.spare_normal = float(values[-1]) if len(values) > count else None
    return values[:count]


@method()
def normal_(self: Tensor, mean: float = 0, std: float = 1, *, generator: Generator | None = None) -> Tensor:
    dtype, count, generator = _floating(self, "normal_"), self.numel(), generator or default_generator
    if not std >= 0:
        raise RuntimeError(f"normal expects std >= 0.0, but found std {std}")
    if count < _BLOCK or not self.is_contiguous():
        values = _normal_singles(generator, count)
    else:
        dtype = dtypes.float64 if dtype is dtypes.float64 else dtypes.float32
        values = unit_uniform(generator, count, dtype)
        whole = count - count % _BLOCK
        values[:whole] = _normal_blocks(values[:whole])
        if whole < count:
            values[-_BLOCK:] = _normal_blocks(unit_uniform(generator, _BLOCK, dtype))
    return fill_in_memory_order(self, values * float(std) + float(mean))


@method()
def random_(
    self: Tensor, low: int | None = None, to: int | None = None, *, generator: Generator | None = None
) -> Tensor:
    """Integers in [low, to), or in [0, low), or of any size that the dtype holds exactly."""
    dtype, generator = self.dtype, generator or default_generator
    most = (
        1
        if dtype is dtypes.bool_
        else 2 ** _MANTISSA_BITS[dtype]
        if dtype.is_floating_point
        else dtypes.LIMITS[dtype].max
    )
    unbounded = low is None and to is None
    low, to = (0, most + 1) if unbounded else (0, low) if to is None else (low or 0, to)
    low, to = int(low), int(to)  # type: ignore[arg-type]
    if not low < to:
        raise RuntimeError(f"random_ expects 'from' to be less than 'to', but got from={low} >= to={to}")
    if not dtype.is_floating_point and (to - 1 > most or low < (-most - 1 if dtype.is_signed else 0)):
        raise RuntimeError(f"the range [{low}, {to}) is out of bounds for {dtype}")
    wide = dtype.itemsize == 8 if unbounded else to - low >= 2**28
    draws = generator.double_words(self.numel()) if wide else generator.words(self.numel()).astype(np.uint64)
    return fill_in_memory_order(self, (draws % np.uint64(to - low)).astype(np.int64) + low)


@method()
def bernoulli_(self: Tensor, p: Any = 0.5, *, generator: Generator | None = None) -> Tensor:
    chances = tensor(p).expand(self.shape).numpy(force=True)
    return self.copy_(wrap(unit_uniform(generator, self.numel(), dtypes.float32).reshape(self.shape) < chances))


@op(method=False)
def rand(*sizes: Any, generator: Generator | None = None, **options: Any) -> Tensor:
    return filling(empty, lambda blank: uniform_(blank, generator=generator))(*sizes, **options)


@op(method=False)
def randn(*sizes: Any, generator: Generator | None = None, **options: Any) -> Tensor:
    return filling(empty, lambda blank: normal_(blank, generator=generator))(*sizes, **options)


@op(method=False)
def rand_like(input: Tensor, *, generator: Generator | None = None, **options: Any) -> Tensor:
    return filling(empty_like, lambda blank: uniform_(blank, generator=generator))(input, **options)


@op(method=False)
def randn_like(input: Tensor, *, generator: Generator | None = None, **options: Any) -> Tensor:
    return filling(empty_like, lambda blank: normal_(blank, generator=generator))(input, **options)


@op(method=False)
def randint(
    low: Any = None,
    high: Any = None,
    size: Any = None,
    *,
    generator: Generator | None = None,
    dtype: Any = None,
    **options: Any,
) -> Tensor:
    """`randint(high, size)` or `randint(low, high, size)`"""
    if size is None:
        high, size = None, high
    return filling(empty, lambda blank: random_(blank, low, high, generator=generator))(
        size, dtype=dtype or dtypes.int64, **options
    )


@op(method=False)
def randperm(n: int, *, generator: Generator | None = None, dtype: Any = None, **options: Any) -> Tensor:
    if n < 0:
        raise RuntimeError(f"n must be non-negative, got {n}")
    order = permutation(int(n), (generator or default_generator).words(max(int(n) - 1, 0)))
    return tensor(order, dtype=dtype, **options)
