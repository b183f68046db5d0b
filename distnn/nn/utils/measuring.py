"""Run a model on a sample, without changing it, to learn its layers' shapes and multiply-adds."""

import contextlib
import dataclasses
import math
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from distnn.autograd.graph import next_sequence
from distnn.core.nesting import tensors_in
from distnn.core.random import get_rng_state, set_rng_state
from distnn.core.tensor import Tensor
from distnn.nn.modules import Embedding, EmbeddingBag, Module, MultiheadAttention

Shape = list[int]

_WEIGHT_NORM_GAINS = ("weight_g", ".original0")  # they scale the weight once, whatever the input


@dataclasses.dataclass(eq=False)
class Call:
    """One call of a module, with the calls that it made."""

    module: Module
    inputs: dict[int | str, Shape] = dataclasses.field(default_factory=dict)  # each argument's first tensor
    output: Shape | None = None  # the first tensor
    output_bytes: int = 0
    children: list["Call"] = dataclasses.field(default_factory=list)
    nodes: range = range(0)  # the sequence numbers of the autograd nodes that it made

    def walk(self) -> Iterator["Call"]:
        yield self
        for child in self.children:
            yield from child.walk()


def layers_of(module: Module) -> dict[str, Module]:
    """Its children, but for those that only compute its weights."""
    return {name: child for name, child in module.named_children() if name != "parametrizations"}


@contextlib.contextmanager
def unchanged(model: Module) -> Iterator[None]:
    """Afterwards the modules have their modes, buffers, hooks and other attributes back, and generators their state."""
    modules = list(model.modules())
    # All attributes, not only buffers: a cached table must go back together with its recorded length.
    tables = [table for module in modules for table in (vars(module), *vars(module).values()) if type(table) is dict]
    contents = [table.copy() for table in tables]
    states = get_rng_state(), random.getstate(), np.random.get_state()
    stand_ins = {buffer: buffer.detach().clone() for buffer in model.buffers()}
    try:
        for module in modules:
            module._buffers.update({name: stand_ins[x] for name, x in module._buffers.items() if x is not None})
        yield
    finally:
        for table, content in zip(tables, contents):
            table.clear()
            table.update(content)
        set_rng_state(states[0])
        random.setstate(states[1])
        np.random.set_state(states[2])


@contextlib.contextmanager
def traced(model: Module, training: bool | None = False) -> Iterator[list[Call]]:
    """Collects the outermost calls of the model's modules, and leaves it `unchanged`. None keeps the modes."""
    outermost: list[Call] = []
    running: list[Call] = []

    def enter(module: Module, args: Any, kwargs: Any) -> None:
        call = Call(module, nodes=range(next_sequence(), 0))
        for key, value in (*enumerate(args), *kwargs.items()):
            if tensors := tensors_in(value):
                call.inputs[key] = list(tensors[0].shape)
        (running[-1].children if running else outermost).append(call)
        running.append(call)

    def leave(module: Module, args: Any, output: Any) -> None:
        call = running.pop()
        call.nodes = range(call.nodes.start, next_sequence())
        if tensors := tensors_in(output):
            call.output, call.output_bytes = list(tensors[0].shape), tensors[0].numel() * tensors[0].element_size()
        elif (error := sys.exception()) and not hasattr(error, "__notes__"):
            error.add_note(f"in {type(module).__name__}, on inputs of shape {list(call.inputs.values())}")

    with unchanged(model):
        layers = [model]
        for layer in layers:
            layers += layers_of(layer).values()
        for layer in dict.fromkeys(layers):
            layer.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
            layer.register_forward_hook(leave, always_call=True)
        if training is not None:
            model.train(training)
        yield outermost


def multiply_adds(call: Call, size_of: Callable[[Tensor], int] = Tensor.numel) -> int:
    """Those of the module itself, without its children's. A bias counts as one more weight.

    A layer with a weight matrix applies its parameters at each position of its output; any other, once a sample.
    """
    module, output = call.module, call.output
    if not output or isinstance(module, Embedding | EmbeddingBag):
        return 0
    if isinstance(module, MultiheadAttention):
        return _of_attention(call, module, output)
    named = dict(module.named_parameters(recurse=not call.children))
    if call.children:  # its other parameters are such things as position tables
        named = {name: x for name, x in named.items() if "weight" in name or "bias" in name}
    used = [x for name, x in named.items() if not name.endswith(_WEIGHT_NORM_GAINS)]
    weights = sum(size_of(x) for x in used if x.ndim > 1)
    vectors = sum(size_of(x) for x in used if x.ndim <= 1)
    if not weights:
        return vectors * output[0]
    positions = _positions(module, output)
    if getattr(module, "transposed", False):  # each input is spread over a window
        return weights * _positions(module, next(iter(call.inputs.values()))) + vectors * positions
    return (weights + vectors) * positions


def _positions(module: Module, shape: Shape) -> int:
    """The number of feature vectors."""
    is_convolution = hasattr(module, "out_channels") and isinstance(getattr(module, "kernel_size", None), tuple)
    features = shape[-1 - len(module.kernel_size)] if is_convolution else shape[-1]
    return math.prod(shape) // max(features, 1)


def _of_attention(call: Call, module: MultiheadAttention, output: Shape) -> int:
    key = call.inputs.get(1) or call.inputs["key"]
    key_length = key[1 if module.batch_first and len(key) == 3 else 0]
    queries, keys, width = math.prod(output[:-1]), math.prod(key[:-1]), module.embed_dim
    biases = 0 if module.in_proj_bias is None else 2
    projections = width * (queries * (2 * width + biases) + keys * (module.kdim + module.vdim + biases))
    return projections + 2 * queries * key_length * width
