"""Limit the size of gradients. `foreach` chooses among PyTorch's implementations, and changes no result."""

import functools
import math
import types
import warnings
from collections.abc import Iterable
from typing import Any

from distnn.autograd import no_grad
from distnn.core import dtypes
from distnn.core.tensor import Tensor
from distnn.ops import namespace as ops
from distnn.ops.tensor_lists import scale_each, sum_of_squares, update_each
from distnn_kernels.formula import maximum, minimum

Tensors = Tensor | Iterable[Tensor]


def _listed(tensors: Tensors) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _gradients(parameters: Tensors) -> list[Tensor]:
    listed = _listed(parameters)
    if not listed and isinstance(parameters, types.GeneratorType):
        warnings.warn("`parameters` is an empty generator, so no gradient is clipped", stacklevel=3)
    return [parameter._grad for parameter in listed if parameter._grad is not None]


@no_grad()
def _any_norm(tensors: list[Tensor], order: float) -> float:
    norms = [ops.norm(tensor.flatten(), order).item() for tensor in tensors]
    return ops.norm(ops.tensor(norms, dtype=dtypes.float64), order).item()


def get_total_norm(
    tensors: Tensors, norm_type: float | str = 2.0, error_if_nonfinite: bool = False, foreach: bool | None = None
) -> Tensor:
    """The norm of all the tensors' elements, as if they were one vector."""
    tensors, order = _listed(tensors), float(norm_type)
    if not tensors:
        return ops.tensor(0.0)
    dtype = functools.reduce(dtypes.promote_types, map(dtypes.BY_NUMPY.__getitem__, {x._array.dtype for x in tensors}))
    if not dtype.is_floating_point:
        raise RuntimeError(f"a norm needs floating point tensors, but got {dtype}")
    norm = math.sqrt(sum_of_squares(tensors)) if order == 2 else _any_norm(tensors, order)
    if error_if_nonfinite and not math.isfinite(norm):
        raise RuntimeError(
            f"the gradients' total norm of order {order} is non-finite ({norm}), so it cannot be clipped"
        )
    return ops.full((), norm, dtype=dtype, device=tensors[0]._device)


def _clip(grads: list[Tensor], max_norm: float, total_norm: Tensor) -> None:
    factor = float(max_norm) / (float(total_norm) + 1e-6)
    if not factor >= 1:  # a NaN norm spreads to every gradient, as in PyTorch
        scale_each(grads, factor)


def clip_grads_with_norm_(
    parameters: Tensors, max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    """Scale the gradients by `max_norm / total_norm`, if that is below one."""
    _clip(_gradients(parameters), max_norm, total_norm)


def clip_grad_norm_(
    parameters: Tensors,
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients so that their total norm is at most `max_norm`. Returns the norm that they had."""
    grads = _gradients(parameters)
    total_norm = get_total_norm(grads, norm_type, error_if_nonfinite)
    _clip(grads, max_norm, total_norm)
    return total_norm


def _clamped(limit: Any, grad: Any) -> Any:
    return minimum(maximum(grad, -limit), limit)


def clip_grad_value_(parameters: Tensors, clip_value: float, foreach: bool | None = None) -> None:
    """Clamp each element of the gradients to [-clip_value, clip_value]."""
    update_each(_clamped, [_gradients(parameters)], numbers=[clip_value])


clip_grad_norm = clip_grad_norm_  # the older spelling
