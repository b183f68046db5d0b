"""Let a device's fused kernel stand in for a composition of ops."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from distnn.autograd.engine import run_region
from distnn.autograd.graph import Node, Saved, connect, next_sequence, node_of, parents_of
from distnn.autograd.modes import mode
from distnn.core.tensor import Tensor, wrap_result

Definition = TypeVar("Definition", bound=Callable[..., Any])


def fused(name: str) -> Callable[[Definition], Definition]:
    """The decorated composition defines the op. It runs when the first argument's device has no kernel of this name
    (see `distnn_kernels.fusion`), when that kernel declines, and to give gradients under `create_graph`.

    Arguments are positional and already checked: kernels trust their shapes, dtypes and devices.
    """

    def decorate(definition: Any) -> Any:
        @functools.wraps(definition)
        def run(*arguments: Any) -> Any:
            device = arguments[0]._device
            kernel = device.kernels.FUSED.get(name)
            if kernel is None:
                return definition(*arguments)
            tensors = [x if isinstance(x, Tensor) else None for x in arguments]
            parents = parents_of(tensors)
            arrays = [x if tensor is None else tensor._array for x, tensor in zip(arguments, tensors)]
            outcome = kernel.forward(parents or [None] * len(arguments), *arrays)
            if outcome is None:
                return definition(*arguments)
            made, kept = outcome
            several = type(made) is tuple
            results = [wrap_result(array, device) for array in (made if several else (made,))]
            if parents is not None:
                saved = [x if tensor is None else Saved(tensor) for x, tensor in zip(arguments, tensors)]
                node = _FusedNode(definition, parents, saved, None if several else made)
                node.kernel, node.kept, node.device, node.result_count = kernel, kept, device, len(results)
                node.guards = [
                    saved[index] for index in kernel.reads if index != "result" and tensors[index] is not None
                ]
                if "result" in kernel.reads:
                    node.guards += [Saved(result, is_result=True) for result in results]
                if several:
                    connect(results, node)
                else:
                    results[0]._node = node
            return tuple(results) if several else results[0]

        return run

    return decorate


class _FusedNode(Node):
    """`backward` is the op's definition, and `saved` its arguments."""

    __slots__ = ("device", "guards", "kept", "kernel", "result_count")
    device: Any
    guards: list[Saved]
    kept: Any
    kernel: Any
    result_count: int

    def name(self) -> str:
        return self.backward.__name__.title().replace("_", "") + "Backward0"

    def release(self) -> None:
        self.saved = self.kept = None
        self.guards = []

    def run(self, grad: Any, needs: Sequence[Any]) -> Sequence[Any]:
        if self.saved is None:
            raise self.freed()
        if mode.enabled:
            return self._differentiate_definition(grad if type(grad) is dict else {0: grad}, needs, self.saved)
        for guard in self.guards:
            guard.check(self)
        if type(grad) is dict:
            arriving = [grad[number]._array if number in grad else None for number in range(self.result_count)]
        else:
            arriving = grad._array
        arrays = self.kernel.backward(arriving, needs, self.kept)
        return [None if array is None else wrap_result(array, self.device) for array in arrays]

    def _differentiate_definition(
        self, grads: dict[int, Tensor], needs: Sequence[Any], saved: Sequence[Any]
    ) -> list[Any]:
        arguments = [item.unpack(self) if type(item) is Saved else item for item in saved]
        # Each argument gets a node of its own, so that a tensor passed twice, or derived from another, counts once.
        arguments = [x.view(x.shape) if need else x for x, need in zip(arguments, needs)]
        nodes: list[Any] = [x._node if need else None for x, need in zip(arguments, needs)]
        oldest = next_sequence()
        results = self.backward(*arguments)
        results = results if type(results) is tuple else (results,)
        roots = [(node, grad) for number, grad in grads.items() if (node := node_of(results[number])) is not None]
        return run_region(roots, oldest, nodes)
