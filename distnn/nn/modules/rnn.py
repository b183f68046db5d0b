"""Recurrent layers and cells."""

import math
import numbers
import warnings
from typing import Any, ClassVar

from distnn.autograd import modes
from distnn.core.tensor import Tensor
from distnn.nn import init
from distnn.nn.functional import recurrence
from distnn.nn.modules.module import Module
from distnn.nn.parameter import Parameter
from distnn.nn.utils.rnn import PackedSequence
from distnn.ops.creation import empty
from distnn_kernels.cells import CELLS, Cell

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNBase", "RNNCell", "RNNCellBase"]

_MODES = {"tanh": "RNN_TANH", "relu": "RNN_RELU"}


class _Recurrent(Module):
    input_size: int
    hidden_size: int
    _shown: ClassVar[dict[str, Any]]  # the options that `repr` names, and the defaults at which it does not

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.hidden_size) if self.hidden_size else 0
        for parameter in self.parameters():
            init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        options = [(name, getattr(self, name, default), default) for name, default in self._shown.items()]
        changed = [f"{name}={value}" for name, value, default in options if value != default]
        return ", ".join([str(self.input_size), str(self.hidden_size), *changed])


def _check_options(dropout: Any, num_layers: int, bias: Any, batch_first: Any, **sizes: Any) -> None:
    if not isinstance(dropout, numbers.Real) or isinstance(dropout, bool) or not 0 <= float(dropout) <= 1:
        raise ValueError(f"dropout should be a number in range [0, 1], but got {dropout!r}")
    if dropout and num_layers == 1:
        warnings.warn(f"dropout={dropout} acts between layers, so it does nothing with num_layers=1", stacklevel=4)
    for name, flag in (("bias", bias), ("batch_first", batch_first)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} should be of type bool, got: {type(flag).__name__}")
    for name, size in sizes.items():
        if not isinstance(size, int):
            raise TypeError(f"{name} should be of type int, got: {type(size).__name__}")
    for name, size in (*sizes.items(), ("num_layers", num_layers)):
        if size <= 0:
            raise ValueError(f"{name} must be greater than zero, but got {size}")


class RNNBase(_Recurrent):
    """A stack of recurrent layers: (input, initial state) to (the last layer's outputs, last state).

    The input is (time, batch, input_size), (batch, time, input_size) if `batch_first`, (time, input_size), or a
    PackedSequence. The output is alike, with directions * hidden_size features. A state is
    (num_layers * directions, batch, hidden_size), and zero by default.
    """

    _shown: ClassVar = {
        "proj_size": 0,
        "num_layers": 1,
        "bias": True,
        "batch_first": False,
        "dropout": 0,
        "bidirectional": False,
    }

    def __init__(
        self,
        mode: str,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.mode, self.input_size, self.hidden_size, self.num_layers = mode, input_size, hidden_size, num_layers
        self.bias, self.batch_first, self.dropout = bias, batch_first, float(dropout)
        self.bidirectional, self.proj_size = bidirectional, proj_size
        _check_options(dropout, num_layers, bias, batch_first, input_size=input_size, hidden_size=hidden_size)
        if mode not in CELLS:
            raise ValueError(f"Unrecognized RNN mode: {mode}")
        if not 0 <= proj_size < hidden_size:
            raise ValueError(f"proj_size must be at least 0 and below hidden_size={hidden_size}, but got {proj_size}")
        if proj_size and mode != "LSTM":
            raise ValueError(f"proj_size argument is only supported for LSTM, not {mode}")

        rows, width = CELLS[mode].gates * hidden_size, proj_size or hidden_size
        suffixes = ("", "_reverse") if bidirectional else ("",)
        self._all_weights: list[list[str]] = []
        for layer in range(num_layers):
            features = width * len(suffixes) if layer else input_size
            shapes: dict[str, tuple[int, ...]] = {"weight_ih": (rows, features), "weight_hh": (rows, width)}
            if bias:
                shapes.update(bias_ih=(rows,), bias_hh=(rows,))
            if proj_size:
                shapes.update(weight_hr=(proj_size, hidden_size))
            for suffix in suffixes:
                self._all_weights.append([f"{role}_l{layer}{suffix}" for role in shapes])
                for name, shape in zip(self._all_weights[-1], shapes.values()):
                    setattr(self, name, Parameter(empty(shape, device=device, dtype=dtype)))
        self._flat_weights_names = [name for names in self._all_weights for name in names]
        self.reset_parameters()

    @property
    def all_weights(self) -> list[list[Tensor]]:
        """The parameters of each direction of each layer."""
        return [[getattr(self, name) for name in names] for names in self._all_weights]

    @property
    def _flat_weights(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._flat_weights_names]

    def flatten_parameters(self) -> None:
        """Nothing to do: the kernels lay the weights out for themselves on each call."""

    def permute_hidden(self, hx: Any, permutation: Tensor | None) -> Any:
        """A state, or a pair of states, with its batch reordered."""
        if permutation is None:
            return hx
        return hx[:, permutation] if isinstance(hx, Tensor) else tuple(state[:, permutation] for state in hx)

    def _zero_state(self, input: Tensor, batch: tuple[int, ...]) -> Any:
        leading = (len(self._all_weights), *batch)
        state = input.new_zeros((*leading, self.proj_size or self.hidden_size))
        return (state, input.new_zeros((*leading, self.hidden_size))) if self.mode == "LSTM" else state

    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        packed = isinstance(input, PackedSequence)
        data, batch_sizes, sorted_indices, unsorted_indices = input if packed else (input, None, None, None)
        weights, shape = self._flat_weights, data.shape
        if len(shape) not in (2, 3):
            raise ValueError(f"{type(self).__name__}: Expected input to be 2D or 3D, got {len(shape)}D instead")
        if data.dtype is not weights[0].dtype and not modes.mode.autocast:
            raise ValueError(f"the input's dtype {data.dtype} is not the weights', {weights[0].dtype}")
        if shape[-1] != self.input_size:
            raise RuntimeError(
                f"input.size(-1) must be equal to input_size. Expected {self.input_size}, got {shape[-1]}"
            )
        if hx is not None:
            hx = self.permute_hidden(hx, sorted_indices)
        elif batch_sizes is not None:
            hx = self._zero_state(data, tuple(batch_sizes[:1].tolist()))
        else:
            hx = self._zero_state(data, shape[:-2] if self.batch_first else shape[1:-1])
        options = self.bias, self.num_layers, self.dropout, self.training, self.bidirectional, self.batch_first
        output, *last = recurrence.layers(CELLS[self.mode], data, hx, weights, *options, batch_sizes)
        state = self.permute_hidden(tuple(last) if self.mode == "LSTM" else last[0], unsorted_indices)
        return PackedSequence(output, batch_sizes, sorted_indices, unsorted_indices) if packed else output, state


class RNN(RNNBase):
    """Elman layers: `h = tanh(x @ w_ih.T + b_ih + h @ w_hh.T + b_hh)`, or with ReLU. See `RNNBase` for the options."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if nonlinearity not in _MODES:
            raise ValueError(f"Unknown nonlinearity {nonlinearity!r}. Select from 'tanh' or 'relu'.")
        super().__init__(_MODES[nonlinearity], input_size, hidden_size, num_layers, *args, **kwargs)
        self.nonlinearity = nonlinearity


class LSTM(RNNBase):
    """Long short-term memory layers, whose state is a pair (h, c). See `RNNBase` for the options.

    With `proj_size`, each output, and so h, is projected to that many features.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("LSTM", *args, **kwargs)


class GRU(RNNBase):
    """Layers of gated recurrent units. See `RNNBase` for the options."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("GRU", *args, **kwargs)


class RNNCellBase(_Recurrent):
    """One step: an input (batch, input_size) and a state (batch, hidden_size), zero by default, to the next state.

    The batch axis is optional.
    """

    bias_ih: Parameter | None
    bias_hh: Parameter | None
    _shown: ClassVar = {"bias": True, "nonlinearity": "tanh"}

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool, num_chunks: int, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias
        rows = num_chunks * hidden_size
        self.weight_ih = Parameter(empty(rows, input_size, device=device, dtype=dtype))
        self.weight_hh = Parameter(empty(rows, hidden_size, device=device, dtype=dtype))
        for name in ("bias_ih", "bias_hh"):
            self.register_parameter(name, Parameter(empty(rows, device=device, dtype=dtype)) if bias else None)
        self.reset_parameters()

    def _step(self, cell: Cell, input: Tensor, hx: Any) -> Any:
        if hx is None:
            zeros = input.new_zeros((*input.shape[:-1], self.hidden_size))
            hx = (zeros, zeros) if cell.has_cell_state else zeros
        for tensor in (input, *hx) if cell.has_cell_state else (input, hx):
            if tensor.ndim not in (1, 2):
                raise ValueError(f"{type(self).__name__}: Expected input and hidden to be 1D or 2D, got {tensor.ndim}D")
        return recurrence.step(cell, input, hx, self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)


class RNNCell(RNNCellBase):
    """One step of an `RNN`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, 1, device, dtype)
        self.nonlinearity = nonlinearity

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        if self.nonlinearity not in _MODES:
            raise RuntimeError(f"Unknown nonlinearity: {self.nonlinearity}")
        return self._step(CELLS[_MODES[self.nonlinearity]], input, hx)


class LSTMCell(RNNCellBase):
    """One step of an `LSTM`; the state is a pair (h, c)."""

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__(input_size, hidden_size, bias, 4, device, dtype)

    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        return self._step(CELLS["LSTM"], input, hx)


class GRUCell(RNNCellBase):
    """One step of a `GRU`."""

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__(input_size, hidden_size, bias, 3, device, dtype)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        return self._step(CELLS["GRU"], input, hx)
