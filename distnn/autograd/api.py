"""`backward` and `grad`."""

import weakref
from collections.abc import Sequence
from typing import Any

from distnn.autograd.engine import run_backward
from distnn.autograd.graph import Node, node_of
from distnn.core.binding import method
from distnn.core.tensor import Tensor, wrap

Tensors = Tensor | Sequence[Tensor]
Gradients = Tensor | Sequence[Tensor | None] | None


def _listed(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _root(number: int, output: Tensor, gradient: Tensor | None) -> tuple[Node, Tensor]:
    node = node_of(output)
    if node is None:
        raise RuntimeError(f"element {number} of tensors does not require grad and does not have a grad_fn")
    array = output._array
    if gradient is None:
        if array.size != 1:
            raise RuntimeError(
                f"grad can be implicitly created only for scalar outputs, not for shape {list(array.shape)}"
            )
        ones = output._device.kernels.empty(array.shape, array.dtype)
        ones.fill(1)
        return node, wrap(ones, output._device)
    if not isinstance(gradient, Tensor):
        raise TypeError(f"gradients can be either Tensors or None, but got {type(gradient).__name__}")
    if gradient._array.shape != array.shape:
        raise RuntimeError(
            f"Mismatch in shape: grad_output[{number}] has a shape of {gradient.shape} "
            f"and output[{number}] has a shape of {output.shape}."
        )
    return node, gradient


def _roots(outputs: Tensors, gradients: Gradients) -> list[tuple[Node, Tensor]]:
    tensors = _listed(outputs)
    given = [None] * len(tensors) if gradients is None else _listed(gradients)
    if len(given) != len(tensors):
        raise RuntimeError(f"got {len(tensors)} tensors and {len(given)} gradients")
    return [_root(number, *pair) for number, pair in enumerate(zip(tensors, given))]


def _nodes(inputs: list[Tensor]) -> list[Any]:
    nodes = [node_of(tensor) for tensor in inputs]
    if not nodes:
        raise RuntimeError("`inputs` cannot be empty")
    if None in nodes:
        raise RuntimeError(f"One of the differentiated Tensors does not require grad: input {nodes.index(None)}")
    return nodes


def backward(
    tensors: Tensors,
    grad_tensors: Gradients = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensors | None = None,
) -> None:
    """Add the gradients of `tensors` to the `.grad` of every leaf, or only of `inputs`."""
    wanted = None
    if inputs is not None:
        inputs = _listed(inputs)
        wanted = _nodes(inputs)
        for node, tensor in zip(wanted, inputs):
            node.retainer = node.retainer or weakref.ref(tensor)
    retains = create_graph if retain_graph is None else retain_graph
    run_backward(_roots(tensors, grad_tensors), retains, create_graph, wanted)


@method("backward")
def _backward_method(
    self: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensors | None = None,
) -> None:
    if inputs is None:
        run_backward([_root(0, self, gradient)], create_graph if retain_graph is None else retain_graph, create_graph)
    else:
        backward(self, gradient, retain_graph, create_graph, inputs)


def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Gradients = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    *,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """The gradients of `outputs` for `inputs`. No `.grad` changes. `only_inputs` has no effect, as in PyTorch."""
    inputs = _listed(inputs)
    nodes, retains = _nodes(inputs), create_graph if retain_graph is None else retain_graph
    found = run_backward(_roots(outputs, grad_outputs), retains, create_graph, set(nodes), accumulate=False)
    grads = [found.get(node) for node in nodes]
    for number, (gradient, tensor) in enumerate(zip(grads, inputs)):
        if gradient is None and materialize_grads:
            grads[number] = tensor.new_zeros(tensor.shape).requires_grad_(create_graph)
        elif gradient is None and not allow_unused:
            raise RuntimeError(
                f"The differentiated Tensor at index {number} appears to not have been used in the graph. "
                "Set allow_unused=True if this is the desired behavior."
            )
    return tuple(grads)


class _IsTensor(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, Tensor)


class Variable(metaclass=_IsTensor):
    """PyTorch's old name for a tensor in a graph. Calling it gives a detached alias."""

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Any:
        return data.detach().requires_grad_(requires_grad)
