"""`_foreach_add_` and its kin: a Tensor method on each tensor of a list. Hand-written optimizers use them."""

from collections.abc import Callable, Sequence
from typing import Any

from distnn.core.tensor import Tensor
from distnn.ops.declaration import export

_WITH_IN_PLACE = (
    "abs add addcdiv addcmul clamp_max clamp_min div exp lerp log mul neg pow reciprocal rsqrt sign sqrt sub"
)
_SAME_AS = {"maximum": "clamp_min", "minimum": "clamp_max", "maximum_": "clamp_min_", "minimum_": "clamp_max_"}


def _for_each(method: str) -> Callable[..., list[Tensor]]:
    def apply(tensors: Sequence[Tensor], *arguments: Any, **options: Any) -> list[Tensor]:
        """An argument that is a list has an entry for each tensor; any other is for all of them."""
        columns = [x if isinstance(x, list | tuple) else [x] * len(tensors) for x in arguments]
        if any(len(column) != len(tensors) for column in columns):
            raise RuntimeError(f"the lists differ in length: {[len(column) for column in (tensors, *columns)]}")
        results = []
        for tensor, *row in zip(tensors, *columns):
            # Here a third operand is positional, but the methods take it by name.
            value = {"value": row.pop()} if method.startswith("addc") and len(row) == 3 else {}
            results.append(getattr(tensor, method)(*row, **value, **options))
        return results

    return apply


for _name in [name + end for name in _WITH_IN_PLACE.split() for end in ("", "_")] + [
    "copy_",
    "norm",
    "zero_",
    *_SAME_AS,
]:
    export(f"_foreach_{_name}", _for_each(_SAME_AS.get(_name, _name)))
