"""Weight and spectral normalisation as parametrizations, which `parametrize.remove_parametrizations` removes."""

import functools
from typing import Any

from distnn.core.size import axis_of
from distnn.core.tensor import Tensor
from distnn.nn import functional as F
from distnn.nn.modules.module import Module
from distnn.nn.utils.parametrize import AnyModule, register_parametrization
from distnn.nn.utils.spectral_norm import (
    as_matrix,
    check_iterations,
    iterate_power,
    normalised,
    output_axis,
    random_vectors,
)
from distnn.nn.utils.weight_norm import lengths_of, with_lengths

_FIRST_ITERATIONS = 15  # so that a model that is never trained is normalised too


class _WeightNorm(Module):
    def __init__(self, dim: int | None = 0) -> None:
        super().__init__()
        self.dim = -1 if dim is None else dim

    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return with_lengths(weight_v, weight_g, self.dim)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return lengths_of(weight, self.dim), weight


def _rename_hook_keys(name: str, module: Module, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
    """Accept what `nn.utils.weight_norm` saved."""
    keys = [f"{prefix}{name}_g", f"{prefix}{name}_v"]
    if all(key in state_dict for key in keys):
        for number, key in enumerate(keys):
            state_dict[f"{prefix}parametrizations.{name}.original{number}"] = state_dict.pop(key)


def weight_norm(module: AnyModule, name: str = "weight", dim: int | None = 0) -> AnyModule:
    """Train the norms of the weight's slices along `dim`, as `original0`, and their directions, as `original1`."""
    register_parametrization(module, name, _WeightNorm(dim), unsafe=True)
    module.register_load_state_dict_pre_hook(functools.partial(_rename_hook_keys, name))
    return module


class _SpectralNorm(Module):
    _u: Tensor
    _v: Tensor

    def __init__(self, weight: Tensor, n_power_iterations: int = 1, dim: int = 0, eps: float = 1e-12) -> None:
        super().__init__()
        check_iterations(n_power_iterations)
        self.n_power_iterations, self.dim, self.eps = n_power_iterations, axis_of(dim, weight.ndim), eps
        if weight.ndim > 1:
            matrix = as_matrix(weight.detach(), self.dim)
            for name, vector in zip(("_u", "_v"), random_vectors(matrix, eps)):
                self.register_buffer(name, vector)
            iterate_power(matrix, self._u, self._v, _FIRST_ITERATIONS, eps)

    def forward(self, weight: Tensor) -> Tensor:
        if weight.ndim == 1:
            return F.normalize(weight, dim=0, eps=self.eps)
        if self.training:
            iterate_power(as_matrix(weight.detach(), self.dim), self._u, self._v, self.n_power_iterations, self.eps)
        return normalised(weight, self.dim, self._u, self._v)

    def right_inverse(self, value: Tensor) -> Tensor:
        return value


def spectral_norm(
    module: AnyModule, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> AnyModule:
    """Divide the weight by its largest singular value. The estimate improves with each use in training mode."""
    weight = getattr(module, name, None)
    if not isinstance(weight, Tensor):
        raise ValueError(f"{type(module).__name__} has no parameter or buffer named {name!r}")
    normalisation = _SpectralNorm(weight, n_power_iterations, output_axis(module, dim), eps)
    return register_parametrization(module, name, normalisation)
