"""Random tensors. Numbers are drawn on the host, in the order and by the recipes that give PyTorch's."""

from collections.abc import Callable
from typing import Any

import numpy as np

from distnn.autograd.graph import record
from distnn.core import devices, dtypes
from distnn.core.binding import method
from distnn.core.random import Generator, default_generator
from distnn.core.size import broadcast
from distnn.core.tensor import Tensor, wrap
from distnn.ops.creation import empty, empty_like, finished, tensor
from distnn.ops.declaration import op
from distnn_kernels.cpu.shuffle import permutation
from distnn_kernels.cpu.twister import NORMAL_BLOCK, normal_from, normal_pairs_from, uniform_from
from distnn_kernels.layout import axis_order

_MANTISSA_BITS = {dtypes.float16: 11, dtypes.bfloat16: 8, dtypes.float32: 24, dtypes.float64: 53}
_SINGLE, _DOUBLE = dtypes.float32.numpy, dtypes.float64.numpy


def in_memory_order(like: Tensor, values: np.ndarray) -> np.ndarray:
    """A vector as an array of `like`'s shape, whose elements follow each other as `like`'s do in memory."""
    shape = like._array.shape
    if like.is_contiguous():
        return values.reshape(shape)
    order = axis_order(shape, [like.stride()])
    return values.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))


def fill_in_memory_order(target: Tensor, values: np.ndarray) -> Tensor:
    return target.copy_(wrap(in_memory_order(target, values)))


def _words_for(generator: Generator | None, count: int, precision: np.dtype) -> np.ndarray:
    return (generator or default_generator).words(count * precision.itemsize // 4)


def unit_uniform(generator: Generator | None, count: int, precision: np.dtype = _DOUBLE) -> np.ndarray:
    """Float32 or float64 numbers in [0, 1)."""
    return uniform_from(_words_for(generator, count, precision), precision, 0.0, 1.0)


def precision_of(target: Tensor, name: str) -> np.dtype:
    """The dtype in which numbers for a floating-point tensor are drawn."""
    if not target.is_floating_point():
        raise NotImplementedError(f"{name} is not implemented for {target.dtype}")
    return _DOUBLE if target._array.itemsize == 8 else _SINGLE


def _uniform(like: Tensor, generator: Generator | None, low: float = 0.0, high: float = 1.0) -> np.ndarray:
    precision, kind = precision_of(like, "uniform_"), like._array.dtype
    words = _words_for(generator, like._array.size, precision)
    if kind == precision:
        return uniform_from(words, precision, low, high)
    lowest, highest = kind.type(low), kind.type(high)
    values = uniform_from(words, precision, float(lowest), float(highest)).astype(kind)
    return np.where(values == highest, lowest, values)


@method()
def uniform_(
    self: Tensor, a: float = 0, b: float = 1, *, generator: Generator | None = None, **bounds: float
) -> Tensor:
    low, high = float(bounds.pop("from", a)), float(bounds.pop("to", b))
    if bounds:
        raise TypeError(f"uniform_() got unexpected keyword arguments {list(bounds)}")
    if not low <= high:
        raise RuntimeError(f"uniform_ expects to return a [from, to) range, but found from={low} > to={high}")
    if self.is_floating_point() and max(-low, high, high - low) > dtypes.LIMITS[self.dtype].max:
        raise RuntimeError(f"the range [{low}, {high}) is out of bounds for {self.dtype}")
    return fill_in_memory_order(self, _uniform(self, generator, low, high))


def normal_singles(generator: Generator | None, count: int) -> np.ndarray:
    """Float64 numbers, made in pairs. The generator keeps an odd one for the next call."""
    generator = generator or default_generator
    if not count:
        return np.empty(0)
    spare = generator.spare_normal
    values = normal_pairs_from(generator.words((count + (spare is None)) // 2 * 4))
    if spare is not None:
        values = np.concatenate(([spare], values))
    generator.spare_normal = float(values[-1]) if len(values) > count else None
    return values[:count]


def _normal(like: Tensor, generator: Generator | None, mean: float = 0.0, std: float = 1.0) -> np.ndarray:
    precision, count = precision_of(like, "normal_"), like._array.size
    if count < NORMAL_BLOCK or not like.is_contiguous():
        values = normal_singles(generator, count)
        return (values if (mean, std) == (0, 1) else values * std + mean).astype(precision)
    odd = count % NORMAL_BLOCK
    unused = odd if like._array.dtype != precision else 0  # half types draw nothing for the odd elements at first
    values = normal_from(_words_for(generator, count - unused, precision), precision, mean, std)
    if odd:
        values = np.resize(values, count) if unused else values
        values[-NORMAL_BLOCK:] = normal_from(_words_for(generator, NORMAL_BLOCK, precision), precision, mean, std)
    return values


@method()
def normal_(self: Tensor, mean: float = 0, std: float = 1, *, generator: Generator | None = None) -> Tensor:
    if not std >= 0:
        raise RuntimeError(f"normal expects std >= 0.0, but found std {std}")
    return fill_in_memory_order(self, _normal(self, generator, float(mean), float(std)))


def _integers(like: Tensor, generator: Generator | None, low: Any, to: Any) -> np.ndarray:
    dtype, count, generator = like.dtype, like._array.size, generator or default_generator
    if dtype.is_floating_point:
        most = 2 ** _MANTISSA_BITS[dtype]
    else:
        most = 1 if dtype is dtypes.bool_ else dtypes.LIMITS[dtype].max
    unbounded = low is None and to is None
    low, to = int(low or 0), most + 1 if to is None else int(to)
    if not low < to:
        raise RuntimeError(f"random_ expects 'from' to be less than 'to', but got from={low} >= to={to}")
    if not dtype.is_floating_point and (to - 1 > most or low < (-most - 1 if dtype.is_signed else 0)):
        raise RuntimeError(f"the range [{low}, {to}) is out of bounds for {dtype}")
    wide = dtype.itemsize == 8 if unbounded else to - low >= 2**28
    draws = generator.double_words(count) if wide else generator.words(count)
    if to - low < 2**64:
        draws -= draws // (to - low) * (to - low)  # NumPy divides by one number far faster than it takes remainders
    return np.add(draws, low, dtype=np.int64, casting="unsafe")


@method()
def random_(self: Tensor, *bounds: Any, generator: Generator | None = None, **named: Any) -> Tensor:
    """Integers: `random_(from, to)`, `random_(to)`, or of any size that the dtype holds exactly."""
    names = ("to",) if len(bounds) == 1 and "to" not in named else ("from", "to")
    given = dict(zip(names, bounds), **named)
    if len(bounds) + len(named) != len(given) or not given.keys() <= {"from", "to"}:
        raise TypeError(f"random_() takes `from` and `to`, but got {[*bounds, *named]}")
    return fill_in_memory_order(self, _integers(self, generator, given.get("from"), given.get("to")))


def _drawn(blank: Tensor, requires_grad: bool, draw: Callable[..., np.ndarray], *arguments: Any) -> Tensor:
    """A new tensor like `blank`, of `draw(blank, *arguments)`. The drawn array serves as it is, if it can."""
    values = wrap(in_memory_order(blank, draw(blank, *arguments)))
    fits = values._array.dtype == blank._array.dtype and blank._device is devices.CPU
    return finished(values if fits else blank.copy_(values), requires_grad)


@op(method=False)
def rand(*sizes: Any, generator: Generator | None = None, requires_grad: bool = False, **options: Any) -> Tensor:
    return _drawn(empty(*sizes, **options), requires_grad, _uniform, generator)


@op(method=False)
def randn(*sizes: Any, generator: Generator | None = None, requires_grad: bool = False, **options: Any) -> Tensor:
    return _drawn(empty(*sizes, **options), requires_grad, _normal, generator)


@op(method=False)
def rand_like(
    input: Tensor, *, generator: Generator | None = None, requires_grad: bool = False, **options: Any
) -> Tensor:
    return _drawn(empty_like(input, **options), requires_grad, _uniform, generator)


@op(method=False)
def randn_like(
    input: Tensor, *, generator: Generator | None = None, requires_grad: bool = False, **options: Any
) -> Tensor:
    return _drawn(empty_like(input, **options), requires_grad, _normal, generator)


@op(method=False)
def randint(
    low: Any = None,
    high: Any = None,
    size: Any = None,
    *,
    generator: Generator | None = None,
    dtype: Any = None,
    requires_grad: bool = False,
    **options: Any,
) -> Tensor:
    """`randint(high, size)` or `randint(low, high, size)`"""
    if size is None:
        high, size = None, high
    if not isinstance(size, tuple | list):
        raise TypeError(f"randint(): size must be a tuple of integers, not {size!r}")
    blank = empty(size, dtype=dtype or dtypes.int64, **options)
    return _drawn(blank, requires_grad, _integers, generator, *_range(low, high))


@op(method=False)
def randint_like(
    input: Tensor,
    low: Any = None,
    high: Any = None,
    *,
    generator: Generator | None = None,
    requires_grad: bool = False,
    **options: Any,
) -> Tensor:
    """`randint_like(input, high)` or `randint_like(input, low, high)`"""
    return _drawn(empty_like(input, **options), requires_grad, _integers, generator, *_range(low, high))


def _range(low: Any, high: Any) -> tuple[Any, Any]:
    if low is None and high is None:
        raise TypeError("random integers need an upper bound, `high`")
    return (0, low) if high is None else (low or 0, high)


@op(method=False)
def randperm(n: int, *, generator: Generator | None = None, dtype: Any = None, **options: Any) -> Tensor:
    if n < 0:
        raise RuntimeError(f"n must be non-negative, got {n}")
    order = permutation(int(n), (generator or default_generator).words(max(int(n) - 1, 0)))
    return tensor(order, dtype=dtype, **options)


def normal_backward(grad: Tensor, needs: Any) -> tuple[Tensor, Tensor]:
    """A sample does not pass gradients to its parameters."""
    return grad.new_zeros(grad.shape), grad.new_zeros(grad.shape)


@op(method=False)
def normal(
    mean: Any = 0.0,
    std: Any = 1.0,
    size: Any = None,
    *,
    generator: Generator | None = None,
    requires_grad: bool = False,
    **options: Any,
) -> Tensor:
    """`mean` and `std` are numbers, with a `size`; or one or both are tensors, which broadcast."""
    tensors = [x for x in (mean, std) if isinstance(x, Tensor)]
    if size is not None:
        return finished(normal_(empty(size, **options), mean, std, generator=generator), requires_grad)
    if not tensors or options or requires_grad:
        raise TypeError("normal() takes either a tensor as `mean` or `std`, or a `size` and a new tensor's options")
    result = tensors[0].new_empty(broadcast(x.shape for x in tensors))
    if not isinstance(std, Tensor):
        normal_(result, 0, std, generator=generator)
    elif (std >= 0).all():
        normal_(result, generator=generator).mul_(std.detach())
    else:
        raise RuntimeError(f"normal expects all elements of std >= 0.0, but found {std.min().item()}")
    return record(result.add_(mean.detach() if isinstance(mean, Tensor) else mean), normal_backward, (mean, std))
