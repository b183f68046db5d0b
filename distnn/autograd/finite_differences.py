"""Check gradients against finite differences."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from distnn.autograd.api import grad
from distnn.autograd.modes import enable_grad
from distnn.core import dtypes
from distnn.core.nesting import tensors_in
from distnn.core.tensor import Tensor


class GradcheckError(RuntimeError):
    pass


def _flat(tensor: Tensor) -> np.ndarray:
    return tensor.detach().double().numpy(force=True).flatten()


def _numerical(evaluate: Callable[[], list[Tensor]], source: Tensor, eps: float, sizes: list[int]) -> list[np.ndarray]:
    """For each output, a matrix (source's elements, output's elements). The source changes in place meanwhile."""
    data, matrices = source.data, [np.zeros((source.numel(), size)) for size in sizes]
    for row, place in enumerate(np.ndindex(*source.shape)):
        original, sides = data[place].item(), []
        try:
            for step in (eps, -eps):
                data[place] = original + step
                sides.append([_flat(output) for output in evaluate()])
        finally:
            data[place] = original
        for matrix, above, below in zip(matrices, *sides):
            matrix[row] = (above - below) / (2 * eps)
    return matrices


def _analytical(output: Tensor, sources: list[Tensor]) -> list[np.ndarray]:
    """For each source, a matrix (source's elements, output's elements)."""
    matrices = [np.zeros((source.numel(), output.numel())) for source in sources]
    for column, place in enumerate(np.ndindex(*output.shape) if output.requires_grad else ()):
        for matrix, part in zip(matrices, grad(output[place], sources, retain_graph=True, materialize_grads=True)):
            matrix[:, column] = _flat(part)
    return matrices


def _mismatch(
    func: Callable[..., Any], arguments: tuple[Any, ...], eps: float, atol: float, rtol: float, nondet_tol: float
) -> str | None:
    sources = {number: x for number, x in enumerate(arguments) if isinstance(x, Tensor) and x.requires_grad}
    if not sources:
        raise ValueError("gradcheck expects at least one input tensor to require gradient, but none of them do")
    for number, source in sources.items():
        if source.dtype is not dtypes.float64:
            warnings.warn(f"Input #{number} is {source.dtype}, not float64: the check will likely fail.", stacklevel=5)

    def evaluate() -> list[Tensor]:
        return [output for output in tensors_in(func(*arguments)) if output.is_floating_point()]

    outputs = evaluate()
    estimates = [
        _numerical(evaluate, source, eps, [output.numel() for output in outputs]) for source in sources.values()
    ]
    for index, output in enumerate(outputs):
        first, again = (_analytical(output, list(sources.values())) for _ in range(2))
        for number, estimate, exact, repeated in zip(sources, estimates, first, again):
            if not np.allclose(exact, estimate[index], rtol, atol):
                return (
                    f"Jacobian mismatch for output {index} with respect to input {number},\n"
                    f"numerical:{estimate[index]}\nanalytical:{exact}"
                )
            if not np.allclose(exact, repeated, 0, nondet_tol):
                return f"Backward is not reentrant: two runs gave different gradients for input {number}"
    return None


@enable_grad()
def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    fast_mode: bool = False,
) -> bool:
    """Whether the gradients of `func(*inputs)` agree with central differences. The check is always the full one."""
    fault = _mismatch(
        func, tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), eps, atol, rtol, nondet_tol
    )
    if fault and raise_exception:
        raise GradcheckError(fault)
    return fault is None


@enable_grad()
def gradgradcheck(func: Callable[..., Any], inputs: Any, grad_outputs: Any = None, **options: Any) -> bool:
    """`gradcheck` of the function's gradients, for the inputs and for `grad_outputs` (random by default)."""
    arguments = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)

    def outputs_of(values: Any) -> list[Tensor]:
        return [output for output in tensors_in(func(*values)) if output.requires_grad]

    if grad_outputs is None:
        grad_outputs = [
            output.new_empty(output.shape).uniform_(-1, 1).requires_grad_() for output in outputs_of(arguments)
        ]

    def gradients(*values: Any) -> tuple[Tensor, ...]:
        own, upstream = values[: len(arguments)], values[len(arguments) :]
        sources = [x for x in own if isinstance(x, Tensor) and x.requires_grad]
        return grad(outputs_of(own), sources, upstream, create_graph=True, materialize_grads=True)

    return gradcheck(gradients, (*arguments, *tensors_in(grad_outputs)), **options)
