"""Run one rank's part of a schedule."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from distnn import distributed as dist
from distnn.autograd.engine import finish_deferred, run_backward
from distnn.autograd.graph import node_of
from distnn.autograd.modes import mode
from distnn.core.nesting import map_tensors, tensors_in
from distnn.core.tensor import Tensor
from distnn.ops.creation import ones_like
from distnn.parallel.pipelining.partition import Layers, call_layer
from distnn.parallel.pipelining.schedules import BACKWARD, FORWARD, INPUT, Action

_HINT = "passing a micro-batch between pipeline stages; every stage must make the same calls of the pipeline"


class Execution:
    """`finish(output, microbatch)` turns the last stage's output into the loss to differentiate, or keeps it."""

    def __init__(
        self,
        own: Mapping[int, Layers],
        stages: int,
        group: dist.ProcessGroup,
        inputs: Sequence[Any],
        finish: Callable[[Any, int], Any],
    ) -> None:
        self._own, self._stages, self._group, self._inputs, self._finish = own, stages, group, inputs, finish
        self._inbox: dict[tuple[Any, ...], Any] = {}
        self._graphs: dict[tuple[int, int], tuple[list[Tensor], list[Any]]] = {}  # received leaves, results' nodes
        self._deferred: dict[tuple[int, int], list[Any]] = {}

    def run(self, actions: Sequence[Action]) -> None:
        for kind, stage, microbatch in actions:
            if kind == FORWARD:
                self._forward(stage, microbatch)
            elif kind in (BACKWARD, INPUT):
                self._backward(stage, microbatch, defers=kind == INPUT)
            else:
                finish_deferred(self._deferred.pop((stage, microbatch)))

    def _peer(self, stage: int) -> int:
        return dist.get_global_rank(self._group, stage % dist.get_world_size(self._group))

    def _send(self, kind: str, stage: int, microbatch: int, payload: Any) -> None:
        if stage in self._own:
            self._inbox[kind, stage, microbatch] = payload
        else:
            dist.send_object_list([(kind, stage, microbatch), payload], self._peer(stage), self._group)

    def _receive(self, kind: str, stage: int, microbatch: int, source: int) -> Any:
        """With several stages a rank, messages can come in another order than they are needed in."""
        while (kind, stage, microbatch) not in self._inbox:
            message: list[Any] = [None, None]
            with dist.hint(_HINT):
                dist.recv_object_list(message, self._peer(source), self._group)
            self._inbox[message[0]] = message[1]
        return self._inbox.pop((kind, stage, microbatch))

    def _forward(self, stage: int, microbatch: int) -> None:
        leaves: list[Tensor] = []
        if stage == 0:
            value = self._inputs[microbatch]
        else:
            value, tracked = self._receive(FORWARD, stage, microbatch, stage - 1)
            leaves = [leaf.detach().requires_grad_(flag) for leaf, flag in zip(tensors_in(value), tracked)]
            # A layer may work in place on its input, which a leaf forbids.
            inner = iter(leaf.clone() if leaf.requires_grad else leaf for leaf in leaves)
            value = map_tensors(lambda _: next(inner), value)
        for _, layer in self._own[stage]:
            value = call_layer(layer, value)
        if stage + 1 == self._stages:
            value = self._finish(value, microbatch)
        else:
            payload = map_tensors(Tensor.detach, value), [result.requires_grad for result in tensors_in(value)]
            self._send(FORWARD, stage + 1, microbatch, payload)
        if mode.enabled:
            self._graphs[stage, microbatch] = leaves, tensors_in(value)

    def _backward(self, stage: int, microbatch: int, defers: bool) -> None:
        leaves, results = self._graphs.pop((stage, microbatch))
        is_last = stage + 1 == self._stages
        grads = list(map(ones_like, results)) if is_last else self._receive(BACKWARD, stage, microbatch, stage + 1)
        roots = [(node, grad) for node, grad in zip(map(node_of, results), grads) if node and grad is not None]
        del results, grads
        if defers:
            deferred = self._deferred[stage, microbatch] = []
            run_backward(roots, False, False, [leaf._node for leaf in leaves if leaf.requires_grad], deferred=deferred)
        else:
            run_backward(roots, False, False)
        if stage:
            self._send(BACKWARD, stage - 1, microbatch, [leaf.grad for leaf in leaves])
