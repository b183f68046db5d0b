"""One call for a whole list of arrays, such as a model's gradients: most are so small that Python would cost more.

The kernels read each array's shape and flags from NumPy's own record of it, and decline those that are not contiguous
or not of the expected dtype. Arrays are done in order, each on as many threads as its size deserves.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from distnn_kernels.cpu.formula_loop import block_loop
from distnn_kernels.cpu.jit import LANES, Doubles, Longs, Pointer, Slots, Value, emitted, inline, kernel
from distnn_kernels.cpu.jit.bindings import MAX_SLOTS
from distnn_kernels.cpu.jit.compiler import address, call
from distnn_kernels.cpu.jit.simd import address_of, load, scratch, splat, sum_lanes, to_double
from distnn_kernels.cpu.jit.threads import run_job
from distnn_kernels.cpu.jit.values import FLOAT64, INT32, INT64
from distnn_kernels.cpu.mapping import copy
from distnn_kernels.formula import Formula

__all__ = ["elementwise_each", "sum_of_squares"]

# The words of an array object, in NumPy's stable ABI.
_HEADER_WORDS = object.__basicsize__ // 8
_TYPE, _DATA, _NDIM, _SHAPE, _STRIDES, _BASE, _DTYPE, _FLAGS = range(_HEADER_WORDS - 1, _HEADER_WORDS + 7)
_CONTIGUOUS, _WRITABLE = 0x1, 0x400

# The words of a plan.
_ARRAY_TYPE, _DTYPE_TYPE, _TASK, _LOOP, _RESULTS, _COLUMNS, _OPERANDS, _OPERAND_STRIDES = range(8)
_PLAN_WORDS = _OPERAND_STRIDES + MAX_SLOTS

# The words of a job, which is one array's work: a formula's, or a sum's.
_SIZE, _PLAN, _FIRST_OPERAND = range(3)
_DATA_AT, _PIECE, _SUMS_AT = range(1, 4)
_JOB_BYTES = 8 * (_FIRST_OPERAND + MAX_SLOTS)

_BLOCK = 4096  # elements
_MAX_PIECES = 256  # of one array's sum
_SUMS_BYTES = 8 * _MAX_PIECES


@emitted
def _words(place: Value) -> Pointer:
    return Pointer.at(place, INT64)


@emitted
def data_of(array: Value, like: Pointer) -> Pointer:
    """The elements of the array object at an address, taken to be of `like`'s dtype."""
    return Pointer.at(_words(array)[_DATA], like.dtype)


@emitted
def _c_int(word: Pointer) -> Value:
    return Pointer.at(word.address(), INT32)[0].to(INT64)


@inline
def _size_if_usable(array: Longs, like: Longs, plan: Longs, flags: int) -> int:
    """The number of elements, or -1 unless `array` has the plan's dtype, these flags and `like`'s shape."""
    if array[_TYPE] != plan[_ARRAY_TYPE] or _words(array[_DTYPE])[_TYPE] != plan[_DTYPE_TYPE]:
        return -1
    if _c_int(array + _FLAGS) & flags != flags or _c_int(array + _NDIM) != _c_int(like + _NDIM):
        return -1
    size = 1
    for axis in range(_c_int(array + _NDIM)):
        if _words(array[_SHAPE])[axis] != _words(like[_SHAPE])[axis]:
            return -1
        size *= _words(array[_SHAPE])[axis]
    return size


def _map_blocks(frame: int, start: int, stop: int) -> None:
    job = _words(frame)
    plan, operands = _words(job[_PLAN]), scratch(job, _JOB_BYTES)
    strides, first = plan + _OPERAND_STRIDES, start * _BLOCK
    for index in range(plan[_OPERANDS]):
        operands[index] = job[_FIRST_OPERAND + index] + first * strides[index]
    call(plan[_LOOP], 1, min(stop * _BLOCK, job[_SIZE]) - first, operands, strides, strides)


@kernel
def _map_rows(start: int, stop: int, declined: Longs, plan: Longs, arrays: Longs, rows: int, numbers: Slots) -> None:
    """`arrays` holds the results' columns, then the sources'. `declined` gets a count, then that many row numbers."""
    job = scratch(plan, _JOB_BYTES)
    job[_PLAN], declined[0] = address_of(plan), 0
    # The loop's operands are: results, sources, numbers, and the results again as inputs.
    results, columns, operands = plan[_RESULTS], plan[_COLUMNS], job + _FIRST_OPERAND
    again = operands + (plan[_OPERANDS] - results)
    for index in range(plan[_OPERANDS] - results - columns):
        operands[columns + index] = numbers[index]
    for row in range(rows):
        size = 0
        for column in range(columns):
            array = _words(arrays[column * rows + row])
            size = _size_if_usable(array, _words(arrays[row]), plan, _CONTIGUOUS | _WRITABLE * (column < results))
            if size < 0:
                declined[0] += 1
                declined[declined[0]] = row
                break
            operands[column] = array[_DATA]
            if column < results:
                again[column] = array[_DATA]
        if size > 0:
            job[_SIZE] = size
            run_job(plan[_TASK], address_of(job), (size + _BLOCK - 1) // _BLOCK, size * (columns + results) // 6)


def _new_plan(dtype: np.dtype, task: int) -> np.ndarray:
    plan = np.zeros(_PLAN_WORDS, np.int64)
    plan[[_ARRAY_TYPE, _DTYPE_TYPE, _TASK]] = id(np.ndarray), id(type(dtype)), task
    return plan


@functools.cache
def _map_plan(formula: Formula, dtype: np.dtype, results: int, sources: int, numbers: int) -> np.ndarray:
    inputs = (dtype,) * sources + (float,) * numbers + (dtype,) * results
    strides = [0 if kind is float else dtype.itemsize for kind in (dtype,) * results + inputs]
    plan = _new_plan(dtype, address(_map_blocks, INT64))
    plan[_LOOP] = block_loop(formula, dtype, (dtype,) * results, inputs)
    plan[[_RESULTS, _COLUMNS, _OPERANDS]] = results, results + sources, len(strides)
    plan[_OPERAND_STRIDES:][: len(strides)] = strides
    return plan


def elementwise_each(
    formula: Formula, arrays: Sequence[Any], results: int, sources: int, numbers: tuple[float, ...]
) -> list[int]:
    """For each row of a table, `*results = formula(*sources, *numbers, *results)`, in the first result's dtype.

    `arrays` is the table, a column after another, results first. Returns the rows that are left for the caller to do:
    a device may decline any.
    """
    rows = len(arrays) // (results + sources)
    plan, declined = _map_plan(formula, arrays[0].dtype, results, sources, len(numbers)), np.empty(rows + 1, np.int64)
    _map_rows["int64"](1, 0, declined, plan, np.fromiter(arrays, object, len(arrays)), rows, numbers)
    count = declined.item(0)
    return declined[1 : 1 + count].tolist() if count else []


@functools.cache
def _squares_plan(dtype: np.dtype) -> np.ndarray:
    @emitted
    def elements(place: Value) -> Pointer:
        return Pointer.at(place, dtype)

    @emitted
    def doubles(place: Value) -> Pointer:
        return Pointer.at(place, FLOAT64)

    def square_pieces(frame: int, start: int, stop: int) -> None:
        job = _words(frame)
        sums = doubles(job[_SUMS_AT])
        for piece in range(start, stop):
            x, count = elements(job[_DATA_AT]) + piece * job[_PIECE], min(job[_PIECE], job[_SIZE] - piece * job[_PIECE])
            even = odd = splat(sums, 0)
            whole = count - count % (2 * LANES)
            for index in range(0, whole, 2 * LANES):
                first, second = to_double(load(x + index)), to_double(load(x + index + LANES))
                even, odd = even + first * first, odd + second * second
            for index in range(whole, count, LANES):
                last = to_double(load(x + index, count - index))
                even += last * last
            sums[piece] = sum_lanes(even + odd)

    return _new_plan(dtype, address(square_pieces, dtype, dtype.name))


@kernel
def _sum_squares(start: int, stop: int, total: Doubles, declined: Longs, plan: Longs, arrays: Longs, rows: int) -> None:
    job, sums = scratch(plan, _JOB_BYTES), scratch(total, _SUMS_BYTES)
    job[_SUMS_AT], declined[0], total[0] = address_of(sums), 0, 0
    for row in range(rows):
        array = _words(arrays[row])
        size = _size_if_usable(array, array, plan, _CONTIGUOUS)
        if size < 0:
            declined[0] += 1
            declined[declined[0]] = row
            continue
        piece = _BLOCK * (1 + size // (_BLOCK * _MAX_PIECES))
        pieces = (size + piece - 1) // piece
        job[_SIZE], job[_DATA_AT], job[_PIECE] = size, array[_DATA], piece
        run_job(plan[_TASK], address_of(job), pieces, size // 6)
        for index in range(pieces):
            total[0] += sums[index]


def sum_of_squares(arrays: Sequence[np.ndarray]) -> float:
    """Over all elements of at least one array, in float64."""
    rows = len(arrays)
    total, declined = np.empty(()), np.empty(rows + 1, np.int64)
    _sum_squares["int64"](
        1, 0, total, declined, _squares_plan(arrays[0].dtype), np.fromiter(arrays, object, rows), rows
    )
    left = [arrays[row] for row in declined[1 : 1 + declined.item(0)].tolist()]
    return total.item() + sum(sum_of_squares([x if x.flags.c_contiguous else copy(x)]) for x in left)
