"""Compile a function once for each dtype, or load it from the cache, and call it from other compiled code."""

import functools
import inspect
import os
import pickle
import pkgutil
import re
import typing
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import llvmlite.binding
import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils, serialize
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from distnn_kernels.cpu.jit import cache
from distnn_kernels.cpu.jit.bindings import PointerType, SlotsType, emitted
from distnn_kernels.cpu.jit.memory_access import ADDRESS, Pointer
from distnn_kernels.cpu.jit.values import I32, Value

# Compiled code neither allocates nor raises.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_ROUTINE_SYMBOL = re.compile(r'@"(distnn_kernels[\w.]+:\w+)/(\w+)"')

_loaded: dict[str, Any] = {}

# A child forked while another thread compiles would wait for these locks for ever.
for _lock in (llvmlite.binding.ffi.lib._lock._lock, global_compiler_lock):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """A small helper that is compiled into each of its callers."""
    return numba.njit(function, forceinline=True, no_cpython_wrapper=True, **_OPTIONS)


def parameter_types(function: Callable[..., Any], dtype: Any) -> tuple[Any, ...]:
    """Numba's types for a function's annotations; a bare `Pointer` points to `dtype`."""
    plain = {int: types.int64, bool: types.int64, float: types.float64, Pointer: PointerType(dtype)}

    def convert(annotation: Any) -> Any:
        if annotation in plain:
            return plain[annotation]
        _, element, *slots = typing.get_args(annotation)
        return (SlotsType if slots else PointerType)(element)

    return tuple(convert(parameter.annotation) for parameter in inspect.signature(function).parameters.values())


def compiled(function: Any, kinds: Sequence[Any], detail: str = "", from_python: bool = False) -> Any:
    """Numba's compile result. `detail` must tell apart the closures that one function can have."""
    name = cache.key(function.__code__.co_filename, function.__qualname__, kinds, detail, from_python)
    with global_compiler_lock:
        if name not in _loaded:
            entry = cache.fetch(name, functools.partial(_compile, function, kinds, name, from_python))
            if name not in _loaded:
                routines, result = pickle.loads(entry)
                for path, dtype in routines:
                    _link(pkgutil.resolve_name(path), dtype)
                _loaded[name] = CompileResult._rebuild(cpu_target.target_context, *result)
        return _loaded[name]


def _compile(function: Any, kinds: Sequence[Any], name: str, from_python: bool) -> bytes:
    # Symbols are named after the function, and code from other processes' caches shares one namespace.
    renamed = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    renamed.__qualname__ = f"{function.__name__}_{name}"
    dispatcher = numba.njit(renamed, nogil=True, no_cpython_wrapper=not from_python, **_OPTIONS)
    dispatcher.compile(tuple(kinds))
    result = _loaded[name] = dispatcher.overloads[tuple(kinds)]
    routines = sorted(set(_ROUTINE_SYMBOL.findall(result.library.get_llvm_str())))
    return serialize.dumps((routines, result._reduce()))


def address(function: Callable[..., Any], dtype: Any, detail: str = "") -> int:
    """Where the machine code of `function` for `dtype` starts; see `call`."""
    result = compiled(function, parameter_types(function, dtype), detail)
    return result.library.get_pointer_to_function(result.fndesc.mangled_name)


def native_type(parameters: Sequence[Any]) -> Any:
    """Numba's calling convention: a status, and places for a result and an exception, all unused here."""
    return ir.FunctionType(I32, [ADDRESS, ADDRESS, *parameters])


def call_native(builder: Any, target: Any, codes: Sequence[Any]) -> None:
    unused = builder.bitcast(cgutils.alloca_once(builder, ADDRESS), ADDRESS)
    builder.call(target, [unused, unused, *codes])


@emitted
def call(target: Value, *arguments: Any) -> None:
    """Call the compiled function at an address. The arguments' types must be exactly its parameters'."""
    codes = [argument.code for argument in arguments]
    kind = native_type([code.type for code in codes]).as_pointer()
    call_native(target.builder, target.builder.inttoptr(target.code, kind), codes)


def routine(function: Callable[..., None]) -> Callable[..., None]:
    """A large helper that is compiled once and linked, not copied, into the kernels that call it.

    Its dtype is that of its first bare `Pointer`. It must be a global of its module.
    """
    annotations = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]

    @functools.wraps(function)
    def emit(*arguments: Any) -> None:
        dtype = arguments[annotations.index(Pointer)].dtype.name if Pointer in annotations else "int64"
        builder, codes = arguments[0].builder, []
        for argument, kind in zip(arguments, parameter_types(function, dtype), strict=True):
            if isinstance(kind, PointerType) and argument.dtype != kind.element:
                raise TypeError(f"{function.__name__} takes a pointer to {kind.element}, not to {argument.dtype}")
            codes.append(argument.code if isinstance(kind, PointerType) else argument.to(kind.name).code)
        signature = native_type([code.type for code in codes])
        call_native(builder, cgutils.get_or_insert_function(builder.module, signature, _link(emit, dtype)), codes)

    return emitted(emit)


@functools.cache
def _link(callee: Any, dtype: str) -> str:
    symbol = f"{callee.__module__}:{callee.__name__}/{dtype}"
    llvmlite.binding.add_symbol(symbol, address(callee.__wrapped__, dtype))
    return symbol
