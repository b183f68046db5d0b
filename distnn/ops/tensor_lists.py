"""Work on whole lists of tensors, outside the graph, with little Python for each."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from distnn.core.tensor import Tensor, common_device
from distnn_kernels.formula import Formula


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [parameter._grad for parameter in parameters if parameter._grad is not None]


def update_each(
    formula: Formula,
    targets: Sequence[Sequence[Tensor]],
    sources: Sequence[Sequence[Tensor]] = (),
    numbers: Iterable[float] = (),
) -> None:
    """`*targets = formula(*sources, *numbers, *targets)`, in place, for each position in these equally long lists."""
    rows = len(targets[0])
    if not rows:
        return
    arrays, numbers = [], tuple(map(float, numbers))
    for column in targets:
        for tensor in column:
            tensor._storage.version += 1
            arrays.append(tensor._array)
    arrays += [tensor._array for column in sources for tensor in column]
    if len(arrays) != rows * (len(targets) + len(sources)):
        raise RuntimeError(f"the lists of tensors differ in length: {[len(column) for column in (*targets, *sources)]}")
    for row in targets[0][0]._device.kernels.elementwise_each(formula, arrays, len(targets), len(sources), numbers):
        _update_one(formula, [column[row] for column in targets], [column[row] for column in sources], numbers)


def _update_one(formula: Formula, targets: list[Tensor], sources: list[Tensor], numbers: tuple[float, ...]) -> None:
    kernels = common_device(*targets, *sources).kernels
    results, inputs = [tensor._array for tensor in targets], [tensor._array for tensor in sources]
    if len({array.shape for array in results + inputs}) > 1:
        shapes = [list(array.shape) for array in results + inputs]
        raise RuntimeError(f"tensors that are updated together must have one shape, but got {shapes}")
    if not all(map(kernels.is_writable, results)):
        raise RuntimeError("cannot update a tensor that shares memory with a read-only array")
    kernels.elementwise_into(formula, results[0].dtype, (*inputs, *numbers, *results), results)


def scale_each(tensors: Sequence[Tensor], factor: float) -> None:
    update_each(_scaled, [tensors], numbers=[factor])


def _scaled(factor: Tensor, x: Tensor) -> Tensor:
    return x * factor


def sum_of_squares(tensors: Iterable[Tensor]) -> float:
    """Over all their elements, in float64."""
    by_kernels = defaultdict(list)
    for tensor in tensors:
        by_kernels[tensor._device.kernels].append(tensor._array)
    return sum(kernels.sum_of_squares(arrays) for kernels, arrays in by_kernels.items())
