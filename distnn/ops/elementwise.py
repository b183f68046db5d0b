"""Elementwise ops, each made from one formula and the formulas of its gradients."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from distnn.autograd.aliasing import check_writable, rebase
from distnn.autograd.graph import attach, parents_of
from distnn.autograd.modes import mode
from distnn.core import dtypes
from distnn.core.binding import bind, method
from distnn.core.dtypes import FLOATS
from distnn.core.promotion import common_dtype
from distnn.core.size import broadcast
from distnn.core.tensor import Tensor, common_device, wrap
from distnn.ops.creation import as_tensor, full
from distnn.ops.declaration import check_fits, op
from distnn_kernels.formula import Bits, Formula, Position, where

_NUMBERS = frozenset([float, int, bool, Bits, Position])
_BOOL = dtypes.bool_.numpy

# What an op does with operands that are not floating-point:
ANY = "computes in their dtype"
NUMERIC = "refuses booleans"
TO_FLOAT = "converts them to the default dtype"
FLOAT_ONLY = "refuses them"
NOT_FLOAT = "takes nothing else"


def unchanged(grad: Any) -> Any:
    return grad


def zero_gradient(grad: Any) -> Any:
    return where(grad != grad, 0, 0.0)


def same_op() -> None:
    """As a gradient: the op scales its first operand, so its gradient is the same op on `grad`."""


class Elementwise:
    """`Elementwise("mul", lambda a, b: a * b, lambda grad, b: grad * b, lambda grad, a: grad * a)`

    There is a gradient formula, or None, for each leading operand. Its parameters name what it uses: `grad`, `result`
    or the op's operands; only that is saved. It runs as one kernel, or on tensors under `create_graph`.
    Operands are tensors or numbers. The first `masks` of them take no part in type promotion.
    """

    def __init__(
        self,
        name: str,
        formula: Formula,
        *gradients: Formula | None,
        domain: str = ANY,
        compares: bool = False,
        masks: int = 0,
    ) -> None:
        self.name, self._formula, self._gradients = name, formula, gradients
        self._domain, self._compares, self._masks = domain, compares, masks
        self._promotions: dict[tuple[Any, ...], Any] = {}
        self._plain_dtypes = () if domain == NOT_FLOAT or masks else (dtypes.float32.numpy, dtypes.float64.numpy)
        values = ["grad", "result", *_parameters(formula)]
        self._uses = [tuple(map(values.index, _parameters(gradient))) if gradient else () for gradient in gradients]
        if same_op in gradients:
            self._uses[0] = (0, *range(3, len(values)))
        self._saves = any(index for uses in self._uses for index in uses)

        def backward(grad: Tensor, needs: Sequence[Any], *saved: Any) -> list[Tensor | None]:
            return self._backward((grad, *saved), needs)

        backward.__name__ = f"{name}_backward"
        self._node_function = backward

    def __call__(self, *operands: Any, into: Tensor | None = None) -> Tensor:
        """The result as a new tensor, or written in place `into` one of the operands."""
        return self.apply(operands, into)

    def apply(self, operands: Sequence[Any], into: Tensor | None = None) -> Tensor:
        dtype = device = None
        plain, tracked = True, False
        for x in operands:
            if isinstance(x, Tensor):
                if x._spread is not None:
                    return x._spread.elementwise(self, operands, into)
                if dtype is None:
                    dtype, device = x._array.dtype, x._device
                elif x._array.dtype is not dtype or x._device is not device:
                    plain = False
                if x._node is not None or x._base is not None:
                    tracked = True
            elif type(x) not in _NUMBERS:
                plain = False
        if not plain or dtype is None or dtype not in self._plain_dtypes:
            operands, dtype = self._promote(operands)
        result_dtype = _BOOL if self._compares else dtype
        parents = None
        if tracked and self._gradients and dtype in FLOATS:
            parents = parents_of(operands)
        if into is not None:
            return self._overwrite(into, operands, dtype, result_dtype, parents)
        result = _compute(self._formula, dtype, operands, result_dtype)
        if parents is not None:
            attach(result, self._node_function, parents, *self._to_save(result, operands, parents))
        return result

    def _promote(self, given: Sequence[Any]) -> tuple[tuple[Any, ...], Any]:
        """(operands that kernels take, the dtype to compute in)"""
        operands = tuple([x if isinstance(x, Tensor) else self._operand(x) for x in given])
        kinds = [
            (x._array.dtype, not x._array.ndim, x._device.name) if isinstance(x, Tensor) else type(x) for x in operands
        ]
        key = dtypes.get_default_dtype(), *kinds
        dtype = self._promotions.get(key) or self._promotions.setdefault(key, self._checked_dtype(operands))
        if tuple not in map(type, kinds):
            operands = (full((), operands[0], dtype=dtype), *operands[1:])
        if self._compares and dtype.itemsize == 2 and dtype.is_floating_point:  # kernels would compare in float32
            device = next(x._device for x in operands if isinstance(x, Tensor))
            operands = tuple(as_tensor(x, dtype, device) for x in operands)
        return operands, dtype.numpy

    def _checked_dtype(self, operands: Sequence[Any]) -> dtypes.dtype:
        dtype = common_dtype(x for x in operands[self._masks :] if type(x) not in (Bits, Position))
        if tensors := [x for x in operands if isinstance(x, Tensor)]:
            common_device(*tensors)
        if dtype.is_floating_point:
            refused = self._domain == NOT_FLOAT
        else:
            refused = self._domain == FLOAT_ONLY or (self._domain == NUMERIC and dtype is dtypes.bool_)
            dtype = dtypes.get_default_dtype() if self._domain == TO_FLOAT else dtype
        if refused:
            raise NotImplementedError(f"{self.name} is not implemented for {dtype}")
        return dtype

    def _operand(self, x: Any) -> Any:
        if type(x) in _NUMBERS:
            return x
        if isinstance(x, np.ndarray):
            return as_tensor(x)
        if isinstance(x, np.generic):
            return x.item()
        if isinstance(x, int | float):
            return int(x) if isinstance(x, int) else float(x)
        raise TypeError(f"{self.name}() takes tensors and numbers, not {type(x).__name__}")

    def _to_save(self, result: Tensor, operands: Sequence[Any], parents: Sequence[Any]) -> list[Any]:
        if not self._saves:
            return []
        values = (None, result, *operands)
        saved: list[Any] = [None] * len(values)
        for parent, uses in zip(parents, self._uses):
            if parent is not None:
                for index in uses:
                    saved[index] = values[index]
        return saved[1:]

    def _backward(self, values: Sequence[Any], needs: Sequence[Any]) -> list[Tensor | None]:
        grad = values[0]
        grads: list[Tensor | None] = []
        for gradient, uses, need in zip(self._gradients, self._uses, needs):
            if need is None or gradient is None:
                grads.append(None)
            elif gradient is unchanged:
                grads.append(grad)
            elif gradient is same_op:
                grads.append(self(*[values[index] for index in uses]))
            elif mode.enabled:
                arguments = [as_tensor(values[index], grad.dtype, grad._device) for index in uses]
                grads.append(gradient(*arguments).to(grad.dtype))
            else:
                dtype = grad._array.dtype
                grads.append(_compute(gradient, dtype, [values[index] for index in uses], dtype))
        return grads

    def _overwrite(
        self, target: Tensor, operands: Sequence[Any], dtype: Any, result_dtype: Any, parents: Any
    ) -> Tensor:
        check_writable(target, parents is not None)
        kernels, array = target._device.kernels, target._array
        if result_dtype != array.dtype:
            check_fits(target, array.shape, dtypes.BY_NUMPY[result_dtype])
        saved = [] if parents is None else self._to_save(target, operands, parents)
        saved[1:] = [x.clone() if isinstance(x, Tensor) and x._storage is target._storage else x for x in saved[1:]]
        arrays = [x._array if isinstance(x, Tensor) else x for x in operands]
        for index, x in enumerate(operands):
            if x is not target and isinstance(x, Tensor) and kernels.overlaps_partly(array, x._array):
                arrays[index] = kernels.copy(x._array)
        try:
            kernels.elementwise_into(self._formula, dtype, arrays, (array,))
        except ValueError:
            check_fits(target, _broadcast_shape(operands), target.dtype)
            raise
        target._storage.version += 1
        if parents is not None:
            old_node = target._node
            rebase(attach(target, self._node_function, parents, *saved), old_node)
        elif not self._gradients and parents_of((target,)):
            _CUT(target, into=target)
        return target


def _parameters(formula: Formula) -> list[str]:
    return list(inspect.signature(formula).parameters)


def _broadcast_shape(operands: Sequence[Any]) -> tuple[int, ...]:
    return broadcast(x._array.shape for x in operands if isinstance(x, Tensor))


def _compute(formula: Formula, dtype: Any, operands: Sequence[Any], result_dtype: Any) -> Tensor:
    arrays, private = [], False
    for x in operands:
        if isinstance(x, Tensor):
            arrays.append(x._array)
            device = x._device
            private = private or x._private
        else:
            arrays.append(x)
    try:
        array = device.kernels.elementwise(formula, dtype, arrays, result_dtype)
    except ValueError:
        _broadcast_shape(operands)  # raises the error that users know
        raise
    result = wrap(array, device)
    if private and not array.flags.c_contiguous:
        result._private = True
    return result


_CUT = Elementwise("overwrite", lambda x: x, zero_gradient)


def elementwise_op(
    *names: str, in_place: bool = True, operator: str = ""
) -> Callable[[Callable[..., Any]], Callable[..., Tensor]]:
    """Publish a function that checks its arguments and returns `(an Elementwise, *its operands)`.

    From it come the op, its in-place form and, for `operator="add"`, `__add__`, `__radd__` and `__iadd__`.
    """

    def declare(choose: Callable[..., Any]) -> Callable[..., Tensor]:
        @functools.wraps(choose)
        def apply(*args: Any, **kwargs: Any) -> Tensor:
            chosen = choose(*args, **kwargs)
            return chosen[0].apply(chosen[1:])

        @functools.wraps(choose)
        def apply_in_place(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            chosen = choose(self, *args, **kwargs)
            return chosen[0].apply(chosen[1:], self)

        op(*names)(apply)
        for name in (names or (choose.__name__,)) if in_place else ():
            bind(f"{name}_", apply_in_place)
        if operator:
            _bind_operator(operator, choose)
        return apply

    return declare


_OPERAND_TYPES = (Tensor, float, int, np.generic, np.ndarray)
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def _bind_operator(name: str, choose: Callable[..., Any]) -> None:
    def forward(self: Tensor, other: Any) -> Tensor:
        if not isinstance(other, _OPERAND_TYPES):
            return NotImplemented
        chosen = choose(self, other)
        return chosen[0].apply(chosen[1:])

    def reflected(self: Tensor, other: Any) -> Tensor:
        if not isinstance(other, _OPERAND_TYPES):
            return NotImplemented
        chosen = choose(other, self)
        return chosen[0].apply(chosen[1:])

    def augmented(self: Tensor, other: Any) -> Tensor:
        chosen = choose(self, other)
        return chosen[0].apply(chosen[1:], self)

    bind(f"__{name}__", forward)
    if name not in _COMPARISONS:
        bind(f"__r{name}__", reflected)
        bind(f"__i{name}__", augmented)


def unary_op(
    name: str, formula: Formula, gradient: Formula | None, *aliases: str, domain: str = TO_FLOAT
) -> Callable[..., Tensor]:
    """Publish an op of one tensor and nothing else."""
    chosen = Elementwise(name, formula, gradient, domain=domain)

    def choose(input: Tensor) -> Any:
        if not isinstance(input, Tensor):
            raise TypeError(f"{name}() takes a Tensor, not {type(input).__name__}")
        return chosen, input

    choose.__name__ = choose.__qualname__ = name
    return elementwise_op(name, *aliases)(choose)


def binary_op(chosen: Elementwise, *aliases: str, in_place: bool = True, operator: str = "") -> Callable[..., Tensor]:
    """Publish an op of two operands and nothing else."""

    def choose(input: Any, other: Any) -> Any:
        return chosen, input, other

    choose.__name__ = choose.__qualname__ = chosen.name
    return elementwise_op(chosen.name, *aliases, in_place=in_place, operator=operator)(choose)


WHERE = Elementwise(
    "where",
    lambda condition, a, b: where(condition, a, b),
    None,
    lambda grad, condition: where(condition, grad, 0),
    lambda grad, condition: where(condition, 0, grad),
    masks=1,
)


@method()
def _choose(condition: Tensor, chosen: Any, otherwise: Any) -> Tensor:
    """What lets a formula's `where` run on tensors."""
    return WHERE(condition, chosen, otherwise)
