"""Publish a function as an op: in `distnn`, as a Tensor method, with `out=` and, if asked, an in-place form."""

import functools
from collections.abc import Callable
from typing import Any

from distnn.autograd.graph import parents_of
from distnn.autograd.modes import mode
from distnn.core import dtypes
from distnn.core.binding import Function, bind
from distnn.core.tensor import Tensor
from distnn.ops import namespace

_NUMPY_SPELLINGS = {"axis": "dim", "keepdims": "keepdim"}
_SPECIAL = frozenset(["out", *_NUMPY_SPELLINGS])


def with_out(function: Callable[..., Any]) -> Callable[..., Any]:
    """Add `out=`, and NumPy's spellings of `dim` and `keepdim`."""

    @functools.wraps(function)
    def public(*args: Any, **kwargs: Any) -> Any:
        try:
            if not kwargs:
                return function(*args)
            if _SPECIAL.isdisjoint(kwargs):
                return function(*args, **kwargs)
        except AttributeError as error:  # ops read a tensor's fields without asking first whether it is one
            if error.name not in ("_array", "_device", "_exposed"):
                raise
            raise TypeError(f"{function.__name__}() expected a Tensor, but got {type(error.obj).__name__}") from None
        out = kwargs.pop("out", None)
        result = function(*args, **{_NUMPY_SPELLINGS.get(key, key): value for key, value in kwargs.items()})
        return result if out is None else _write_out(out, result)

    return public


def op(*names: str, method: bool = True, in_place: bool = False) -> Callable[[Function], Function]:
    """Publish under the function's own name, unless others are given. Other ops call the bare function."""

    def declare(function: Function) -> Function:
        public = with_out(function)
        for name in names or (function.__name__,):
            export(name, public)
            if method:
                bind(name, public)
            if in_place:
                bind(f"{name}_", in_place_form(function))
        return function

    return declare


def export(name: str, value: Any) -> None:
    if name in namespace.__all__:
        raise ValueError(f"distnn.{name} is defined twice")
    namespace.__all__.append(name)
    setattr(namespace, name, value)


def in_place_form(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(function)
    def in_place(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        tensors = [x for x in (self, *args, *kwargs.values()) if isinstance(x, Tensor)]
        # The graph may save the old values, which are about to be overwritten.
        old = self.clone() if parents_of(tensors) else self
        args = tuple(old if x is self else x for x in args)
        result = function(old, *args, **kwargs)
        check_fits(self, result._array.shape, result.dtype)
        return self.copy_(result)

    return in_place


def check_fits(target: Tensor, shape: tuple[int, ...], dtype: dtypes.dtype) -> None:
    if not dtypes.can_cast(dtype, target.dtype):
        raise RuntimeError(f"result type {dtype} can't be cast to the desired output type {target.dtype}")
    if shape != target._array.shape:
        raise RuntimeError(f"output with shape {list(target.shape)} doesn't match the broadcast shape {list(shape)}")


def _write_out(out: Any, result: Any) -> Any:
    if not isinstance(result, Tensor):
        written = [_write_out(*pair) for pair in zip(out, result, strict=True)]
        return result._make(written) if hasattr(result, "_make") else tuple(written)
    if mode.enabled and (result.requires_grad or out.requires_grad):
        raise RuntimeError(
            "functions with out=... arguments don't support automatic differentiation, "
            "but one of the arguments requires grad."
        )
    check_fits(out, out._array.shape, result.dtype)
    if out.shape != result.shape:
        out.data = out.new_empty(result.shape)
    return out.copy_(result)
