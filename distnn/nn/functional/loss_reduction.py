"""How a loss turns its elements into a result."""

from typing import Any

from distnn.autograd.fusion import fused
from distnn.core.tensor import Tensor, common_device
from distnn.ops.elementwise import Elementwise
from distnn.ops.reductions import mean, total
from distnn_kernels.formula import Formula


def checked_reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    """PyTorch's signatures still hold the two flags that `reduction` replaced."""
    if size_average is not None or reduce is not None:
        if reduce is not None and not reduce:
            return "none"
        return "mean" if size_average is None or size_average else "sum"
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"{reduction} is not a valid value for reduction")
    return reduction


def reduced(losses: Tensor, reduction: str) -> Tensor:
    return losses if reduction == "none" else total(losses) if reduction == "sum" else mean(losses)


class Loss(Elementwise):
    """An elementwise loss of at most four operands, whose gradients do not use its result."""

    def __init__(self, name: str, formula: Formula, *gradients: Formula, **options: Any) -> None:
        super().__init__(name, formula, *gradients, **options)
        # For kernels: each gradient, with the places of its parameters in (grad, result, *operands).
        self.formula, self.gradients = formula, list(zip(gradients, self._uses))

    def reduced(self, reduction: str, input: Tensor, second: Any, third: Any = None, fourth: Any = None) -> Tensor:
        common_device(input, *[x for x in (second, third, fourth) if isinstance(x, Tensor)])
        if reduction == "none":
            return _elements(self, input, second, third, fourth)
        return _loss(input, second, third, fourth, self, reduction)

    def weighted(self, weight: Tensor | None, reduction: str, *operands: Any) -> Tensor:
        return self.reduced(reduction, *operands) if weight is None else reduced(self(*operands) * weight, reduction)


def _elements(loss: Loss, *operands: Any) -> Tensor:
    return loss(*[x for x in operands if x is not None])


@fused("total_loss")
def _loss(input: Tensor, second: Any, third: Any, fourth: Any, loss: Loss, reduction: str) -> Tensor:
    return reduced(_elements(loss, input, second, third, fourth), reduction)
