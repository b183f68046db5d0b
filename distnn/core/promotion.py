"""The dtype of a result, from operands that are tensors or Python numbers."""

from collections.abc import Iterable
from typing import Any

from distnn.core import dtypes
from distnn.core.tensor import Tensor


def common_dtype(operands: Iterable[Any]) -> dtypes.dtype:
    """Tensors with dimensions decide. Scalar tensors, then numbers, count only if they are of a higher category."""
    tiers: list[dtypes.dtype | None] = [None, None, None]
    for operand in operands:
        if isinstance(operand, Tensor):
            tier, dtype = (0 if operand._array.ndim else 1), operand.dtype
        else:
            tier, dtype = 2, dtypes.of_number(operand)
        tiers[tier] = dtypes.promote_types(tiers[tier] or dtype, dtype)
    return max(filter(None, tiers), key=lambda dtype: dtype.category)
