"""The convolution primitives, for any number of dimensions. Each one's gradients are the other two.

Their arguments are trusted; `nn.functional` checks them.
"""

from typing import Any

from distnn.autograd.graph import attach, parents_of
from distnn.autograd.modes import mode
from distnn.core.tensor import Tensor, wrap_result
from distnn.ops.reductions import total
from distnn_kernels.windows import Window

Windows = tuple[Window, ...]


def convolve(
    input: Tensor, weight: Tensor, bias: Tensor | None, windows: Windows, groups: int, transposed: bool = False
) -> Tensor:
    """`windows` describe the plain convolution; `transposed` maps its outputs back to its inputs."""
    kernels = input._device.kernels
    kernel = kernels.convolve_transposed if transposed else kernels.convolve
    array = kernel(input._array, weight._array, None if bias is None else bias._array, windows, groups)
    result, parents = wrap_result(array, input._device), parents_of((input, weight, bias))
    if parents is not None:
        attach(
            result,
            convolution_backward,
            parents,
            parents[1] and input,
            parents[0] and weight,
            windows,
            groups,
            transposed,
        )
    return result


def convolution_backward(
    grad: Tensor, needs: Any, input: Tensor, weight: Tensor, windows: Windows, groups: int, transposed: bool
) -> tuple[Any, Any, Any]:
    if needs[0] and needs[1] and not (grad._private or mode.enabled):  # or each kernel would convert it for itself
        grad = wrap_result(grad._device.kernels.channels_last(grad._array), grad._device)
    return (
        needs[0] and convolve(grad, weight, None, windows, groups, not transposed),
        needs[1] and _correlate(*((grad, input) if transposed else (input, grad)), windows, groups),
        needs[2] and total(grad, (0, *range(2, len(windows) + 2))),
    )


def _correlate(input: Tensor, output: Tensor, windows: Windows, groups: int) -> Tensor:
    array = input._device.kernels.correlate(input._array, output._array, windows, groups)
    result, parents = wrap_result(array, input._device), parents_of((input, output))
    if parents is not None:
        attach(result, correlation_backward, parents, parents[1] and input, parents[0] and output, windows, groups)
    return result


def correlation_backward(
    grad: Tensor, needs: Any, input: Tensor, output: Tensor, windows: Windows, groups: int
) -> tuple[Any, Any]:
    return (
        needs[0] and convolve(output, grad, None, windows, groups, transposed=True),
        needs[1] and convolve(input, grad, None, windows, groups),
    )
