"""`summary`: its arguments, and the sample that it runs."""

import copy
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from distnn.autograd import no_grad
from distnn.core import devices
from distnn.core.dtypes import get_default_dtype
from distnn.core.nesting import map_tensors, tensors_in
from distnn.core.random import Generator
from distnn.core.tensor import Tensor
from distnn.nn import Module
from distnn.nn.utils.measuring import Call, traced
from distnn.ops.random import rand
from distnn.utils.model_summary.layers import RowMaker
from distnn.utils.model_summary.table import COLUMNS, ROW_SETTINGS, Layout, ModelStatistics

_MODES = {None: False, "eval": False, "train": True, "same": None}


def summary(
    model: Module,
    input_size: Sequence[Any] | None = None,
    input_data: Any = None,
    batch_dim: int | None = None,
    cache_forward_pass: bool | None = None,
    col_names: Iterable[str] | None = None,
    col_width: int = 25,
    depth: int = 3,
    device: Any = None,
    dtypes: Sequence[Any] | None = None,
    mode: str | None = None,
    row_settings: Iterable[str] | None = None,
    verbose: int | None = None,
    **kwargs: Any,
) -> ModelStatistics:
    """Run the model once, leaving it and the random state as they were, and print a table of its layers.

    `input_size` is a shape, or a list of shapes with their `dtypes`; `batch_dim` adds an axis of 1 to each.
    `input_data` is instead a tensor, a sequence of arguments or a dict of keywords. `kwargs` also go to the model.
    With neither, the model does not run, and the table has only parameters.
    `mode` is "eval" (the default), "train" or "same". `verbose` is 0 to print nothing, or 2 to list each parameter.
    Nothing is cached, whatever `cache_forward_pass` says.
    """
    if not isinstance(model, Module):
        raise TypeError(f"summary takes an nn.Module, not {type(model).__name__}")
    if input_size is not None and input_data is not None:
        raise RuntimeError("give either input_size or input_data, not both")
    has_input = input_size is not None or input_data is not None
    if col_names is None:
        col_names = ("output_size", "num_params") if has_input else ("num_params",)
    columns = _among("col_names", col_names, COLUMNS)
    if not has_input and (lacking := {"input_size", "output_size", "mult_adds"}.intersection(columns)):
        raise ValueError(f"the columns {sorted(lacking)} need input_size or input_data")
    if col_width <= 0 or depth < 0:
        raise ValueError(f"col_width must be positive and depth not negative, but got {col_width=} and {depth=}")
    settings = _among("row_settings", ("depth",) if row_settings is None else row_settings, ROW_SETTINGS)
    _among("mode", [mode], _MODES)
    _among("verbose", [verbose], (None, 0, 1, 2))

    root, tensors = Call(model), []
    if has_input:
        if input_size is not None:
            input_data = _random_inputs(model, input_size, batch_dim, dtypes)
        tensors = tensors_in(input_data)
        root = _run(model, input_data, kwargs, device, _MODES[mode])
    layout = Layout(columns, col_width, depth, settings, lists_parameters=verbose == 2)
    input_bytes = sum(x.numel() * x.element_size() for x in tensors)
    statistics = ModelStatistics(RowMaker(root).row(root), [x.shape for x in tensors], input_bytes, layout)
    if verbose or (verbose is None and not hasattr(sys, "ps1")):  # a prompt shows the result by itself
        print(statistics)
    return statistics


def _among(name: str, given: Iterable[Any], choices: Collection[Any]) -> list[Any]:
    values = [given] if isinstance(given, str) else list(given)
    if unknown := [value for value in values if value not in choices]:
        raise ValueError(f"{name} can be {list(choices)}, but got {unknown[0]!r}")
    return values


def _shapes(input_size: Any) -> list[list[int]]:
    if isinstance(input_size, tuple | list) and input_size:
        if all(isinstance(part, tuple | list) for part in input_size):
            return [shape for part in input_size for shape in _shapes(part)]
        if all(isinstance(size, int) and size > 0 for size in input_size):
            return [list(input_size)]
    raise ValueError(f"input_size must be a shape of positive sizes, or a list of such shapes, but got {input_size!r}")


def _random_inputs(model: Module, input_size: Any, batch_dim: int | None, dtypes: Sequence[Any] | None) -> list[Tensor]:
    """Floats in [0, 1), or integer zeros, which any embedding accepts."""
    shapes, generator = _shapes(input_size), Generator()
    floats = next((x for x in model.parameters() if x.is_floating_point()), None)
    if dtypes is None:
        dtypes = [get_default_dtype() if floats is None else floats.dtype] * len(shapes)
    if len(dtypes) != len(shapes):
        raise ValueError(f"got {len(dtypes)} dtypes for {len(shapes)} inputs")
    if batch_dim is not None:
        for shape in shapes:
            shape.insert(batch_dim, 1)
    device = None if floats is None else floats.device
    return [rand(shape, generator=generator).to(device, dtype) for shape, dtype in zip(shapes, dtypes)]


@no_grad()
def _run(model: Module, input_data: Any, kwargs: dict[str, Any], device: Any, training: bool | None) -> Call:
    args: Sequence[Any]
    if isinstance(input_data, Mapping):
        args, kwargs = (), {**input_data, **kwargs}
    else:
        args = input_data if type(input_data) in (tuple, list) else (input_data,)
    if device is not None and any(x.device != devices.resolve(device) for x in model.parameters()):
        model = copy.deepcopy(model).to(device)
    # Copies, since a first layer may work in place.
    args, kwargs = map_tensors(lambda x: x.clone() if device is None else x.to(device, copy=True), (args, kwargs))
    try:
        with traced(model, training) as calls:
            model(*args, **kwargs)
    except Exception as error:
        given = [f"{x.dtype} {list(x.shape)}" for x in tensors_in((args, kwargs))]
        place = "".join(f" ({note})" for note in getattr(error, "__notes__", ()))
        raise RuntimeError(f"summary could not run the model on {given}: {error}{place}") from error
    return calls[0]
