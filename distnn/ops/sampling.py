"""Samples from distributions other than the uniform and the normal one."""

import math
from typing import Any

import numpy as np

from distnn.autograd.graph import record
from distnn.core import dtypes
from distnn.core.binding import method
from distnn.core.random import Generator, default_generator
from distnn.core.tensor import Tensor, wrap
from distnn.ops.declaration import op
from distnn.ops.random import fill_in_memory_order, in_memory_order, normal_singles, precision_of, unit_uniform
from distnn.ops.searching import searchsorted


def _on_host(tensor: Tensor, precision: np.dtype) -> np.ndarray:
    return tensor._device.kernels.to_host(tensor._array).astype(precision, copy=False)


def sample_backward(grad: Tensor, needs: Any) -> tuple[Tensor]:
    return (grad.new_zeros(grad.shape),)


@method()
def bernoulli_(self: Tensor, p: Any = 0.5, *, generator: Generator | None = None) -> Tensor:
    """Ones with probability `p`, a number or a tensor that broadcasts, and otherwise zeros."""
    if isinstance(p, Tensor):
        chances = _on_host(p.expand(self.shape), precision_of(p, "bernoulli"))
    else:
        chances = np.asarray(p, np.float64)
    if chances.size and not 0 <= chances.min() <= chances.max() <= 1:
        raise RuntimeError(
            f"bernoulli expects p to be in [0, 1], but got values from {chances.min()} to {chances.max()}"
        )
    unit = in_memory_order(self, unit_uniform(generator, self.numel(), chances.dtype))
    return self.copy_(wrap(np.asarray(unit < chances)))


@op()
def bernoulli(input: Tensor, p: float | None = None, *, generator: Generator | None = None) -> Tensor:
    result = bernoulli_(input.new_empty(input.shape), input if p is None else p, generator=generator)
    return record(result, sample_backward, (input,))


def _check_positive(name: str, parameter: str, value: float) -> None:
    if not value > 0:
        raise RuntimeError(f"{name} expects {parameter} > 0.0, but found {parameter}={value}")


def _exponentials(generator: Generator | None, count: int) -> np.ndarray:
    values = unit_uniform(generator, count)
    np.log1p(np.negative(values, out=values), out=values)
    return np.negative(values, out=values)


@method()
def exponential_(self: Tensor, lambd: float = 1, *, generator: Generator | None = None) -> Tensor:
    precision_of(self, "exponential_")
    _check_positive("exponential_", "lambd", lambd)
    return fill_in_memory_order(self, _exponentials(generator, self.numel()) / float(lambd))


@method()
def cauchy_(self: Tensor, median: float = 0, sigma: float = 1, *, generator: Generator | None = None) -> Tensor:
    precision_of(self, "cauchy_")
    _check_positive("cauchy_", "sigma", sigma)
    return fill_in_memory_order(self, median + sigma * np.tan(math.pi * (unit_uniform(generator, self.numel()) - 0.5)))


@method()
def log_normal_(self: Tensor, mean: float = 1, std: float = 2, *, generator: Generator | None = None) -> Tensor:
    precision_of(self, "log_normal_")
    _check_positive("log_normal_", "std", std)
    return fill_in_memory_order(self, np.exp(normal_singles(generator, self.numel()) * std + mean))


@method()
def geometric_(self: Tensor, p: float, *, generator: Generator | None = None) -> Tensor:
    """How many trials it takes until one succeeds."""
    if not 0 < p < 1:
        raise RuntimeError(f"geometric_ expects p to be in (0, 1), but got p={p}")
    return fill_in_memory_order(self, np.ceil(np.log(unit_uniform(generator, self.numel())) / math.log1p(-p)))


@op(method=False)
def poisson(input: Tensor, generator: Generator | None = None) -> Tensor:
    """Counts with the input's rates. They follow the seed, but are not PyTorch's numbers."""
    precision_of(input, "poisson")
    rates = _on_host(input, dtypes.float64.numpy)
    if not (rates >= 0).all():
        raise RuntimeError(f"invalid Poisson rate {rates.min()}, expected rate to be non-negative")
    counts = np.random.default_rng((generator or default_generator).words(4)).poisson(rates)
    return record(input.new_tensor(counts), sample_backward, (input,))


def _checked_weights(input: Tensor, num_samples: int, replacement: bool) -> np.ndarray:
    """(distributions, categories)"""
    if input.ndim not in (1, 2) or not input.is_floating_point():
        raise RuntimeError(
            f"multinomial takes a floating-point vector or matrix, not {input.dtype} {list(input.shape)}"
        )
    if num_samples <= 0 or (not replacement and num_samples > input.shape[-1]):
        way = "with" if replacement else "without"
        raise RuntimeError(f"cannot draw {num_samples} samples from {input.shape[-1]} categories {way} replacement")
    weights = np.atleast_2d(_on_host(input, precision_of(input, "multinomial")))
    largest = weights.max(1, initial=0)
    if not (weights.min(initial=0) >= 0 and largest.max(initial=0) < math.inf):
        raise RuntimeError("probability tensor contains either `inf`, `nan` or element < 0")
    if not largest.all():
        raise RuntimeError(f"invalid multinomial distribution (sum of probabilities <= 0) in row {largest.argmin()}")
    return weights


@op()
def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Indices drawn in proportion to the weights of a vector, or of each row of a matrix."""
    weights = _checked_weights(input, num_samples, replacement)
    if replacement and num_samples > 1:
        sums = np.cumsum(weights, 1)
        draws = unit_uniform(generator, len(sums) * num_samples).reshape(len(sums), num_samples)
        result = searchsorted(wrap((sums / sums[:, -1:]).astype(draws.dtype)), wrap(draws))
    else:  # a race: each category arrives after an exponential time, at a rate that is its weight
        times = _exponentials(generator, weights.size).astype(weights.dtype, copy=False).reshape(weights.shape)
        speeds = wrap(np.divide(weights, times, out=times))
        result = speeds.argmax(1, keepdim=True) if num_samples == 1 else speeds.topk(num_samples).indices
    return (result if input.ndim == 2 else result[0]).to(input._device)
