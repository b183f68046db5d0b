"""Teach Numba about pointers and vectors, and let it call functions that emit LLVM IR."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding
import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import NativeValue, lower_builtin, models, register_model, unbox

from distnn_kernels.cpu.jit.memory_access import ADDRESS, Pointer
from distnn_kernels.cpu.jit.values import (
    BOOL,
    I64,
    INT64,
    Value,
    Variable,
    call_function,
    either,
    llvm_type,
    loop,
    when,
)
from distnn_kernels.formula import maximum, minimum, where

MAX_SLOTS = 24


class PointerType(types.Type):
    def __init__(self, element: Any) -> None:
        self.element = np.dtype(element)
        super().__init__(f"{type(self).__name__}_{self.element.name}")


class SlotsType(PointerType):
    """Arrives from Python as a tuple; see `Slots`."""


class VectorType(types.Type):
    def __init__(self, element: np.dtype, lanes: int, compared: np.dtype) -> None:
        self.element, self.lanes, self.compared = element, lanes, compared
        super().__init__(f"Vector_{lanes}_{element.name}_{compared.name}")


register_model(PointerType)(models.OpaqueModel)
register_model(SlotsType)(models.OpaqueModel)


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, llvm_type(kind.element, kind.lanes))


# Unboxing reads an array's data pointer, the first field after the object's header in NumPy's stable ABI.
# One compiled signature so serves every shape, layout and number of dimensions.
_HEADER_WORDS = object.__basicsize__ // 8
for _kind in (np.ndarray, float):
    llvmlite.binding.add_symbol(f"distnn_type_{_kind.__name__}", id(_kind))


def external_address(builder: Any, symbol: str) -> Value:
    variable = builder.module.globals.get(symbol) or ir.GlobalVariable(builder.module, ir.IntType(8), symbol)
    return Pointer(builder, variable, INT64).address()


def _has_type(thing: Pointer, kind: type) -> Value:
    return thing[_HEADER_WORDS - 1] == external_address(thing.builder, f"distnn_type_{kind.__name__}")


@unbox(PointerType)
def _unbox_pointer(kind: Any, source: Any, unboxing: Any) -> Any:
    builder, api = unboxing.builder, unboxing.pyapi
    thing = Pointer(builder, source, INT64)
    address, is_array = Variable(Value(builder, I64(0), INT64)), _has_type(thing, np.ndarray)
    with when(is_array):
        address.set(thing[_HEADER_WORDS])
    wrong = ~is_array & Value(builder, builder.icmp_unsigned("!=", source, api.borrow_none()), BOOL)
    with when(wrong):
        api.err_set_string("PyExc_TypeError", "a CPU kernel takes NumPy arrays")
    return NativeValue(Pointer.at(address.get(), INT64).code, is_error=wrong.code)


@unbox(SlotsType)
def _unbox_slots(kind: Any, source: Any, unboxing: Any) -> Any:
    builder, api = unboxing.builder, unboxing.pyapi
    slots = Pointer(builder, builder.bitcast(cgutils.alloca_once(builder, I64, MAX_SLOTS), ADDRESS), INT64)
    count = Value(builder, api.tuple_size(source), INT64)
    with when(count > MAX_SLOTS):
        api.err_set_string("PyExc_ValueError", f"a kernel takes at most {MAX_SLOTS} operands")
    with loop((count > MAX_SLOTS)._choose(0, count)) as index:
        item = call_function(builder, "PyTuple_GetItem", api.pyobj, [source, index.code])
        thing = Pointer(builder, item, INT64)
        with either(_has_type(thing, np.ndarray) | _has_type(thing, float)) as (first_field, integer):
            with first_field:
                slots[index] = thing[_HEADER_WORDS]
            with integer:
                slots[index] = Value(builder, api.long_as_longlong(item), INT64)
    return NativeValue(slots.code, is_error=api.c_api_error())


def wrap(builder: Any, kind: Any, code: Any) -> Any:
    """A Numba value as a `Pointer`, a `Value`, or a Python constant."""
    if isinstance(kind, types.Literal):
        return kind.literal_value
    if isinstance(kind, PointerType):
        return Pointer(builder, code, kind.element)
    if isinstance(kind, VectorType):
        return Value(builder, code, kind.element, kind.compared)
    return Value(builder, code, np.dtype(kind.name))


def _numba_type(result: Any) -> Any:
    if isinstance(result, tuple):
        return types.BaseTuple.from_types([_numba_type(part) for part in result])
    if isinstance(result, Pointer):
        return PointerType(result.dtype)
    if isinstance(result, int):
        return types.int64
    return VectorType(result.dtype, result.lanes, result.numeric_dtype) if result.lanes else from_dtype(result.dtype)


def _unwrap(context: Any, builder: Any, result: Any) -> Any:
    if result is None:
        return context.get_dummy_value()
    if isinstance(result, tuple):
        return context.make_tuple(builder, _numba_type(result), [_unwrap(context, builder, part) for part in result])
    return I64(result) if isinstance(result, int) else result.code


def _result_type(emit: Callable[..., Any], kinds: Sequence[Any]) -> Any:
    """Find what `emit` returns by running it into a function that is thrown away."""
    if getattr(emit, "__annotations__", {}).get("return", ...) is None:
        return types.none
    codes = [_placeholder(types.unliteral(kind)) for kind in kinds]
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), codes), "trial")
    builder = ir.IRBuilder(function.append_basic_block())
    return _numba_type(emit(*[wrap(builder, kind, code) for kind, code in zip(kinds, function.args)]))


def _placeholder(kind: Any) -> Any:
    if isinstance(kind, PointerType):
        return ADDRESS
    return llvm_type(kind.element, kind.lanes) if isinstance(kind, VectorType) else llvm_type(np.dtype(kind.name))


def _bind(key: Any, emit: Callable[..., Any], patterns: Sequence[tuple[Any, ...]], literals: bool = False) -> None:
    """Make `key(...)` in compiled code run `emit`, for arguments whose leading types match a pattern."""
    results: dict[Any, Any] = {}

    class Template(AbstractTemplate):
        prefer_literal = literals

        def generic(self, kinds: Any, keywords: Any) -> Any:
            kinds = tuple(kinds if literals else map(types.unliteral, kinds))
            if keywords or not any(all(map(isinstance, kinds, pattern)) for pattern in patterns):
                return None
            if kinds not in results:
                results[kinds] = _result_type(emit, kinds)
            return results[kinds](*kinds)

    def lower(context: Any, builder: Any, signature: Any, codes: Any) -> Any:
        return _unwrap(context, builder, emit(*[wrap(builder, *pair) for pair in zip(signature.args, codes)]))

    Template.key = key
    infer_global(key, types.Function(Template))
    for pattern in patterns:
        lower_builtin(key, *pattern, types.VarArg(types.Any))(lower)


def emitted(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Let compiled code call `emit`, which runs once, at compile time, on `Value`s and `Pointer`s."""
    _bind(emit, emit, [()])
    return emit


def emitted_with_constants(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Like `emitted`, but constant integers arrive as Python's own."""
    _bind(emit, emit, [()], literals=True)
    return emit


for _name in ("add", "sub", "mul", "truediv", "and_", "or_", "lt", "le", "gt", "ge", "eq", "ne", "neg", "invert"):
    _operator = getattr(operator, _name)
    _patterns: list[Any] = (
        [(VectorType,)] if _name in ("neg", "invert") else [(VectorType,), (types.Number, VectorType)]
    )
    _patterns += [(PointerType,)] * (_name == "add")
    _bind(_operator, _operator, _patterns)
    if _in_place := getattr(operator, f"i{_name.rstrip('_')}", None):
        _bind(_in_place, _operator, _patterns)
_bind(operator.getitem, Pointer.__getitem__, [(PointerType,)])
_bind(operator.setitem, Pointer.__setitem__, [(PointerType,)])
_bind(bool, lambda pointer: pointer.address() != 0, [(PointerType,)])
emitted(where)
emitted(maximum)
emitted(minimum)
