"""Cut a model's layers into stages."""

import functools
import inspect
import itertools
import math
from collections.abc import Sequence
from typing import Any

from distnn.autograd import no_grad
from distnn.core.placement import placement_of
from distnn.core.tensor import Tensor
from distnn.nn import Embedding, EmbeddingBag, Module, ModuleList, Sequential
from distnn.nn.utils.measuring import multiply_adds, traced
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
    kind: type = type(layer)
    return layer(*value) if isinstance(value, tuple) and _requires_several(kind) else layer(value)


@functools.cache
def _requires_several(kind: Any) -> bool:
    parameters = list(inspect.signature(kind.forward).parameters.values())[1:]
    return sum(each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters) > 1


def _whole_size(parameter: Tensor) -> int:
    return math.prod(whole_shape(parameter.shape, placement_of(parameter)))


@no_grad()
def _costs(model: Sequential, sample: Any) -> list[int]:
    """Each layer's multiply-adds on `sample`. Without one, its weights, but for those that are only looked up."""
    if sample is None:
        computing = [[x for x in layer.modules() if not isinstance(x, Embedding | EmbeddingBag)] for layer in model]
        return [sum(_whole_size(x) for part in parts for x in part.parameters(recurse=False)) for parts in computing]
    with traced(model) as calls:
        functools.reduce(lambda value, layer: call_layer(layer, value), model, sample)
    return [sum(multiply_adds(part, _whole_size) for part in call.walk()) for call in calls]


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
        starts = _balanced(_costs(model, sample), stages)
    else:
        numbers = {name: number for number, (name, _) in enumerate(layers)}
        starts = [numbers.get(point, -1) if isinstance(point, str) else point for point in split_at]
        if len(starts) != stages - 1 or any(a >= b for a, b in itertools.pairwise([0, *starts, len(layers)])):
            raise ValueError(
                f"split_at must name, in order, the first layer of each of the {stages - 1} later stages, "
                f"among {list(numbers)[1:]}; got {list(split_at)}"
            )
    return [layers[start:stop] for start, stop in itertools.pairwise([0, *starts, len(layers)])]
