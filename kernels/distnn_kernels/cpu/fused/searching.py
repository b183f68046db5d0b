"""Binary search, a vector of values at a time."""

from collections.abc import Sequence
from typing import Any

from distnn_kernels.cpu.jit import LANES, Longs, Pointer, Value, emitted, kernel
from distnn_kernels.cpu.jit.simd import lane_numbers, load, store
from distnn_kernels.cpu.jit.values import INT64
from distnn_kernels.cpu.mapping import contiguous
from distnn_kernels.cpu.memory import empty
from distnn_kernels.cpu.sort_keys import MOST_POSITIONS
from distnn_kernels.formula import where
from distnn_kernels.fusion import Fused
from distnn_kernels.layout import ceil_div


class WithoutGradient:
    """For a fused op whose arguments never require gradients."""

    reads: tuple[int | str, ...] = ()

    def backward(self, gradient: Any, needs: Sequence[Any], kept: Any, /) -> Sequence[Any]:
        return ()


@emitted
def _goes_after(sequence: Pointer, places: Value, values: Value, count: Value, right: Value) -> Value:
    probes = sequence.gather(places, count)
    return ~where(right != 0, probes > values, probes >= values)


@kernel
def _bisect(
    start: int, stop: int, target: Longs, sequences: Pointer, values: Pointer, length: int, count: int, right: bool
) -> None:
    """Rows of `count` values in rows of `length` > 0 elements. An item is a vector of values."""
    for item in range(start, stop):
        row, vector = divmod(item, (count + LANES - 1) // LANES)
        sequence, first, left = sequences + row * length, row * count + vector * LANES, count - vector * LANES
        sought, low, span = load(values + first, left), lane_numbers(0) * 0, length
        while span > 1:
            middle = low + span // 2
            low = where(_goes_after(sequence, middle, sought, left, right), middle, low)
            span -= span // 2
        store(target + first, where(_goes_after(sequence, low, sought, left, right), low + 1, low), left)


class Search(WithoutGradient):
    def forward(self, needs: Sequence[Any], /, *arguments: Any) -> tuple[Any, Any] | None:
        sequences, values, right = arguments
        (rows, count), length = values.shape, sequences.shape[1]
        if not 0 < length <= MOST_POSITIONS:
            return None
        target, items, cycles = empty(values.shape, INT64), rows * ceil_div(count, LANES), 3 * length.bit_length()
        arrays = contiguous(sequences), contiguous(values)
        _bisect[values.dtype](items, cycles * values.size, target, *arrays, length, count, right)
        return target, None


KERNELS: dict[str, Fused] = {"searchsorted": Search()}
