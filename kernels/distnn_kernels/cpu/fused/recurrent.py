"""One direction of one recurrent layer. Only what depends on the step before runs step by step;
the inputs' part of the gates, and each weight's gradient, is one large product.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distnn_kernels.cpu.gate_passes import BackwardOperands, ForwardOperands, gate_pass
from distnn_kernels.cpu.mapping import contiguous, copy, copy_into
from distnn_kernels.cpu.matrix_product import matmul
from distnn_kernels.cpu.memory import empty, zeros
from distnn_kernels.cpu.precision import NATIVE_FLOATS
from distnn_kernels.cpu.recurrence import panels, run_steps, schedule
from distnn_kernels.cpu.reduction import reduce
from distnn_kernels.fusion import Fused


def _as_rows(array: np.ndarray) -> np.ndarray:
    return contiguous(array).reshape(-1, array.shape[-1])


def _carried(initial: np.ndarray, rows: int, entries: Any, batch: int, cleared: bool = False) -> np.ndarray:
    width = initial.shape[-1]
    carried = (zeros if cleared else empty)((rows + batch, width), initial.dtype)
    carried[entries] = initial.reshape(batch, width)
    return carried


def _column_sums(rows: np.ndarray) -> np.ndarray:
    return reduce(rows, "sum", (0,))[0]


class RecurrentLayer:
    reads: tuple[int | str, ...] = (0, 3, 4, 7)

    def forward(self, needs: Sequence[Any], /, *arguments: Any) -> tuple[Any, Any] | None:
        input, state, cell_state, w_ih, w_hh, b_ih, b_hh, w_hr, cell, sizes, reverse = arguments
        dtype, batch, hidden = input.dtype, sizes[0], len(w_hh) // cell.gates
        if dtype not in NATIVE_FLOATS or not input.size or not state.size or not hidden:
            return None
        order, keeps = schedule(sizes, reverse), any(needs)
        rows, inputs = order.rows, _as_rows(input)
        gates = matmul(inputs, w_ih.T, None if b_ih is None else contiguous(b_ih))
        states = _carried(state, rows, order.entries, batch, cleared=w_hr is not None)
        memory = states if cell_state is None else _carried(cell_state, rows, order.entries, batch)
        outputs = empty((rows, hidden), dtype)
        extra = empty((rows, hidden), dtype) if keeps and not cell.sums_parts else 0
        operands = ForwardOperands(
            gates,
            0 if b_hh is None else contiguous(b_hh),
            memory,
            outputs,
            states if w_hr is None else 0,
            gates if keeps else 0,
            extra,
        )
        # Packing the weights does not pay for a single step.
        products = matmul(states[:rows], w_hh.T) if len(sizes) == 1 else None
        inward = panels(w_hh.T if products is None else None, cell.gates, hidden, dtype)
        onward = panels(None if w_hr is None else w_hr.T, 1, state.shape[-1], dtype)
        run_steps(sizes, reverse, gate_pass(cell, False, dtype), operands, states, inward, products, onward, outputs)

        unprojected = None
        if w_hr is not None:
            unprojected, outputs = outputs, states.take(order.next_rows(), axis=0)
        results: tuple[np.ndarray, ...] = (
            outputs.reshape(*input.shape[:-1], -1),
            states[rows:].reshape(state.shape).copy(),
        )
        if cell_state is not None:
            results += (memory[rows:].reshape(cell_state.shape).copy(),)
        return results, (arguments, inputs, gates, extra, states, memory, unprojected)

    def backward(self, gradient: Any, needs: Sequence[Any], kept: Any, /) -> Sequence[Any]:
        arguments, inputs, gates, extra, states, memory, unprojected = kept
        input, state, cell_state, w_ih, w_hh, _, _, w_hr, cell, sizes, reverse = arguments
        dtype, batch, hidden, width = input.dtype, sizes[0], memory.shape[1], states.shape[1]
        order = schedule(sizes, not reverse)
        rows = order.rows

        state_grads = memory_grads = empty(states.shape, dtype)
        state_grads[0 if gradient[0] is None else rows :] = 0
        if gradient[0] is not None:
            copy_into(state_grads[:rows].reshape(gradient[0].shape), gradient[0])
        if gradient[1] is not None:
            state_grads[order.entries] += gradient[1].reshape(batch, width)
        if cell_state is not None:
            memory_grads = zeros(cell_state.shape, dtype) if gradient[2] is None else copy(gradient[2])
        input_part = empty(gates.shape, dtype)
        state_part = input_part if cell.sums_parts else empty(gates.shape, dtype)
        operands = BackwardOperands(gates, extra, memory, memory_grads, input_part, state_part)
        inward, onward = panels(w_hr, 1, hidden, dtype), panels(w_hh if len(sizes) > 1 else None, 1, width, dtype)
        run = gate_pass(cell, True, dtype)
        run_steps(sizes, not reverse, run, operands, state_grads, inward, state_grads, onward, state_part, not needs[1])
        if needs[1] and len(sizes) == 1:
            state_grads[rows:] += matmul(state_part, w_hh)

        for_input_bias = needs[5] and _column_sums(input_part)
        shares_sums = needs[5] and cell.sums_parts
        return (
            needs[0] and matmul(input_part, w_ih).reshape(input.shape),
            needs[1] and state_grads[rows:].reshape(state.shape).copy(),
            needs[2] and memory_grads,
            needs[3] and matmul(input_part.T, inputs),
            needs[4] and matmul(state_part.T, states[:rows]),
            for_input_bias,
            needs[6] and (for_input_bias.copy() if shares_sums else _column_sums(state_part)),
            needs[7] and matmul(state_grads[:rows].T, unprojected),
        )


KERNELS: dict[str, Fused] = {"recurrent_layer": RecurrentLayer()}
