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
            parents, arrays = parents_of(arguments), []
            for x in arguments:
                arrays.append(x._array if isinstance(x, Tensor) else x)
            outcome = kernel.forward(parents or (None,) * len(arguments), *arrays)
            if outcome is None:
                return definition(*arguments)
            made, kept = outcome
            several = type(made) is tuple
            results = tuple([wrap_result(array, device) for array in made]) if several else (wrap_result(made, device),)
            if parents is not None:
                saved = [Saved(x) if isinstance(x, Tensor) else x for x in arguments]
                node = _FusedNode(definition, parents, saved, None if several else made)
                node.kernel, node.kept, node.device, node.result_count = kernel, kept, device, len(results)
                node.result_guards = [Saved(x, is_result=True) for x in results] if "result" in kernel.reads else []
                if several:
                    connect(results, node)
                else:
                    results[0]._node = node
            return results if several else results[0]

        return run

    return decorate


class _FusedNode(Node):
    """`backward` is the op's definition, and `saved` its arguments."""

    __slots__ = ("device", "kept", "kernel", "result_count", "result_guards")
    device: Any
    result_guards: list[Saved]
    kept: Any
    kernel: Any
    result_count: int

    def name(self) -> str:
        return self.backward.__name__.title().replace("_", "") + "Backward0"

    def release(self) -> None:
        self.saved = self.kept = None
        self.result_guards = []

    def run(self, grad: Any, needs: Sequence[Any]) -> Sequence[Any]:
        if self.saved is None:
            raise self.freed()
        if mode.enabled:
            return self._differentiate_definition(grad if type(grad) is dict else {0: grad}, needs, self.saved)
        for index in self.kernel.reads:
            for guard in self.result_guards if index == "result" else (self.saved[index],):
                if type(guard) is Saved:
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
