"""Call a kernel from Python, spread over the thread pool."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from distnn_kernels.cpu.jit import threads
from distnn_kernels.cpu.jit.bindings import PointerType, wrap
from distnn_kernels.cpu.jit.compiler import address, call, compiled, native_type, parameter_types
from distnn_kernels.cpu.jit.values import I32, I64, INT64, Value


@intrinsic
def _spread(typing_context: Any, body: Any, count: Any, cycles: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, codes: Any) -> None:
        frame = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, [codes[0], codes[3]]))
        task = ir.Function(builder.module, native_type([frame.type, I64, I64]), "task")
        task.linkage = "internal"
        inner = ir.IRBuilder(task.append_basic_block())
        target, packed = cgutils.unpack_tuple(inner, inner.load(task.args[2]), 2)
        values = [wrap(inner, *pair) for pair in zip(arguments, cgutils.unpack_tuple(inner, packed, len(arguments)))]
        call(*[Value(inner, code, INT64) for code in (target, *task.args[3:])], *values)
        inner.ret(I32(0))
        job = [builder.ptrtoint(task, I64), builder.ptrtoint(frame, I64), codes[1], codes[2]]
        threads.run_job(*[Value(builder, code, INT64) for code in job])

    return types.none(body, count, cycles, arguments), emit


def _drive(body: int, count: int, cycles: int, arguments: tuple[Any, ...]) -> None:
    _spread(body, count, cycles, arguments)


class kernel(dict[Any, Callable[..., None]]):
    """Decorates `body(start, stop, ...)`, which does items `start` to `stop` of a job, serially.

    `body[dtype](count, cycles, ...)` then does items 0 to `count` on as many threads as `cycles`, the job's
    rough total cost, makes worthwhile. Nothing is checked: the caller answers for dtypes, layouts and bounds.
    """

    def __init__(self, body: Callable[..., None], detail: str = "") -> None:
        self._body, self._detail = body, detail

    def __missing__(self, dtype: Any) -> Callable[..., None]:
        # All pointers look alike to the driver, so kernels with like parameters share one.
        kinds = [
            PointerType("uint8") if type(kind) is PointerType else kind
            for kind in parameter_types(self._body, dtype)[2:]
        ]
        signature = (types.int64, types.int64, types.int64, types.BaseTuple.from_types(kinds))
        drive = compiled(_drive, signature, from_python=True).entry_point
        body = address(self._body, dtype, self._detail)
        threads.start_workers()

        def run(count: int, cycles: int, *arguments: Any) -> None:
            drive(body, count, cycles, arguments)

        self[dtype] = run
        return run
