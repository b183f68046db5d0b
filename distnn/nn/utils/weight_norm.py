"""Weight normalisation: a weight as a length times a direction."""

from distnn.autograd.fusion import fused
from distnn.core.size import axis_of
from distnn.core.tensor import Tensor, common_device
from distnn.linalg import vector_norm
from distnn.nn.modules.module import Module
from distnn.nn.parameter import Parameter
from distnn.nn.utils.parametrize import AnyModule
from distnn.nn.utils.weight_hooks import WeightHook


def lengths_of(weight: Tensor, dim: int) -> Tensor:
    """The norm of each slice along `dim`, shaped to broadcast. As in PyTorch, -1 means the whole weight's."""
    if dim == -1:
        return vector_norm(weight)
    others = [axis for axis in range(weight.ndim) if axis != axis_of(dim, weight.ndim)]
    return vector_norm(weight, dim=others, keepdim=True) if others else weight.abs()


def with_lengths(direction: Tensor, lengths: Tensor, dim: int) -> Tensor:
    common_device(direction, lengths)
    return _with_lengths(direction, lengths, dim)


@fused("weight_norm")
def _with_lengths(direction: Tensor, lengths: Tensor, dim: int) -> Tensor:
    return direction * (lengths / lengths_of(direction, dim))


class WeightNorm(WeightHook):
    suffixes = ("_g", "_v")

    def __init__(self, name: str, dim: int | None) -> None:
        super().__init__(name)
        self.dim = -1 if dim is None else dim

    def compute_weight(self, module: Module) -> Tensor:
        lengths, direction = self.sources(module)
        return with_lengths(direction, lengths, self.dim)


def weight_norm(module: AnyModule, name: str = "weight", dim: int | None = 0) -> AnyModule:
    """Train `{name}_g`, the norms of the weight's slices along `dim`, and `{name}_v`, their directions."""
    hook = WeightNorm(name, dim)
    weight = hook.weight_to_replace(module).data
    hook.attach(module, Parameter(lengths_of(weight, hook.dim)), Parameter(weight))
    hook(module, ())
    return module


def remove_weight_norm(module: AnyModule, name: str = "weight") -> AnyModule:
    WeightNorm.detach(module, name)
    return module
