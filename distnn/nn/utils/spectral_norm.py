"""Spectral normalisation: a weight divided by its largest singular value, which power iteration estimates."""

from typing import Any

from distnn.autograd import no_grad
from distnn.autograd.fusion import fused
from distnn.core.tensor import Tensor, common_device
from distnn.nn import functional as F
from distnn.nn.modules.conv import _ConvTransposeNd
from distnn.nn.modules.module import Module
from distnn.nn.utils.parametrize import AnyModule
from distnn.nn.utils.weight_hooks import WeightHook


def output_axis(module: Module, dim: int | None) -> int:
    return int(isinstance(module, _ConvTransposeNd)) if dim is None else dim


def check_iterations(count: int) -> None:
    if count <= 0:
        raise ValueError(f"Expected n_power_iterations to be positive, but got {count}")


def as_matrix(weight: Tensor, dim: int) -> Tensor:
    weight = weight.movedim(dim, 0) if dim else weight
    return weight if weight.ndim == 2 else weight.reshape(len(weight), -1)


def random_vectors(matrix: Tensor, eps: float) -> list[Tensor]:
    """First guesses at the left and right singular vectors."""
    return [F.normalize(matrix.new_empty(size).normal_(), dim=0, eps=eps) for size in matrix.shape]


@no_grad()
def iterate_power(matrix: Tensor, left: Tensor, right: Tensor, count: int, eps: float) -> None:
    """Improve the singular vectors in place, `left` first."""
    for _ in range(count):
        left.copy_(F.normalize(matrix @ right, dim=0, eps=eps))
        right.copy_(F.normalize(left @ matrix, dim=0, eps=eps))


def normalised(weight: Tensor, dim: int, left: Tensor, right: Tensor) -> Tensor:
    """The weight over the singular value that these vectors give."""
    common_device(weight, left, right)
    # The graph gets copies, since another forward pass may change the vectors before backward runs.
    matrix = _over_singular_value(as_matrix(weight, dim), left.clone(), right.clone())
    if dim:
        return matrix.view(weight.movedim(dim, 0).shape).movedim(0, dim).contiguous()
    return matrix if weight.ndim == 2 else matrix.view(weight.shape)


@fused("spectral_norm")
def _over_singular_value(matrix: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return matrix / left.dot(matrix @ right)


class SpectralNorm(WeightHook):
    suffixes = ("_orig", "_u", "_v")

    def __init__(self, name: str = "weight", n_power_iterations: int = 1, dim: int = 0, eps: float = 1e-12) -> None:
        check_iterations(n_power_iterations)
        super().__init__(name)
        self.n_power_iterations, self.dim, self.eps = n_power_iterations, dim, eps

    def compute_weight(self, module: Module, do_power_iteration: bool = False) -> Tensor:
        weight, left, right = self.sources(module)
        if do_power_iteration:
            iterate_power(as_matrix(weight.detach(), self.dim).t(), right, left, self.n_power_iterations, self.eps)
        return normalised(weight, self.dim, left, right)

    def __call__(self, module: Module, inputs: Any) -> None:
        setattr(module, self.name, self.compute_weight(module, module.training))


def spectral_norm(
    module: AnyModule, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> AnyModule:
    """Train `{name}_orig`. The singular vectors `{name}_u` and `{name}_v` improve with each call in training mode."""
    hook = SpectralNorm(name, n_power_iterations, output_axis(module, dim), eps)
    weight = hook.weight_to_replace(module)
    hook.attach(module, weight, *random_vectors(as_matrix(weight.data, hook.dim), eps))
    setattr(module, name, weight.data)  # so that code which initialises the weight still reaches it
    return module


def remove_spectral_norm(module: AnyModule, name: str = "weight") -> AnyModule:
    SpectralNorm.detach(module, name)
    return module
