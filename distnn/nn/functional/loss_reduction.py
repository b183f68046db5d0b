"""How a loss turns its elements into a result."""

from distnn.core.tensor import Tensor
from distnn.ops.reductions import mean, total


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
