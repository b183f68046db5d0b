"""The arithmetic of recurrent cells, as formulas: each runs on tensors and in kernels alike.

A step's gates come in two parts, one from the input and one from the previous output, each with its bias.
`memory` is what a unit carries from step to step by itself: an LSTM's cell state, or else its last output.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from distnn_kernels.formula import sigmoid, where

Values = Sequence[Any]


class Cell(NamedTuple):
    name: str
    gates: int
    # (from_input, from_state, memory) to (output, new memory, what `gradient` needs: at most one more than the gates)
    step: Callable[[Values, Values, Any], tuple[Any, Any, Values]]
    # (output's gradient, new memory's gradient, kept, memory) to the gradients of (from_input, from_state, memory)
    gradient: Callable[[Any, Any, Values, Any], tuple[Values, Values, Any]]
    has_cell_state: bool = False
    sums_parts: bool = True  # a gate sees only the sum of its two parts, so they have the same gradient


def _plain_cell(name: str, activate: Callable[[Any], Any], undo: Callable[[Any, Any], Any]) -> Cell:
    def step(from_input: Values, from_state: Values, memory: Any) -> tuple[Any, Any, Values]:
        output = activate(from_input[0] + from_state[0])
        return output, output, (output,)

    def gradient(grad: Any, memory_grad: Any, kept: Values, memory: Any) -> tuple[Values, Values, Any]:
        grads = (undo(grad, kept[0]),)
        return grads, grads, None

    return Cell(name, 1, step, gradient)


def _lstm_step(from_input: Values, from_state: Values, memory: Any) -> tuple[Any, Any, Values]:
    admit, retain, candidate, expose = (a + b for a, b in zip(from_input, from_state))
    admit, retain, candidate, expose = sigmoid(admit), sigmoid(retain), candidate.tanh(), sigmoid(expose)
    memory = retain * memory + admit * candidate
    return expose * memory.tanh(), memory, (admit, retain, candidate, expose)


def _lstm_gradient(grad: Any, memory_grad: Any, kept: Values, memory: Any) -> tuple[Values, Values, Any]:
    admit, retain, candidate, expose = kept
    squashed = (retain * memory + admit * candidate).tanh()
    memory_grad = memory_grad + grad * expose * (1 - squashed * squashed)
    grads = (
        memory_grad * candidate * admit * (1 - admit),
        memory_grad * memory * retain * (1 - retain),
        memory_grad * admit * (1 - candidate * candidate),
        grad * squashed * expose * (1 - expose),
    )
    return grads, grads, memory_grad * retain


def _gru_step(from_input: Values, from_state: Values, memory: Any) -> tuple[Any, Any, Values]:
    reset, retain = sigmoid(from_input[0] + from_state[0]), sigmoid(from_input[1] + from_state[1])
    candidate = (from_input[2] + reset * from_state[2]).tanh()
    output = candidate + retain * (memory - candidate)
    return output, output, (reset, retain, candidate, from_state[2])


def _gru_gradient(grad: Any, memory_grad: Any, kept: Values, memory: Any) -> tuple[Values, Values, Any]:
    reset, retain, candidate, recalled = kept
    for_candidate = grad * (1 - retain) * (1 - candidate * candidate)
    for_reset = for_candidate * recalled * reset * (1 - reset)
    for_retain = grad * (memory - candidate) * retain * (1 - retain)
    return (for_reset, for_retain, for_candidate), (for_reset, for_retain, for_candidate * reset), grad * retain


RNN_TANH = _plain_cell("RNN_TANH", lambda x: x.tanh(), lambda grad, output: grad * (1 - output * output))
RNN_RELU = _plain_cell("RNN_RELU", lambda x: where(x <= 0, 0, x), lambda grad, output: where(output <= 0, 0, grad))
LSTM = Cell("LSTM", 4, _lstm_step, _lstm_gradient, has_cell_state=True)
GRU = Cell("GRU", 3, _gru_step, _gru_gradient, sums_parts=False)
CELLS = {cell.name: cell for cell in (RNN_TANH, RNN_RELU, LSTM, GRU)}
