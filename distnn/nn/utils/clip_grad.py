"""Limit the size of gradients. `foreach` chooses among PyTorch's implementations, and changes no result."""

import functools
import math
import types
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from distnn.autograd import no_grad
from distnn.core import dtypes
from distnn.core.placement import is_spread, over_ranks
from distnn.core.tensor import Tensor
from distnn.ops import namespace as ops
from distnn.ops.tensor_lists import gradients_of, scale_each, sum_of_squares, update_each
from distnn_kernels.formula import maximum, minimum

Tensors = Tensor | Iterable[Tensor]
_EXTREMES = {math.inf: "max", -math.inf: "min"}


def _listed(tensors: Tensors) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _measure(tensors: list[Tensor], order: float) -> float:
    """The sum of the elements' sizes to this power; for an infinite order, the largest or smallest size."""
    if order == 2:
        return sum_of_squares(tensors)
    with no_grad():
        norms = np.array([ops.norm(tensor.flatten(), order).item() for tensor in tensors if tensor.numel()])
    if order in _EXTREMES:
        return float(norms.max(initial=0) if order > 0 else norms.min(initial=math.inf))
    return float(np.sum(norms**order if order else norms != 0))


def _norm(measure: float, order: float, tensors: list[Tensor], error_if_nonfinite: bool) -> Tensor:
    """The norm that a `_measure` stands for, of the tensors' dtype."""
    norm = measure if order == 0 or order in _EXTREMES else measure ** (1 / order)
    if error_if_nonfinite and not math.isfinite(norm):
        raise RuntimeError(
            f"the gradients' total norm of order {order} is non-finite ({norm}), so it cannot be clipped"
        )
    if not tensors:
        return ops.tensor(float(norm))
    dtype = functools.reduce(dtypes.promote_types, map(dtypes.BY_NUMPY.__getitem__, {x._array.dtype for x in tensors}))
    if not dtype.is_floating_point:
        raise RuntimeError(f"a norm needs floating point tensors, but got {dtype}")
    return ops.tensor(norm, dtype=dtype, device=tensors[0]._device)


def get_total_norm(
    tensors: Tensors, norm_type: float | str = 2.0, error_if_nonfinite: bool = False, foreach: bool | None = None
) -> Tensor:
    """The norm of all the tensors' elements, as if they were one vector."""
    tensors, order = _listed(tensors), float(norm_type)
    return _norm(_measure(tensors, order), order, tensors, error_if_nonfinite) if tensors else ops.tensor(0.0)


def clip_grads_with_norm_(
    parameters: Tensors, max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    """Scale the gradients by `max_norm / total_norm`, if that is below one."""
    factor = float(max_norm) / (float(total_norm) + 1e-6)
    if not factor >= 1:  # a NaN norm spreads to every gradient, as in PyTorch
        scale_each(gradients_of(_listed(parameters)), factor)


def clip_grad_norm_(
    parameters: Tensors,
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients so that their total norm is at most `max_norm`. Returns the norm that they had.

    For a model that is spread over ranks, this is the whole model's norm, and every rank must call it.
    """
    params, order = _listed(parameters), float(norm_type)
    if not params and isinstance(parameters, types.GeneratorType):
        warnings.warn("`parameters` is an empty generator, so no gradient is clipped", stacklevel=2)
    if is_spread(params):
        measure = over_ranks(params, lambda part: _measure(gradients_of(part), order), _EXTREMES.get(order, "sum"))
        total_norm = _norm(measure, order, params, error_if_nonfinite)
    else:
        total_norm = get_total_norm(gradients_of(params), order, error_if_nonfinite)
    clip_grads_with_norm_(params, max_norm, total_norm)
    return total_norm


def _clamped(limit: Any, grad: Any) -> Any:
    return minimum(maximum(grad, -limit), limit)


def clip_grad_value_(parameters: Tensors, clip_value: float, foreach: bool | None = None) -> None:
    """Clamp each element of the gradients to [-clip_value, clip_value]."""
    update_each(_clamped, [gradients_of(_listed(parameters))], numbers=[clip_value])


clip_grad_norm = clip_grad_norm_  # the older spelling
