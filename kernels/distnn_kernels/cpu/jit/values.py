"""Numbers and SIMD vectors while code is being generated: each operation emits LLVM IR."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from distnn_kernels.cpu.jit import vector_math
from distnn_kernels.formula import Operand

BOOL, INT32, INT64, FLOAT32, FLOAT64 = map(np.dtype, ["bool", "int32", "int64", "float32", "float64"])
I32, I64 = ir.IntType(32), ir.IntType(64)

_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_BITWISE = {"and": "and_", "or": "or_", "xor": "xor", "not": "not_"}
_FLOAT_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_FLOAT_INTRINSICS = {"abs": "fabs", "round": "rint", "multiply_add": "fmuladd"} | {
    name: name for name in ("sqrt", "floor", "ceil", "trunc", "copysign")
}


def llvm_type(dtype: np.dtype, lanes: int = 0) -> Any:
    if dtype.kind == "f":
        element = {2: ir.HalfType, 4: ir.FloatType, 8: ir.DoubleType}[dtype.itemsize]()
    else:
        element = ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)
    return ir.VectorType(element, lanes) if lanes else element


def call_function(builder: Any, name: str, result: Any, arguments: Sequence[Any]) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def type_suffix(kind: Any) -> str:
    """How an LLVM intrinsic's name spells a type."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{kind.element.intrinsic_name}"
    return kind.intrinsic_name


class Value(Operand):
    """A scalar or a vector. In mixed arithmetic, vectors set the dtype, and floats beat integers."""

    def __init__(self, builder: Any, code: Any, dtype: np.dtype, compared: np.dtype = INT64) -> None:
        self.builder, self.code, self.dtype = builder, code, dtype
        self.lanes: int = code.type.count if isinstance(code.type, ir.VectorType) else 0
        # A mask that meets only constants, as in where(x > 0, 1, 0), acts in the dtype that was compared.
        self.numeric_dtype = compared if dtype == BOOL else dtype

    def like(self, code: Any) -> "Value":
        return Value(self.builder, code, self.dtype, self.numeric_dtype)

    def constant(self, number: Any, dtype: Any = None, lanes: int | None = None) -> "Value":
        """A number, or one number a lane, by default in this value's dtype and width."""
        dtype = self.dtype if dtype is None else np.dtype(dtype)
        lanes = self.lanes if lanes is None else lanes
        with np.errstate(over="ignore"):
            numbers = np.broadcast_to(np.asarray(number).astype(dtype), lanes or ()).tolist()
        return Value(self.builder, ir.Constant(llvm_type(dtype, lanes), numbers), dtype)

    def splat(self, lanes: int) -> "Value":
        if self.lanes == lanes:
            return self
        first = self.builder.insert_element(llvm_type(self.dtype, lanes)(ir.Undefined), self.code, I32(0))
        return self.like(self.builder.shuffle_vector(first, first, ir.VectorType(I32, lanes)(None)))

    def shuffle(self, other: "Value", order: Sequence[int]) -> "Value":
        """Lanes picked from this vector followed by `other`."""
        picks = ir.VectorType(I32, len(order))(list(order))
        return self.like(self.builder.shuffle_vector(self.code, other.code, picks))

    def lane(self, index: int) -> "Value":
        return self.like(self.builder.extract_element(self.code, I32(index)))

    def view(self, dtype: Any) -> "Value":
        """The same bits as another dtype."""
        dtype = np.dtype(dtype)
        return Value(self.builder, self.builder.bitcast(self.code, llvm_type(dtype, self.lanes)), dtype)

    def to(self, dtype: Any) -> "Value":
        source, dtype = self.dtype, np.dtype(dtype)
        if dtype == source:
            return self
        if dtype == BOOL:
            return self != 0
        widens, signed = source == BOOL or dtype.itemsize > source.itemsize, source.kind == "i"
        if source.kind == "f" and dtype.kind == "f":
            instruction = "fpext" if widens else "fptrunc"
        elif source.kind == "f":
            if dtype not in (INT32, INT64):
                return self.to(INT64).to(dtype)  # wraps round, as PyTorch does
            instruction = "fptosi"
        elif dtype.kind == "f":
            instruction = "sitofp" if signed else "uitofp"
        else:
            instruction = ("sext" if signed else "zext") if widens else "trunc"
        return Value(self.builder, getattr(self.builder, instruction)(self.code, llvm_type(dtype, self.lanes)), dtype)

    def multiply_add(self, factor: Any, addend: Any) -> "Value":
        return self.apply("multiply_add", self, factor, addend)

    def apply(self, name: str, *operands: Any) -> "Value":
        if name == "uniform":
            return vector_math.uniform(*operands)
        if name == "where":
            condition = self.to(BOOL)
            chosen, otherwise = condition._unify(operands[1:], keep_masks=True)
            return chosen.like(self.builder.select(condition.splat(chosen.lanes).code, chosen.code, otherwise.code))
        values = self._unify(operands, keep_masks=name in _BITWISE)
        first, codes = values[0], [value.code for value in values]
        if name in _BITWISE:
            return first.like(getattr(self.builder, _BITWISE[name])(*codes))
        if name in _COMPARISONS:
            floats = "fcmp_unordered" if name == "!=" else "fcmp_ordered"
            compare = {"f": floats, "i": "icmp_signed", "u": "icmp_unsigned"}[first.dtype.kind]
            return Value(self.builder, getattr(self.builder, compare)(name, *codes), BOOL, first.dtype)
        return _float_operation(name, values) if first.dtype.kind == "f" else _integer_operation(name, values)

    def _unify(self, operands: Sequence[Any], keep_masks: bool) -> list["Value"]:
        values = [operand for operand in operands if isinstance(operand, Value)]
        lanes = max(value.lanes for value in [self, *values])
        if keep_masks and all(x.dtype == BOOL if isinstance(x, Value) else isinstance(x, bool) for x in operands):
            dtype = BOOL
        else:
            leader = max([*values, self], key=lambda x: (x.lanes > 0, x.dtype != BOOL, x.dtype.kind == "f"))
            dtype = leader.numeric_dtype
        return [x.to(dtype).splat(lanes) if isinstance(x, Value) else self.constant(x, dtype, lanes) for x in operands]


def _float_operation(name: str, values: list[Value]) -> Value:
    first, codes = values[0], [value.code for value in values]
    builder, kind = first.builder, first.code.type
    if name in _FLOAT_INSTRUCTIONS:
        return first.like(getattr(builder, _FLOAT_INSTRUCTIONS[name])(*codes, flags=["contract"]))
    if name == "neg":
        return first.like(builder.fneg(*codes))
    if name in _FLOAT_INTRINSICS:
        return first.like(call_function(builder, f"llvm.{_FLOAT_INTRINSICS[name]}.{type_suffix(kind)}", kind, codes))
    if name in vector_math.FUNCTIONS:
        return vector_math.FUNCTIONS[name](*values)
    return call_libm(name, values)


def call_libm(name: str, values: Sequence[Value]) -> Value:
    """The C library's function, a lane at a time."""
    first = values[0]
    if not first.lanes:
        symbol = name + "f" * (first.dtype == FLOAT32)
        return first.like(call_function(first.builder, symbol, first.code.type, [value.code for value in values]))
    result = first.code
    for lane in range(first.lanes):
        part = call_libm(name, [value.lane(lane) for value in values])
        result = first.builder.insert_element(result, part.code, I32(lane))
    return first.like(result)


def _integer_operation(name: str, values: list[Value]) -> Value:
    x, y = values[0], values[-1]
    builder, signed, bits = x.builder, x.dtype.kind == "i", 8 * x.dtype.itemsize
    if name in ("add", "sub", "mul"):
        return x.like(getattr(builder, name)(x.code, y.code))
    if name == "multiply_add":
        return x * values[1] + y
    if name in ("floor", "ceil", "round", "trunc"):
        return x
    if name == "neg":
        return 0 - x
    if name == "abs":
        return (x < 0)._choose(-x, x)
    if name == "div":
        # The processor traps on x / 0 and on the smallest integer / -1.
        negates = y == -1 if signed else y != y
        divisor = ((y == 0) | negates)._choose(1, y)
        return negates._choose(-x, x.like((builder.sdiv if signed else builder.udiv)(x.code, divisor.code)))
    if name == "fmod":
        return x - x / y * y
    if name in ("shift_left", "shift_right"):
        in_range = (y >= 0) & (y < bits)
        shift = builder.shl if name == "shift_left" else builder.ashr if signed else builder.lshr
        shifted = x.like(shift(x.code, in_range._choose(y, bits - 1).code))
        return shifted if signed and name == "shift_right" else in_range._choose(shifted, 0)
    raise TypeError(f"{name} is not defined for {x.dtype}")


class Variable:
    """A value that may change inside a loop or a branch."""

    def __init__(self, initial: Value) -> None:
        self._initial = initial
        self._slot = cgutils.alloca_once(initial.builder, initial.code.type)
        self.set(initial)

    def get(self) -> Value:
        return self._initial.like(self._initial.builder.load(self._slot))

    def set(self, value: Value) -> None:
        self._initial.builder.store(value.code, self._slot)


@contextlib.contextmanager
def loop(stop: Value, start: Any = 0, step: int = 1) -> Iterator[Value]:
    """Emit `for index in range(start, stop, step)`, which LLVM will not unroll."""
    builder, index = stop.builder, Variable(stop * 0 + start)
    test, body, done = (builder.append_basic_block(name) for name in ("test", "body", "done"))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch((index.get() < stop).code, body, done)
    builder.position_at_end(body)
    yield index.get()
    index.set(index.get() + step)
    builder.branch(test).set_metadata("llvm.loop", _rolled_loop(builder.module))
    builder.position_at_end(done)


def _rolled_loop(module: Any) -> Any:
    hint = module.add_metadata(["llvm.loop.unroll.disable"])
    node = ir.MDValue(module, [], name=str(len(module.metadata)))
    node.operands = (node, hint)  # LLVM identifies a loop by a node that names itself
    return node


def when(condition: Value) -> Any:
    """`with when(condition):` emits an `if`."""
    return condition.builder.if_then(condition.code)


def either(condition: Value) -> Any:
    """`with either(condition) as (then, otherwise):` emits an `if` and its `else`."""
    return condition.builder.if_else(condition.code)
