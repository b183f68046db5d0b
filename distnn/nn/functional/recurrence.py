"""Recurrent layers and single steps of them. `distnn_kernels.cells` holds each cell's arithmetic."""

from collections.abc import Sequence
from typing import Any

from distnn.autograd.fusion import fused
from distnn.core import dtypes
from distnn.core.tensor import Tensor, common_device, same_dtype
from distnn.nn.functional import dropouts
from distnn.ops.autocasting import autocasts_to_half
from distnn.ops.joining import cat
from distnn.ops.matmul import linear
from distnn_kernels.cells import GRU, LSTM, RNN_RELU, RNN_TANH, Cell

__all__ = ["gru", "gru_cell", "lstm", "lstm_cell", "rnn_relu", "rnn_relu_cell", "rnn_tanh", "rnn_tanh_cell"]

Weights = Sequence[Any]  # w_ih, w_hh, b_ih, b_hh and the projection w_hr; the last three may be None


def _with_finished(running: Tensor, before: Tensor) -> Tensor:
    """Sequences that take no part in a step keep their state."""
    return running if len(running) == len(before) else cat([running, before[len(running) :]])


@fused("recurrent_layer")
def _recurrent_layer(
    input: Tensor,
    state: Tensor,
    cell_state: Tensor | None,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None,
    b_hh: Tensor | None,
    w_hr: Tensor | None,
    cell: Cell,
    sizes: tuple[int, ...],
    reverse: bool,
) -> tuple[Tensor, ...]:
    """One direction of one layer: (outputs, last state), and the last cell state if there is one.

    The input's vectors are those of each step in turn, `sizes[step]` of them. States have `sizes[0]` vectors.
    Each result has its argument's leading shape.
    """
    from_inputs = linear(input, w_ih, b_ih).reshape(sum(sizes), len(w_ih)).split(sizes)
    hidden = state.reshape(sizes[0], state.shape[-1])
    memory = hidden if cell_state is None else cell_state.reshape(sizes[0], cell_state.shape[-1])
    direction, outputs = -1 if reverse else 1, []
    for from_input in from_inputs[::direction]:
        from_state = linear(hidden[: len(from_input)], w_hh, b_hh)
        parts = from_input.chunk(cell.gates, 1), from_state.chunk(cell.gates, 1)
        output, remembered, _ = cell.step(*parts, memory[: len(from_input)])
        outputs.append(output if w_hr is None else linear(output, w_hr))
        hidden, memory = _with_finished(outputs[-1], hidden), _with_finished(remembered, memory)
    results = cat(outputs[::direction]).view(*input.shape[:-1], state.shape[-1]), hidden.reshape(state.shape)
    return results if cell_state is None else (*results, memory.reshape(cell_state.shape))


def _check_weights(cell: Cell, input: Tensor, states: Sequence[Tensor], weights: Weights) -> None:
    common_device(input, *states, *weights)
    same_dtype(cell.name, input, *states, *weights)
    if input._array.dtype not in dtypes.FLOATS:
        raise NotImplementedError(f"{cell.name} is not implemented for {input.dtype}")
    features, width, hidden = input._array.shape[-1], states[0]._array.shape[-1], states[-1]._array.shape[-1]
    rows = cell.gates * hidden
    if weights[4] is None and width != hidden:
        raise RuntimeError(f"{cell.name}: the hidden state has {width} features, but the cell state has {hidden}")
    for weight, shape in zip(weights, ((rows, features), (rows, width), (rows,), (rows,), (width, hidden))):
        if weight is not None and weight._array.shape != shape:
            raise RuntimeError(
                f"{cell.name}: an input of {features} features and a hidden state of {width} features need a "
                f"parameter of size {list(shape)}, but it has size {list(weight.shape)}"
            )


def _run_layer(
    cell: Cell, input: Tensor, states: Sequence[Tensor], weights: Weights, sizes: tuple[int, ...], reverse: bool
) -> tuple[Tensor, ...]:
    _check_weights(cell, input, states, weights)
    arguments: Any = (input, states[0], states[1] if cell.has_cell_state else None, *weights, cell, sizes, reverse)
    if input._array.itemsize > 2:
        return _recurrent_layer(*arguments)
    widened: Any = [x.float() if isinstance(x, Tensor) else x for x in arguments]
    return tuple(result.to(input.dtype) for result in _recurrent_layer(*widened))


def _checked_states(cell: Cell, hx: Any, leading: tuple[int, ...]) -> Sequence[Tensor]:
    if cell.has_cell_state and isinstance(hx, Tensor):
        hx = hx.unbind()
    states = hx if cell.has_cell_state else (hx,)
    if len(states) != 1 + cell.has_cell_state:
        raise RuntimeError(f"{cell.name} expects two hidden states, but got {len(states)}")
    common_device(*states)
    for number, state in enumerate(states):
        shape = state._array.shape
        if not shape or shape[:-1] != leading:
            expected = ", ".join([*map(str, leading), "features"])
            raise RuntimeError(f"{cell.name}: expected hidden[{number}] of size [{expected}], got {list(shape)}")
    return states


@autocasts_to_half
def step(cell: Cell, input: Tensor, hx: Any, *weights: Tensor | None) -> Any:
    """The state after one input (batch, features) or (features,). An LSTM's state is a pair."""
    shape = input._array.shape
    if len(shape) not in (1, 2):
        raise RuntimeError(f"{cell.name}: expected a 1D or 2D input, but got size {list(shape)}")
    states = _checked_states(cell, hx, shape[:-1])
    results = _run_layer(cell, input, states, (*weights, None), shape[:-1] or (1,), False)
    return results[1:] if cell.has_cell_state else results[1]


def checked_sizes(data: Tensor, batch_sizes: Tensor) -> tuple[int, ...]:
    """The number of sequences at each step of packed data."""
    sizes = tuple(batch_sizes.tolist()) if batch_sizes.ndim == 1 and batch_sizes.dtype is dtypes.int64 else ()
    if not sizes or sizes[-1] < 1 or (sum(sizes),) != data.shape[:1] or list(sizes) != sorted(sizes, reverse=True):
        raise RuntimeError(
            "batch_sizes must be positive int64 values that never rise and that sum to the rows of the data, "
            f"but got {batch_sizes.tolist()} for data of size {list(data.shape)}"
        )
    return sizes


def _steps_of(cell: Cell, input: Tensor, batch_sizes: Tensor | None) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The number of sequences at each step of a time-major input, and the batch's shape."""
    shape = input._array.shape
    if len(shape) != 2 and (len(shape) != 3 or batch_sizes is not None):
        raise RuntimeError(f"{cell.name}: expected a 2D input, or a 3D one that is not packed, but got {list(shape)}")
    if batch_sizes is not None:
        sizes = checked_sizes(input, batch_sizes)
        return sizes, sizes[:1]
    if not shape[0]:
        raise RuntimeError(f"{cell.name}: expected a sequence length larger than 0, but got size {list(shape)}")
    return (shape[1:-1] or (1,)) * shape[0], shape[1:-1]


def _grouped(cell: Cell, params: Sequence[Tensor], has_biases: bool, count: int) -> list[Weights]:
    """The weights of each of `count` directions of layers."""
    plain, each = 4 if has_biases else 2, len(params) // max(count, 1)
    if each * count != len(params) or not plain <= each <= plain + cell.has_cell_state:
        raise RuntimeError(f"{cell.name}: expected {plain} parameters for each of {count} passes, got {len(params)}")
    groups = [params[first : first + each] for first in range(0, len(params), each)]
    return [(*group[:plain], *[None] * (4 - plain), group[-1] if each > plain else None) for group in groups]


@autocasts_to_half
def layers(
    cell: Cell,
    input: Tensor,
    hx: Any,
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool = False,
    batch_sizes: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """A stack of layers: (outputs, last states), and then the last cell states of an LSTM.

    The input is (time, batch, features), (batch, time, features) if `batch_first`, (time, features), or packed data
    with its `batch_sizes`. States are (layers * directions, batch, features). `params` are in the module's order.
    """
    transposes = batch_first and input.ndim == 3
    input = input.transpose(0, 1) if transposes else input
    sizes, batch = _steps_of(cell, input, batch_sizes)
    directions = (False, True) if bidirectional else (False,)
    count = num_layers * len(directions)
    states, weights = _checked_states(cell, hx, (count, *batch)), _grouped(cell, params, has_biases, count)
    initial = [states] if count == 1 else zip(*[state.split(1) for state in states])
    passes, finals = zip(initial, weights), []
    for layer in range(num_layers):
        if layer:
            input = dropouts.dropout(input, dropout, train)
        results = [_run_layer(cell, input, *next(passes), sizes, reverse) for reverse in directions]
        input = cat([result[0] for result in results], -1) if bidirectional else results[0][0]
        finals += [result[1:] for result in results]
    last = finals[0] if count == 1 else map(cat, zip(*finals))
    return input.transpose(0, 1) if transposes else input, *last


def _functional_forms(cell: Cell) -> tuple[Any, Any]:
    def many(
        input: Tensor,
        hx: Any,
        params: Sequence[Tensor],
        has_biases: bool,
        num_layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool = False,
        *,
        batch_sizes: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        options = has_biases, num_layers, dropout, train, bidirectional, batch_first, batch_sizes
        return layers(cell, input, hx, params, *options)

    def one(
        input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None = None, b_hh: Tensor | None = None
    ) -> Any:
        return step(cell, input, hx, w_ih, w_hh, b_ih, b_hh)

    for function, suffix, model in ((many, "", layers), (one, "_cell", step)):
        function.__name__ = function.__qualname__ = cell.name.lower() + suffix
        function.__doc__ = model.__doc__
    return many, one


rnn_tanh, rnn_tanh_cell = _functional_forms(RNN_TANH)
rnn_relu, rnn_relu_cell = _functional_forms(RNN_RELU)
lstm, lstm_cell = _functional_forms(LSTM)
gru, gru_cell = _functional_forms(GRU)
