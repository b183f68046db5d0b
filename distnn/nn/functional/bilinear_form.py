"""The bilinear form."""

from distnn.core.tensor import Tensor, common_device, same_dtype
from distnn.ops.matmul import linear

__all__ = ["bilinear"]


def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """(*, in1) and (*, in2) with a weight (out, in1, in2) give `input1 @ weight @ input2 + bias`, (*, out)."""
    common_device(input1, input2, weight, bias)
    same_dtype("bilinear", input1, input2, weight, bias)
    first, second = input1.shape, input2.shape
    if not first or not second or first[:-1] != second[:-1] or weight.shape[1:] != (first[-1], second[-1]):
        raise RuntimeError(
            f"bilinear(): inputs {list(first)} and {list(second)} need equal batch dimensions, "
            f"and last ones that match those of the weight {list(weight.shape)}"
        )
    outputs = len(weight)
    if bias is not None and bias.shape != (outputs,):
        raise RuntimeError(f"bilinear(): bias {list(bias.shape)} does not match weight {list(weight.shape)}")
    if outputs >= second[-1]:  # whichever order makes the smaller intermediate
        return linear((input1.unsqueeze(-1) * input2.unsqueeze(-2)).flatten(-2), weight.flatten(1), bias)
    halfway = linear(input2, weight.flatten(0, 1)).view(*first[:-1], outputs, first[-1])
    result = (halfway * input1.unsqueeze(-2)).sum(-1)
    return result if bias is None else result + bias
