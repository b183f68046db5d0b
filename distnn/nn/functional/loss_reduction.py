"""How a loss turns its elements into a result."""

from distnn.core.tensor import Tensor


def checked_reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    """PyTorch's signatures still hold the two flags that `reduction` replaced."""
    if size_average is not None or reduce is not None:
        return "none" if reduce is False else "sum" if size_average is False else "mean"
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"{reduction} is not a valid value for reduction")
    return reduction


def reduced(losses: Tensor, reduction: str) -> Tensor:
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()
