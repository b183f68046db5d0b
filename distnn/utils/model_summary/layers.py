"""The rows of a summary."""

import collections
import dataclasses
from collections.abc import Iterator

from distnn.core.tensor import Tensor
from distnn.nn import Module
from distnn.nn.utils.measuring import Call, Shape, layers_of, multiply_adds


@dataclasses.dataclass(eq=False)
class LayerInfo:
    """One call of a layer, or a layer that was not called. `num_params` and `macs` include those of its children."""

    module: Module
    var_name: str
    depth: int
    depth_index: int
    is_recursive: bool  # the layer has an earlier row
    input_size: Shape
    output_size: Shape
    output_bytes: int
    own_macs: int
    # The parameters that count towards the totals here: its own, unless an earlier row has them.
    counted: dict[str, Tensor]
    children: list["LayerInfo"] = dataclasses.field(default_factory=list)

    @property
    def class_name(self) -> str:
        return type(self.module).__name__

    @property
    def num_params(self) -> int:
        return sum(parameter.numel() for parameter in self.module.parameters())

    @property
    def macs(self) -> int:
        return sum(row.own_macs for row in self.walk())

    def walk(self) -> Iterator["LayerInfo"]:
        yield self
        for child in self.children:
            yield from child.walk()


def own_parameters(module: Module) -> dict[str, Tensor]:
    """With those from which parametrizations compute its weights."""
    named: dict[str, Tensor] = dict(module.named_parameters(recurse=False))
    if "parametrizations" in module._modules:
        named.update(module.parametrizations.named_parameters("parametrizations"))
    return named


class RowMaker:
    """Puts calls in the order that they were made, each within the module that holds it."""

    def __init__(self, root: Call) -> None:
        self._called = {call.module for call in root.walk()}
        self._shown: set[Module] = set()
        self._rows_at_depth: collections.Counter[int] = collections.Counter()
        self._counted: set[Tensor] = set()
        self._names = {child: name for module in root.module.modules() for name, child in module.named_children()}

    def row(self, call: Call, depth: int = 0) -> LayerInfo:
        module = call.module
        is_recursive = module in self._shown
        self._rows_at_depth[depth] += 1
        self._shown.add(module)
        counted = {}
        for name, parameter in own_parameters(module).items():
            if parameter not in self._counted:
                self._counted.add(parameter)
                counted[name] = parameter
        row = LayerInfo(
            module,
            self._names.get(module, type(module).__name__),
            depth,
            self._rows_at_depth[depth],
            is_recursive,
            next(iter(call.inputs.values()), []),
            call.output or [],
            call.output_bytes,
            multiply_adds(call),
            counted,
        )
        row.children = [self.row(child, depth + 1) for child in self._grouped(call)]
        for layer in layers_of(module).values():
            if layer not in self._shown and self._called.isdisjoint(layer.modules()):
                row.children.append(self.row(Call(layer), depth + 1))
        return row

    def _grouped(self, call: Call) -> list[Call]:
        """Its children, where those in a container such as a ModuleList go under a call that stands for it."""
        layers = layers_of(call.module).values()
        containers = {part: layer for layer in layers if layer not in self._called for part in layer.modules()}
        grouped: list[Call] = []
        for child in call.children:
            container = None if child.module in layers else containers.get(child.module)
            if container is None:
                grouped.append(child)
                continue
            if not grouped or grouped[-1].module is not container:
                grouped.append(Call(container))
            grouped[-1].children.append(child)
        return grouped
