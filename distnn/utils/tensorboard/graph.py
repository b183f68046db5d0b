"""A model's graph for TensorBoard: the ops that autograd records, grouped by the modules that ran them."""

import collections
from typing import Any

from distnn.autograd import enable_grad
from distnn.autograd.engine import nodes_behind
from distnn.autograd.graph import Node, Port, next_sequence, node_of
from distnn.core.nesting import map_tensors, tensors_in
from distnn.core.tensor import Tensor
from distnn.nn import Module
from distnn.nn.utils.measuring import Call, traced
from distnn.utils.tensorboard.library import graph_pb2


def _scopes(call: Call, scope: str, names: dict[Module, str]) -> dict[int, str]:
    """By a node's sequence number, the path of the innermost module that was running."""
    found = dict.fromkeys(call.nodes, scope)
    for child in call.children:
        name = names[child.module].removeprefix(f"{names[call.module]}.")
        found |= _scopes(child, f"{scope}/{type(child.module).__name__}[{name}]", names)
    return found


@enable_grad()
def graph_of(model: Module, input_to_model: Any) -> Any:
    graph = graph_pb2.GraphDef(versions={"producer": 22})
    titles: dict[Node, str] = {}
    uses: collections.Counter[str] = collections.Counter()

    def add(title: str, op: str, inputs: list[str], shape: Any) -> str:
        uses[title] += 1
        entry = graph.node.add(name=title if uses[title] == 1 else f"{title}_{uses[title]}", op=op, input=inputs)
        if shape is not None:
            entry.attr["_output_shapes"].list.shape.add(dim=[{"size": size} for size in shape])
        return entry.name

    def tracked(tensor: Tensor) -> Tensor:
        title = add("input/x", "Input", [], tensor.shape)
        if not tensor.is_floating_point():
            return tensor.clone()
        twin = tensor.detach().requires_grad_().clone()  # no leaf, since a first layer may work in place
        titles[twin._node] = title
        return twin

    args = input_to_model if type(input_to_model) in (tuple, list) else (input_to_model,)
    args, oldest = map_tensors(tracked, args), next_sequence()
    with traced(model) as calls:
        outputs = tensors_in(model(*args))
    roots = [node_of(output) for output in outputs]
    scopes = _scopes(calls[0], type(model).__name__, {module: name for name, module in model.named_modules()})
    parameters = {x._node: name.rpartition(".")[2] for name, x in model.named_parameters()}
    for node in reversed(nodes_behind(set(filter(None, roots)), oldest)[0]):
        scope = scopes.get(node.sequence, type(model).__name__)
        parents = list(filter(None, node.parents))
        if type(node) is Port:
            titles[node] = titles[parents[0]]
            continue
        for parent in parents:
            if parent not in titles:
                titles[parent] = add(f"{scope}/{parameters.get(parent, 'tensor')}", "Parameter", [], parent.shape)
        op = node.name().removesuffix("0").removesuffix("Backward")
        titles[node] = add(f"{scope}/{op}", op, [titles[parent] for parent in parents], node.shape)
    for output, root in zip(outputs, roots):
        add("output/y", "Output", [titles[root]] if root in titles else [], output.shape)
    return graph
