"""Updates that touch only the rows of a table that a `sparse=True` lookup used."""

from collections.abc import Sequence

from distnn.autograd import no_grad
from distnn.core.tensor import Tensor
from distnn.ops.indexing import put_at, take_at
from distnn.ops.row_gradient import RowGradient, used_rows
from distnn.ops.tensor_lists import update_each
from distnn_kernels.formula import Formula


@no_grad()
def update_rows(
    formula: Formula, targets: Sequence[Tensor], grad: Tensor, rows: Tensor, settings: Sequence[float]
) -> None:
    """Apply an optimizer's formula to some rows of a parameter and its buffers."""
    parts = [take_at(target, (0,), (rows,)) for target in targets]
    update_each(formula, [[part] for part in parts], [[take_at(grad, (0,), (rows,))]], settings)
    for target, part in zip(targets, parts):
        put_at(target, (0,), (rows,), part, accumulate=False)


def update_sparsely(formula: Formula, param: Tensor, buffers: Sequence[Tensor], settings: Sequence[float]) -> None:
    """For a formula that changes nothing where the gradient is zero."""
    grad, targets = param.grad, (param, *buffers)
    if isinstance(grad, RowGradient) and grad.is_fully_marked():
        update_rows(formula, targets, grad, used_rows(grad), settings)
    else:
        update_each(formula, [[target] for target in targets], [[grad]], settings)
