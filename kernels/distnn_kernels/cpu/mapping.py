"""Run elementwise formulas, copies among them, over strided and broadcast arrays."""

import functools
import re
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from distnn_kernels.cpu.formula_loop import block_loop
from distnn_kernels.cpu.jit.values import FLOAT64, INT64
from distnn_kernels.cpu.layout_key import layouts
from distnn_kernels.cpu.memory import empty
from distnn_kernels.cpu.transpose import transposing_loop
from distnn_kernels.cpu.walk import Axis, merge_axes, plan_walk, walker
from distnn_kernels.formula import Bits, Formula, Position, describe, identity
from distnn_kernels.layout import axis_order, broadcast_strides, dense_strides

__all__ = ["contiguous", "copy", "copy_into", "elementwise", "elementwise_into"]

_MAX_PLANS = 8192
_WORTH_TRANSPOSING = 256  # elements

ndarray = np.ndarray


class _Plan(NamedTuple):
    run: Callable[..., None]
    blocks: int
    cycles: int
    table: np.ndarray
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # of a new result; None when it is contiguous
    prepare: Callable[[Sequence[Any]], Sequence[Any]] | None


_plans: dict[tuple[Any, ...], tuple[Any, ...]] = {}  # plain tuples unpack faster than named ones


def elementwise(formula: Formula, dtype: np.dtype, inputs: Sequence[Any], result_dtype: np.dtype) -> np.ndarray:
    """`formula(*inputs)`, computed in `dtype`, laid out like the inputs.

    Inputs are arrays of any dtype, Python numbers, `Bits` or a `Position`. Raises ValueError if they do not broadcast.
    """
    key = formula, dtype, result_dtype, layouts.key(tuple(inputs))
    run, blocks, cycles, table, shape, strides, prepare = _plans.get(key) or _remember(
        key, _plan_new(formula, dtype, inputs, result_dtype)
    )
    result = empty(shape, result_dtype, strides)
    run(blocks, cycles, table, (result, *(prepare(inputs) if prepare else inputs)))
    return result


def elementwise_into(formula: Formula, dtype: np.dtype, inputs: Sequence[Any], results: Sequence[np.ndarray]) -> None:
    """Write a formula's results. A result may be one of the inputs, but must not partly overlap any."""
    operands = (*results, *inputs)
    key = formula, dtype, len(results), layouts.key(operands)
    run, blocks, cycles, table, _, _, prepare = _plans.get(key) or _remember(
        key, _plan_into(formula, dtype, inputs, results)
    )
    run(blocks, cycles, table, (*results, *prepare(inputs)) if prepare else operands)


def copy_into(target: np.ndarray, source: Any) -> None:
    """Assign an array or a number, broadcasting and converting it."""
    dtype = source.dtype if type(source) is ndarray else FLOAT64 if type(source) is float else INT64
    elementwise_into(identity, dtype, (source,), (target,))


def copy(source: np.ndarray, dtype: np.dtype | None = None, strides: Sequence[int] | None = None) -> np.ndarray:
    """A contiguous copy, or one with the given dense strides."""
    target = empty(source.shape, dtype or source.dtype, strides)
    copy_into(target, source)
    return target


def contiguous(array: np.ndarray) -> np.ndarray:
    return array if array.flags.c_contiguous else copy(array)


def _remember(key: tuple[Any, ...], plan: _Plan) -> tuple[Any, ...]:
    if len(_plans) >= _MAX_PLANS:
        _plans.clear()
    _plans[key] = tuple(plan)
    return plan


def _plan_new(formula: Formula, dtype: np.dtype, inputs: Sequence[Any], result_dtype: np.dtype) -> _Plan:
    arrays = [x for x in inputs if type(x) is ndarray]
    shape = np.broadcast_shapes(*[array.shape for array in arrays])
    order = axis_order(shape, [broadcast_strides(array, shape) for array in arrays])
    strides = dense_strides(shape, order, result_dtype.itemsize)
    plan = _plan(formula, dtype, inputs, shape, (result_dtype,), [strides])
    return plan if order == sorted(order) else plan._replace(strides=strides)


def _plan_into(formula: Formula, dtype: np.dtype, inputs: Sequence[Any], results: Sequence[np.ndarray]) -> _Plan:
    shape = results[0].shape
    shapes = [x.shape for x in inputs if type(x) is ndarray]
    if np.broadcast_shapes(shape, *shapes) != shape or any(result.shape != shape for result in results):
        raise ValueError(f"cannot write operands of shapes {shapes} into {[result.shape for result in results]}")
    dtypes = tuple(result.dtype for result in results)
    return _plan(formula, dtype, inputs, shape, dtypes, [result.strides for result in results])


def _kind(x: Any) -> Any:
    if type(x) not in (ndarray, float, int, bool, Bits, Position):
        raise TypeError(f"a formula cannot take a {type(x).__name__}")
    return x.dtype if type(x) is ndarray else int if type(x) is bool else type(x)


def _strides(x: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    if type(x) is Position:
        return dense_strides(shape, range(len(shape)), 1)
    return broadcast_strides(x, shape) if type(x) is ndarray else (0,) * len(shape)


def _crossing_axis(axes: list[Axis], operand: int, itemsize: int) -> int | None:
    """The axis along which an operand is dense, if that is not the one along which the result is."""
    if axes[-1].strides[operand] in (0, itemsize):
        return None
    return next((index for index, axis in enumerate(axes) if axis.strides[operand] == itemsize), None)


def _plan(
    formula: Formula,
    dtype: np.dtype,
    inputs: Sequence[Any],
    shape: tuple[int, ...],
    result_dtypes: tuple[np.dtype, ...],
    result_strides: list[tuple[int, ...]],
) -> _Plan:
    kinds, size = tuple(map(_kind, inputs)), prod(shape)
    strides = [_strides(x, shape) for x in inputs]
    axes = merge_axes(shape, result_strides + strides)
    crossing = {
        index: axis
        for index, x in enumerate(inputs)
        if size >= _WORTH_TRANSPOSING and type(x) is ndarray and axes[-1].strides[0] == result_dtypes[0].itemsize
        if (axis := _crossing_axis(axes, len(result_dtypes) + index, x.itemsize)) is not None
    }
    if crossing and formula is identity and kinds == result_dtypes:
        axes.insert(-1, axes.pop(crossing[0]))
        blocks, table = plan_walk(transposing_loop(kinds[0].itemsize), axes, square_blocks=True)
        return _Plan(walker(), blocks, size // 2, table, shape, None, None)

    # Transposing an input first is far faster than gathering it.
    order, relaid = axis_order(shape, result_strides), {}
    for index in crossing:
        x = inputs[index]
        padded = (1,) * (len(shape) - x.ndim) + x.shape
        dense = dense_strides(padded, order, x.itemsize)
        relaid[index] = dense[len(shape) - x.ndim :]
        strides[index] = tuple(stride * (extent != 1) for extent, stride in zip(padded, dense))

    def prepare(inputs: Sequence[Any]) -> list[Any]:
        return [
            copy(x, None, relaid[index]) if index in relaid else 0 if type(x) is Position else x
            for index, x in enumerate(inputs)
        ]

    loop = block_loop(formula, dtype, result_dtypes, kinds)
    blocks, table = plan_walk(loop, merge_axes(shape, result_strides + strides) if relaid else axes)
    needs_preparing = relaid or any(kind is Position for kind in kinds)
    return _Plan(
        walker(),
        blocks,
        int(size * _cycles(formula, len(kinds))),
        table,
        shape,
        None,
        prepare if needs_preparing else None,
    )


@functools.cache
def _cycles(formula: Formula, arity: int) -> float:
    """A rough cost an element."""
    text = describe(formula, arity)
    return 0.1 * (arity + 1) + 0.8 * len(re.findall(r"exp|log|tan|erf|sin|cos|pow|sqrt|uniform", text))
