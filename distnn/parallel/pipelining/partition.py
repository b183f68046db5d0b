"""Cut a model's layers into stages."""

import functools
import inspect
import itertools
import math
from collections.abc import Sequence
from typing import Any

from distnn.autograd import no_grad
from distnn.core.nesting import tensors_in
from distnn.core.placement import placement_of
from distnn.nn import Embedding, EmbeddingBag, Module, ModuleList, Sequential
from distnn.parallel.splits import whole_shape

Layers = list[tuple[str, Module]]


def as_sequential(model: Any) -> Sequential:
    if isinstance(model, list | tuple | ModuleList):
        return Sequential(*model)
    if not isinstance(model, Sequential) or type(model).forward is not Sequential.forward:
        raise TypeError(
            f"a pipeline takes an nn.Sequential or a list of stages, since it must know the order of the layers; "
            f"got a {type(model).__name__} with a forward of its own"
        )
    return model


def call_layer(layer: Module, value: Any) -> Any:
    """A tuple is one argument, as in a Sequential, unless the layer's `forward` requires several."""
    return layer(*value) if isinstance(value, tuple) and _requires_several(type(layer)) else layer(value)


@functools.cache
def _requires_several(kind: Any) -> bool:
    parameters = list(inspect.signature(kind.forward).parameters.values())[1:]
    return sum(each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters) > 1


def _weights(module: Module) -> int:
    if isinstance(module, Embedding | EmbeddingBag):  # a lookup costs next to nothing
        return 0
    return sum(math.prod(whole_shape(x.shape, placement_of(x))) for x in module.parameters(recurse=False))


@no_grad()
def _uses(model: Sequential, sample: Any) -> dict[Module, float]:
    """How often each module applies its weights to `sample`: once for each position of its output."""
    uses: dict[Module, float] = {}

    def note(module: Module, args: Any, output: Any) -> None:
        for result in tensors_in(output)[:1]:
            features = getattr(module, "out_channels", result.shape[-1] if result.ndim else 1)
            uses[module] = result.numel() / max(features, 1)

    modes = {module: module.training for module in model.modules()}
    handles = [module.register_forward_hook(note) for module in modes]
    try:
        functools.reduce(lambda value, layer: call_layer(layer, value), model.eval(), sample)
    finally:
        for (module, training), handle in zip(modes.items(), handles):
            module.training = training
            handle.remove()
    return uses


def _balanced(costs: Sequence[float], stages: int) -> list[int]:
    """The first layer of each stage but the first, such that the stages' costs are as even as can be."""
    totals = [0, *itertools.accumulate(costs)]
    best: dict[int, tuple[float, list[int]]] = {0: (0, [])}  # by the number of layers used: (sum of squares, starts)
    for _ in range(stages):
        best = {
            stop: min(
                (cost + (totals[stop] - totals[start]) ** 2, [*starts, start])
                for start, (cost, starts) in best.items()
                if start < stop
            )
            for stop in range(min(best) + 1, len(costs) + 1)
        }
    return best[len(costs)][1][1:]


def partition(model: Sequential, stages: int, split_at: Sequence[int | str] | None, sample: Any) -> list[Layers]:
    layers: Layers = list(model._modules.items())
    if stages > len(layers):
        raise ValueError(f"cannot make {stages} pipeline stages out of {len(layers)} layers")
    if split_at is None:
        uses = {} if sample is None else _uses(model, sample)
        costs = [
            sum(_weights(part) * uses.get(part, uses.get(layer, 1)) for part in layer.modules()) for _, layer in layers
        ]
        starts = _balanced(costs, stages)
    else:
        numbers = {name: number for number, (name, _) in enumerate(layers)}
        starts = [numbers.get(point, -1) if isinstance(point, str) else point for point in split_at]
        if len(starts) != stages - 1 or any(a >= b for a, b in itertools.pairwise([0, *starts, len(layers)])):
            raise ValueError(
                f"split_at must name, in order, the first layer of each of the {stages - 1} later stages, "
                f"among {list(numbers)[1:]}; got {list(split_at)}"
            )
    return [layers[start:stop] for start, stop in itertools.pairwise([0, *starts, len(layers)])]
