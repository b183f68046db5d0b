"""Activation checkpointing: keep a function's inputs, and compute its activations again during backward."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from distnn.autograd.engine import nodes_behind, run_region
from distnn.autograd.graph import Node, Saved, connect, next_sequence, node_of
from distnn.autograd.modes import mode, setting
from distnn.core.nesting import map_tensors, tensors_in
from distnn.core.random import get_rng_state, set_rng_state


class _Recomputation(Node):
    """Stands for a whole region of the graph. `backward` runs the region's function; `saved` guards its inputs."""

    __slots__ = ("oldest", "output_shapes")
    oldest: int
    output_shapes: list[Any]

    def name(self) -> str:
        return "CheckpointFunctionBackward"

    def release(self) -> None:
        self.saved = self.backward = None

    def run(self, grad: Any, needs: Sequence[Any]) -> Sequence[Any]:
        if self.saved is None:
            raise self.freed()
        for guard in self.saved:
            guard.check(self)
        outputs = tensors_in(self.backward())
        if [output.shape for output in outputs] != self.output_shapes:
            raise RuntimeError(
                f"checkpoint: the function gave tensors of shapes {self.output_shapes} in the forward pass, "
                f"but {[output.shape for output in outputs]} when it ran again"
            )
        roots = [(node, part) for number, part in grad.items() if (node := node_of(outputs[number])) is not None]
        del outputs
        return run_region(roots, self.oldest, needs)


def _replay(function: Callable[..., Any], args: Any, kwargs: Any, preserve_rng_state: bool) -> Callable[[], Any]:
    """A call that repeats `function` under the random state and the settings of this moment."""
    random_state = get_rng_state() if preserve_rng_state else None
    settings = {"enabled": True, "autocast": mode.autocast, "batch_peers": mode.batch_peers}

    def replay() -> Any:
        later_state = get_rng_state()
        try:
            set_rng_state(later_state if random_state is None else random_state)
            with setting(**settings):
                return function(*args, **kwargs)
        finally:
            if random_state is not None:
                set_rng_state(later_state)

    return replay


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    **kwargs: Any,
) -> Any:
    """`function(*args, **kwargs)`, without keeping what its backward pass needs.

    There is one implementation, whatever `use_reentrant` says. Like PyTorch's non-reentrant one, it works with
    `autograd.grad`, second derivatives, nested inputs and outputs, and tensors that the function closes over.
    """
    if not mode.enabled:
        return function(*args, **kwargs)
    guards = [Saved(tensor) for tensor in tensors_in((args, kwargs))]
    replay, oldest = _replay(function, args, kwargs, preserve_rng_state), next_sequence()
    result = function(*args, **kwargs)
    outputs = tensors_in(result)
    roots = dict.fromkeys(node for output in outputs if (node := node_of(output)) is not None)
    inner = dict.fromkeys(nodes_behind(roots, oldest)[0])
    if not inner:
        return result
    boundary = dict.fromkeys(parent for node in inner for parent in node.parents if parent and parent not in inner)
    node = _Recomputation(replay, list(boundary), guards, None)
    node.oldest, node.output_shapes = oldest, [output.shape for output in outputs]
    cut = [output.detach() if output._node in inner else None for output in outputs]
    connect(cut, node)
    replacements = iter(output if new is None else new for output, new in zip(outputs, cut))
    return map_tensors(lambda _: next(replacements), result)


def checkpoint_sequential(
    functions: Iterable[Callable[[Any], Any]],
    segments: int,
    input: Any,
    use_reentrant: bool | None = None,
    *,
    preserve_rng_state: bool = True,
) -> Any:
    """Run layers in order, checkpointing each of `segments` equal runs of them but the last."""
    layers = list(functions)
    if not 1 <= segments <= len(layers):
        raise ValueError(f"cannot cut {len(layers)} layers into {segments} segments")

    def run(value: Any, start: int, stop: int) -> Any:
        for layer in layers[start:stop]:
            value = layer(value)
        return value

    size = len(layers) // segments
    for start in range(0, size * (segments - 1), size):
        input = checkpoint(run, input, start, start + size, preserve_rng_state=preserve_rng_state)
    return run(input, size * (segments - 1), len(layers))
