"""Derivatives of whole functions. `inputs` is a tensor or a tuple of them, and so are a function's results."""

import itertools
from collections.abc import Callable
from typing import Any

from distnn.autograd.api import grad
from distnn.autograd.modes import enable_grad
from distnn.core.nesting import map_tensors, tensors_in
from distnn.core.tensor import Tensor


def _tracked(inputs: Any, create_graph: bool) -> list[Tensor]:
    return [
        x.view(x.shape) if create_graph and x.requires_grad else x.detach().requires_grad_() for x in tensors_in(inputs)
    ]


def _shaped_like(model: Any, parts: Any) -> Any:
    return parts[0] if isinstance(model, Tensor) else tuple(parts)


def _pulled_back(
    outputs: list[Tensor], sources: list[Tensor], vectors: Any, create_graph: bool, strict: bool
) -> tuple[Tensor, ...]:
    pairs = [pair for pair in zip(outputs, vectors, strict=True) if strict or pair[0].requires_grad]
    roots, sent = [output for output, _ in pairs], [vector for _, vector in pairs]
    return grad(roots, sources, sent, retain_graph=True, create_graph=create_graph, materialize_grads=not strict)


@enable_grad()
def vjp(
    func: Callable[..., Any], inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> tuple[Any, Any]:
    """(the function's results, `v` times its Jacobian)"""
    sources = _tracked(inputs, create_graph)
    results = func(*sources)
    outputs = tensors_in(results)
    products = _pulled_back(
        outputs, sources, [None] * len(outputs) if v is None else tensors_in(v), create_graph, strict
    )
    return results if create_graph else map_tensors(Tensor.detach, results), _shaped_like(inputs, products)


@enable_grad()
def jacobian(
    func: Callable[..., Any], inputs: Any, create_graph: bool = False, strict: bool = False, vectorize: bool = False
) -> Any:
    """For each result and each input, a tensor of shape (*result's, *input's). `vectorize` changes nothing."""
    sources = _tracked(inputs, create_graph)
    results, blocks = func(*sources), []
    for output in tensors_in(results):
        rows = [x.new_zeros(output.shape + x.shape) for x in sources]
        for place in itertools.product(*map(range, output.shape)):
            for row, part in zip(rows, _pulled_back([output[place]], sources, [None], create_graph, strict)):
                row[place] = part
        blocks.append(_shaped_like(inputs, rows))
    return _shaped_like(results, blocks)


def hessian(
    func: Callable[..., Tensor], inputs: Any, create_graph: bool = False, strict: bool = False, vectorize: bool = False
) -> Any:
    """The second derivatives of a function with one number as its result."""

    def gradient(*sources: Tensor) -> Any:
        return _shaped_like(inputs, _pulled_back([func(*sources)], list(sources), [None], True, strict))

    return jacobian(gradient, inputs, create_graph, strict)
