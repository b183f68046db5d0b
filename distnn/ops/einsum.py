"""Einstein summation, as a sequence of matrix products that is planned once for each equation and set of shapes."""

import functools
import itertools
import math
import re
import string
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from distnn.core.tensor import Tensor, common_device
from distnn.ops.declaration import op
from distnn.ops.matmul import matmul
from distnn.ops.reductions import Shape, total
from distnn.ops.views import permuted, reshaped

# A label is a letter or, under an ellipsis, a negative number that counts dimensions from the ellipsis's end.
Labels = list[Any]
Step = Callable[[Tensor], Tensor]

_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Contraction(NamedTuple):
    """Replaces two operands with their product, which goes last."""

    left: int
    right: int
    left_steps: list[Step]
    right_steps: list[Step]
    multiply: Callable[[Tensor, Tensor], Tensor]
    result_steps: list[Step]


def _split_term(term: str) -> tuple[str, str | None, str]:
    if not (match := _TERM.fullmatch(term)):
        raise RuntimeError(f"einsum(): invalid subscripts {term!r}; use letters and at most one ellipsis")
    return match[1], match[2], match[3]


def _parse(equation: str, shapes: Sequence[Shape]) -> tuple[list[Labels], Labels]:
    """The labels of each operand, and of the result."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    terms, inputs, widest = given.split(","), [], 0
    if len(terms) != len(shapes):
        raise RuntimeError(f"einsum(): {equation!r} names {len(terms)} operands, but got {len(shapes)}")
    for term, shape in zip(terms, shapes):
        before, ellipsis, after = _split_term(term)
        spare = len(shape) - len(before + after)
        if spare < 0 or (spare and not ellipsis):
            raise RuntimeError(f"einsum(): the subscripts {term!r} do not fit an operand of shape {list(shape)}")
        inputs.append([*before, *range(-spare, 0), *after])
        widest = max(widest, spare)
    uses = Counter(label for labels in inputs for label in labels if isinstance(label, str))
    if not arrow:
        return inputs, [*range(-widest, 0), *sorted(label for label, count in uses.items() if count == 1)]
    before, ellipsis, after = _split_term(wanted)
    for label in before + after:
        if label not in uses or wanted.count(label) > 1:
            raise RuntimeError(f"einsum(): output subscript {label} is repeated or in no operand of {equation!r}")
    return inputs, [*before, *range(-widest if ellipsis else 0, 0), *after]


def _label_sizes(inputs: Sequence[Labels], shapes: Sequence[Shape]) -> dict[Any, int]:
    """Size one broadcasts between operands, but not within one."""
    sizes: dict[Any, int] = {}
    for labels, shape in zip(inputs, shapes):
        for label, size in zip(labels, shape):
            known = sizes.get(label, 1)
            if size != shape[labels.index(label)] or (size != known and 1 not in (size, known)):
                name = label if isinstance(label, str) else "..."
                raise RuntimeError(f"einsum(): the sizes of subscript {name} disagree in shapes {list(shapes)}")
            sizes[label] = known if size == 1 else size
    return sizes


def _simplified(labels: Labels, shape: Shape, sizes: dict[Any, int], needed: set[Any]) -> tuple[Labels, list[Step]]:
    """Drop the dimensions that broadcast, take diagonals, and sum over the labels that nothing else needs."""
    steps: list[Step] = []
    kept = [label for label, size in zip(labels, shape) if size == sizes[label]]
    if kept != labels:
        steps.append(functools.partial(reshaped, shape=tuple(sizes[label] for label in kept)))
    for label in dict.fromkeys(kept):
        while kept.count(label) > 1:
            first = kept.index(label)
            second = kept.index(label, first + 1)
            steps.append(functools.partial(Tensor.diagonal, dim1=first, dim2=second))
            kept = [other for axis, other in enumerate(kept) if axis not in (first, second)] + [label]
    if summed := tuple(axis for axis, label in enumerate(kept) if label not in needed):
        steps.append(functools.partial(total, dim=summed))
    return [label for label in kept if label in needed], steps


def _arranged(labels: Labels, groups: Sequence[Labels], sizes: dict[Any, int]) -> list[Step]:
    """The steps to one dimension for each group. A label that the tensor lacks counts as size one."""
    steps: list[Step] = []
    present = [label for group in groups for label in group if label in labels]
    if present != labels:
        steps.append(functools.partial(permuted, order=[labels.index(label) for label in present]))
    shape = tuple(math.prod(sizes[label] for label in group if label in labels) for group in groups)
    if shape != tuple(sizes[label] for label in present):
        steps.append(functools.partial(reshaped, shape=shape))
    return steps


def _singly(labels: Labels) -> list[Labels]:
    return [[label] for label in labels]


def _contraction(
    operands: Sequence[Labels], pair: tuple[int, int], output: Labels, sizes: dict[Any, int]
) -> tuple[Labels, _Contraction]:
    needed = _needed_besides(operands, pair, output)
    # The operand that owns the output's last label goes on the right, so that the result's rows are dense.
    left, right = pair[::-1] if output and output[-1] in set(operands[pair[0]]) - set(operands[pair[1]]) else pair
    a, b = operands[left], operands[right]
    summed = [label for label in a if label not in needed]
    if not summed:
        labels = [label for label in dict.fromkeys(output + a + b) if label in a + b]
        a_steps, b_steps = (_arranged(own, _singly(labels), sizes) for own in (a, b))
        return labels, _Contraction(left, right, a_steps, b_steps, Tensor.mul, [])
    batch = [label for label in a if label in b and label in needed]
    rows, columns = [label for label in a if label not in b], [label for label in b if label not in a]
    labels, result_steps = batch + rows + columns, list[Step]()
    if (len(rows), len(columns)) != (1, 1):
        result_steps.append(functools.partial(reshaped, shape=tuple(sizes[label] for label in labels)))
    a_steps = _arranged(a, [*_singly(batch), rows, summed], sizes)
    b_steps = _arranged(b, [*_singly(batch), summed, columns], sizes)
    return labels, _Contraction(left, right, a_steps, b_steps, matmul, result_steps)


def _needed_besides(operands: Sequence[Labels], excluded: Sequence[int], output: Labels) -> set[Any]:
    return set(output).union(*(labels for number, labels in enumerate(operands) if number not in excluded))


@functools.lru_cache(1024)
def _plan(equation: str, shapes: tuple[Shape, ...]) -> tuple[list[list[Step]], list[_Contraction], list[Step]]:
    """(the steps for each operand alone, the contractions, the steps for the result)"""
    inputs, output = _parse(equation, shapes)
    sizes = _label_sizes(inputs, shapes)
    whole = [[label for label, size in zip(*pair) if size == sizes[label]] for pair in zip(inputs, shapes)]
    simplified = [
        _simplified(labels, shape, sizes, _needed_besides(whole, [number], output))
        for number, (labels, shape) in enumerate(zip(inputs, shapes))
    ]
    operands, contractions = [labels for labels, _ in simplified], []

    def multiplications(pair: tuple[int, int]) -> tuple[bool, int]:
        a, b = (set(operands[number]) for number in pair)
        return a.isdisjoint(b), math.prod(sizes[label] for label in a | b)

    while len(operands) > 1:
        pair = min(itertools.combinations(range(len(operands)), 2), key=multiplications)
        labels, contraction = _contraction(operands, pair, output, sizes)
        operands = [own for number, own in enumerate(operands) if number not in pair] + [labels]
        contractions.append(contraction)
    return [steps for _, steps in simplified], contractions, _arranged(operands[0], _singly(output), sizes)


def _after(steps: Sequence[Step], tensor: Tensor) -> Tensor:
    for step in steps:
        tensor = step(tensor)
    return tensor


def _subscripts(sublist: Sequence[Any]) -> str:
    if not all(label is ... or 0 <= label < len(_LETTERS) for label in sublist):
        raise ValueError(f"einsum(): subscripts in a sublist must be in [0, {len(_LETTERS)}), but got {sublist}")
    return "".join("..." if label is ... else _LETTERS[label] for label in sublist)


@op(method=False)
def einsum(*args: Any) -> Tensor:
    """`einsum("ij,jk->ik", a, b)`, `einsum("ij,jk->ik", [a, b])` or `einsum(a, [0, 1], b, [1, 2], [0, 2])`."""
    if len(args) < 2:
        raise ValueError("einsum(): needs an equation and an operand, or an operand and its list of subscripts")
    if isinstance(args[0], Tensor):
        equation = ",".join(map(_subscripts, args[1::2])) + (f"->{_subscripts(args[-1])}" if len(args) % 2 else "")
        given: Sequence[Tensor] = args[:-1:2]
    else:
        equation, given = args[0], args[1] if len(args) == 2 and isinstance(args[1], list | tuple) else args[1:]
    if not given:
        raise RuntimeError("einsum(): must provide at least one operand")
    common_device(*given)
    preparations, contractions, last_steps = _plan(equation, tuple(x._array.shape for x in given))
    operands = list(map(_after, preparations, given))
    for left, right, left_steps, right_steps, multiply, result_steps in contractions:
        product = multiply(_after(left_steps, operands[left]), _after(right_steps, operands[right]))
        operands = [x for number, x in enumerate(operands) if number not in (left, right)]
        operands.append(_after(result_steps, product))
    return _after(last_steps, operands[0])
