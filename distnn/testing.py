"""Compare results in a script's own checks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import distnn
from distnn.core.tensor import Tensor

__all__ = ["assert_close"]

_TOLERANCES = {  # (rtol, atol); other dtypes compare exactly
    distnn.float16: (1e-3, 1e-5),
    distnn.bfloat16: (1.6e-2, 1e-5),
    distnn.float32: (1.3e-6, 1e-5),
    distnn.float64: (1e-7, 1e-7),
}


def assert_close(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    check_stride: bool = False,
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """Raise AssertionError unless `|actual - expected| <= atol + rtol * |expected|` everywhere.

    Takes tensors, arrays and numbers, also inside sequences and mappings. The tolerances default to the dtype's.
    """
    if (rtol is None) != (atol is None):
        raise ValueError(f"give both rtol and atol or neither, but got rtol={rtol} and atol={atol}")
    checks = {"shape": True, "device": check_device, "dtype": check_dtype, "stride": check_stride}
    properties = [name for name, wanted in checks.items() if wanted]

    def compare(ours: Tensor, theirs: Tensor) -> str | None:
        return _unlike_property(ours, theirs, properties) or _unlike_values(ours, theirs, rtol, atol, equal_nan)

    if fault := _first_fault(actual, expected, compare):
        raise AssertionError(msg(fault) if callable(msg) else msg or fault)


def _first_fault(actual: Any, expected: Any, compare: Callable[[Tensor, Tensor], str | None]) -> str | None:
    if actual is None and expected is None:
        return None
    if all(isinstance(x, Sequence) and not isinstance(x, str) for x in (actual, expected)):
        actual, expected = dict(enumerate(actual)), dict(enumerate(expected))
    if not (isinstance(actual, Mapping) and isinstance(expected, Mapping)):
        return compare(_as_tensor(actual), _as_tensor(expected))
    if actual.keys() != expected.keys():
        return f"Only one side has the items {list(actual.keys() ^ expected.keys())}"
    for key in actual:
        if fault := _first_fault(actual[key], expected[key], compare):
            return f"[{key!r}] {fault}"
    return None


def _as_tensor(value: Any) -> Tensor:
    return distnn.as_tensor(value, dtype=distnn.float64 if isinstance(value, float) else None).detach()


def _unlike_property(actual: Tensor, expected: Tensor, names: Sequence[str]) -> str | None:
    for name in names:
        ours, theirs = (x.stride() if name == "stride" else getattr(x, name) for x in (actual, expected))
        if ours != theirs:
            return f"The {name} is {ours}, but {theirs} was expected"
    return None


def _unlike_values(actual: Tensor, expected: Tensor, rtol: Any, atol: Any, equal_nan: bool) -> str | None:
    if rtol is None:
        rtol, atol = map(max, *(_TOLERANCES.get(x.dtype, (0, 0)) for x in (actual, expected)))
    dtype = distnn.promote_types(actual.dtype, expected.dtype)
    actual, expected = actual.to("cpu", dtype), expected.to("cpu", dtype)
    wrong = ~distnn.isclose(actual, expected, rtol, atol, equal_nan)
    if not wrong.any():
        return None
    gaps = (actual.double() - expected.double()).abs()[wrong]
    place = tuple(wrong.nonzero()[gaps.argmax()].tolist())
    return (
        f"{len(gaps)} of {wrong.numel()} elements are not close (rtol={rtol}, atol={atol}). "
        f"The worst, at {place}, is {actual[place].item()} where {expected[place].item()} was expected"
    )
