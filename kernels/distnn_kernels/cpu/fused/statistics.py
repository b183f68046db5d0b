"""Variances, norms and log-sum-exp as reductions of terms that are never stored, with one pass for the gradient."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from distnn_kernels.cpu.mapping import copy, elementwise
from distnn_kernels.cpu.precision import NATIVE_FLOATS
from distnn_kernels.cpu.reduction import reduce, reduce_terms
from distnn_kernels.formula import Formula, where
from distnn_kernels.fusion import Fused


def _applies(x: np.ndarray) -> bool:
    return x.dtype in NATIVE_FLOATS and x.size > 0


def _mapped(formula: Formula, first: np.ndarray, *others: Any) -> np.ndarray:
    return elementwise(formula, first.dtype, (first, *others), first.dtype)


def _squared_distance(x: Any, centre: Any) -> Any:
    return (x - centre) * (x - centre)


def _root(x: Any) -> Any:
    return x.sqrt()


def _variance_slope(grad: Any, variance: Any, divisor: Any) -> Any:
    return 2 * grad / divisor


def _deviation_slope(grad: Any, variance: Any, divisor: Any) -> Any:
    return where(variance == 0, 0, grad / (variance.sqrt() * divisor))


def _centred_and_scaled(x: Any, centre: Any, slope: Any) -> Any:
    return (x - centre) * slope


def _with_share_of_mean(x: Any, centre: Any, slope: Any, grad: Any, share: Any) -> Any:
    return (x - centre) * slope + grad * share


class Spread:
    """The mean comes first, so that a large offset costs no digits."""

    reads: tuple[int | str, ...] = (0,)

    def forward(self, needs: Sequence[Any], /, *arguments: Any) -> tuple[Any, Any] | None:
        x, axes, keepdim, divisor, root, with_mean = arguments
        if not _applies(x):
            return None
        centre = reduce(x, "mean", axes)
        variance = reduce_terms(x, "sum", axes, _squared_distance, centre, divisor)
        results = [_mapped(_root, variance) if root else variance]
        if with_mean:
            results.append(copy(centre) if needs[0] else centre)  # users may change a result in place
        results = results if keepdim else [result.squeeze(axes) for result in results]
        return tuple(results) if with_mean else results[0], (x, centre, variance, divisor, root)

    def backward(self, gradient: Any, needs: Sequence[Any], kept: Any, /) -> Sequence[Any]:
        x, centre, variance, divisor, root = kept
        of_spread, of_mean = gradient if type(gradient) is list else (gradient, None)
        slope: Any = 0.0
        if of_spread is not None:
            slope = _mapped(
                _deviation_slope if root else _variance_slope, of_spread.reshape(centre.shape), variance, divisor
            )
        if of_mean is None:
            return (_mapped(_centred_and_scaled, x, centre, slope),)
        return (_mapped(_with_share_of_mean, x, centre, slope, of_mean.reshape(centre.shape), centre.size / x.size),)


def _size(x: Any, centre: Any) -> Any:
    return x.abs()


def _square(x: Any, centre: Any) -> Any:
    return x * x


def _over_length(grad: Any, square: Any) -> Any:
    return where(square == 0, 0, grad / square.sqrt())


def _scaled(x: Any, slope: Any) -> Any:
    return x * slope


def _signed(x: Any, grad: Any) -> Any:
    return where(x > 0, grad, where(x < 0, -grad, 0))


class VectorNorm:
    reads: tuple[int | str, ...] = (0,)

    def forward(self, needs: Sequence[Any], /, *arguments: Any) -> tuple[Any, Any] | None:
        x, order, axes, keepdim = arguments
        if not _applies(x) or not (order in (1, 2) or (order == math.inf and not needs[0])):
            return None
        folded = reduce_terms(x, "max" if order == math.inf else "sum", axes, _square if order == 2 else _size)
        result = _mapped(_root, folded) if order == 2 else folded
        return result if keepdim else result.squeeze(axes), (x, order, folded)

    def backward(self, gradient: Any, needs: Sequence[Any], kept: Any, /) -> Sequence[Any]:
        x, order, folded = kept
        gradient = gradient.reshape(folded.shape)
        if order == 1:
            return (_mapped(_signed, x, gradient),)
        return (_mapped(_scaled, x, _mapped(_over_length, gradient, folded)),)


def _finite_or_zero(top: Any) -> Any:
    return where(top.abs() == math.inf, 0, top)


def _shifted_power(x: Any, top: Any) -> Any:
    return (x - _finite_or_zero(top)).exp()


def _shifted_back(powers: Any, top: Any) -> Any:
    return powers.log() + _finite_or_zero(top)


def _weighted_share(x: Any, result: Any, grad: Any) -> Any:
    return grad * (x - result).exp()


class LogSumExp:
    reads: tuple[int | str, ...] = (0, "result")

    def forward(self, needs: Sequence[Any], /, *arguments: Any) -> tuple[Any, Any] | None:
        x, axes, keepdim = arguments
        if not _applies(x):
            return None
        top = reduce(x, "max", axes)
        result = _mapped(_shifted_back, reduce_terms(x, "sum", axes, _shifted_power, top), top)
        return result if keepdim else result.squeeze(axes), (x, result)

    def backward(self, gradient: Any, needs: Sequence[Any], kept: Any, /) -> Sequence[Any]:
        x, result = kept
        return (_mapped(_weighted_share, x, result, gradient.reshape(result.shape)),)


KERNELS: dict[str, Fused] = {"spread": Spread(), "vector_norm": VectorNorm(), "logsumexp": LogSumExp()}
