"""Parameters as one flat vector, and back."""

from collections.abc import Iterable

from distnn.core.tensor import Tensor
from distnn.ops.joining import cat


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    return cat([parameter.reshape(-1) for parameter in parameters])


def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """Each parameter takes the next slice of `vec` as its memory."""
    if not isinstance(vec, Tensor):
        raise TypeError(f"expected a Tensor, but got {type(vec).__name__}")
    parameters = list(parameters)
    needed, start = sum(parameter.numel() for parameter in parameters), 0
    if vec.numel() < needed:
        raise RuntimeError(f"the parameters have {needed} elements, but the vector has {vec.numel()}")
    for parameter in parameters:
        parameter.data = vec.data[start : start + parameter.numel()].view(parameter.shape)
        start += parameter.numel()
