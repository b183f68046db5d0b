"""Turn a recurrent cell's formulas into SIMD loops over a block of rows and units; `recurrence` calls them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from distnn_kernels.cells import Cell
from distnn_kernels.cpu.jit import LANES, Longs, Pointer, Value, emitted
from distnn_kernels.cpu.jit.compiler import address
from distnn_kernels.cpu.jit.values import Variable, loop, when


class ForwardOperands(NamedTuple):
    """Arrays, or 0 for those that are absent. Rows are `hidden` wide, or `gates * hidden`."""

    gates: Any  # the inputs' part
    bias: Any  # of the state's part
    memory: Any  # carried
    outputs: Any
    states: Any  # carried; absent where a projection writes them
    kept_gates: Any  # absent if nobody wants a gradient; it may be `gates`
    kept_extra: Any


class BackwardOperands(NamedTuple):
    kept_gates: Any
    kept_extra: Any
    memory: Any
    memory_grads: Any  # a cell state's, with a row a sequence; or else the states', carried
    input_part_grads: Any
    state_part_grads: Any  # absent if the cell sums the parts


class _Place(NamedTuple):
    """One vector of units in one row."""

    row: Value
    next_row: Value
    sequence: Value
    unit: Value
    left: Value  # units, from this one to the block's end
    hidden: Value

    def read(self, array: Pointer, row: Any) -> Value:
        return (array + (row * self.hidden + self.unit)).load_up_to(LANES, self.left)

    def write(self, array: Pointer, row: Any, vector: Value) -> None:
        (array + (row * self.hidden + self.unit)).store_up_to(vector, self.left)

    def read_gates(self, array: Pointer, gates: int) -> list[Value]:
        return [self.read(array, self.row * gates + gate) for gate in range(gates)]

    def write_gates(self, array: Pointer, vectors: Any) -> None:
        for gate, vector in enumerate(vectors):
            self.write(array, self.row * len(vectors) + gate, vector)


def _emit_step(cell: Cell, arrays: ForwardOperands, at: _Place, product: Callable[[int], Value]) -> None:
    from_state = [Variable(product(gate)) for gate in range(cell.gates)]
    with when(arrays.bias.address() != 0):
        for gate, part in enumerate(from_state):
            part.set(part.get() + at.read(arrays.bias, gate))
    output, memory, kept = cell.step(
        at.read_gates(arrays.gates, cell.gates), [part.get() for part in from_state], at.read(arrays.memory, at.row)
    )
    at.write(arrays.outputs, at.row, output)
    with when(arrays.states.address() != 0):
        at.write(arrays.states, at.next_row, output)
    if cell.has_cell_state:
        at.write(arrays.memory, at.next_row, memory)
    with when(arrays.kept_gates.address() != 0):
        at.write_gates(arrays.kept_gates, kept[: cell.gates])
        if not cell.sums_parts:
            at.write(arrays.kept_extra, at.row, kept[-1])


def _emit_gradient(cell: Cell, arrays: BackwardOperands, at: _Place, product: Callable[[int], Value]) -> None:
    kept = at.read_gates(arrays.kept_gates, cell.gates)
    if not cell.sums_parts:
        kept.append(at.read(arrays.kept_extra, at.row))
    arriving = at.read(arrays.memory_grads, at.sequence) if cell.has_cell_state else None
    for_input, for_state, for_memory = cell.gradient(product(0), arriving, kept, at.read(arrays.memory, at.row))
    at.write_gates(arrays.input_part_grads, for_input)
    if not cell.sums_parts:
        at.write_gates(arrays.state_part_grads, for_state)
    if cell.has_cell_state:
        at.write(arrays.memory_grads, at.sequence, for_memory)
    elif for_memory is not None:
        at.write(arrays.memory_grads, at.next_row, at.read(arrays.memory_grads, at.next_row) + for_memory)


@functools.cache
def gate_pass(cell: Cell, backward: bool, dtype: np.dtype) -> int:
    """The address of the loop. Its products are the state's part of the gates or, backward, the output's gradient."""
    kind: Any = BackwardOperands if backward else ForwardOperands
    emit_vector: Any = _emit_gradient if backward else _emit_step

    @emitted
    def emit(
        operands: Pointer, products: Pointer, row_step: Value, gate_step: Value, row: Value, next_row: Value,
        sequence: Value, height: Value, unit: Value, units: Value, hidden: Value,
    ) -> None:  # fmt: skip
        arrays = kind(*[Pointer.at(operands[index], dtype) for index in range(len(kind._fields))])
        with loop(height) as down, loop(units, step=LANES) as across:
            at = _Place(row + down, next_row + down, sequence + down, unit + across, units - across, hidden)
            corner = products + (down * row_step + across)
            emit_vector(cell, arrays, at, lambda gate: (corner + gate * gate_step).load_up_to(LANES, at.left))

    def gates(
        operands: Longs, products: Pointer, row_step: int, gate_step: int, row: int, next_row: int,
        sequence: int, height: int, unit: int, units: int, hidden: int,
    ) -> None:  # fmt: skip
        emit(operands, products, row_step, gate_step, row, next_row, sequence, height, unit, units, hidden)

    return address(gates, dtype, f"{cell.name} {backward}")
