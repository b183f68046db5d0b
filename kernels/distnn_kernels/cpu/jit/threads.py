"""The thread pool. Workers live inside compiled code, so handing them a job takes well under a microsecond.

A job is cut into chunks. Each thread starts on its own share, which keeps its data in its own cache from
one kernel to the next, and then takes what the others have not reached. Nobody waits for a sleeping thread.
"""

import atexit
import ctypes
import os
import threading
from typing import Any

import llvmlite.binding
import numpy as np
from llvmlite import ir

from distnn_kernels.cpu.jit import host
from distnn_kernels.cpu.jit.bindings import emitted, external_address
from distnn_kernels.cpu.jit.compiler import call, compiled, inline, parameter_types, routine
from distnn_kernels.cpu.jit.memory_access import Longs, Pointer
from distnn_kernels.cpu.jit.values import I32, I64, INT64, Value, call_function
from distnn_launcher.cores import usable_cores

MAX_THREADS = 1024
_CHUNK_CYCLES = 12_000  # less work than this is not worth moving to another core
_CHUNKS_PER_THREAD = 8
_SPINS_BEFORE_SLEEP = 1 << 15
_SPINS_PER_YIELD = 1 << 9

# The pool's words. Those that different threads write lie 128 bytes apart.
_LINE = 16
_THREADS, _BUSY = 0, 1
_EPOCH, _OPEN, _STOP, _TASK, _FRAME, _COUNT, _CHUNKS, _TEAM = range(_LINE, _LINE + 8)
_WORKING = 2 * _LINE
_SEATS = 3 * _LINE  # one line a thread:
_NEXT_CHUNK, _ASLEEP, _WAKE_LOCK = range(3)

_pool = np.zeros(_SEATS + _LINE * MAX_THREADS, np.int64)
llvmlite.binding.add_symbol("distnn_pool", _pool.ctypes.data)
_workers: list[threading.Thread] = []
_started = False


def _word(pointer: Pointer) -> Any:
    return pointer.builder.bitcast(pointer.code, I64.as_pointer())


@emitted
def atomic_read(word: Pointer) -> Value:
    return Value(word.builder, word.builder.load_atomic(_word(word), "seq_cst", 8), INT64)


@emitted
def atomic_swap(word: Pointer, value: Value) -> Value:
    return value.like(word.builder.atomic_rmw("xchg", _word(word), value.code, "seq_cst"))


@emitted
def atomic_add(word: Pointer, amount: Value) -> Value:
    """Returns the word as it was before."""
    return amount.like(word.builder.atomic_rmw("add", _word(word), amount.code, "seq_cst"))


@emitted
def relax(spins: Value) -> None:
    """One turn of a wait loop. Now and then it offers the core to a thread that has work."""
    builder = spins.builder
    name, arguments = ("llvm.aarch64.hint", [I32(1)]) if host.IS_ARM else ("llvm.x86.sse2.pause", [])
    call_function(builder, name, ir.VoidType(), arguments)
    with builder.if_then(((spins & (_SPINS_PER_YIELD - 1)) == _SPINS_PER_YIELD - 1).code):
        call_function(builder, "sched_yield", I32, [])


# Python's low-level locks need no GIL, and any thread may release one.
@emitted
def _sleep(lock: Value) -> None:
    call_function(lock.builder, "PyThread_acquire_lock", I32, [lock.code, I32(1)])


@emitted
def _wake(lock: Value) -> None:
    call_function(lock.builder, "PyThread_release_lock", ir.VoidType(), [lock.code])


@emitted
def _shared_pool(anchor: Value) -> Pointer:
    return Pointer.at(external_address(anchor.builder, "distnn_pool"), INT64)


@inline
def _work(pool: Longs, thread: int) -> None:
    team, chunks, count = pool[_TEAM], pool[_CHUNKS], pool[_COUNT]
    for turn in range(team):
        owner = (thread + turn) % team
        while True:
            chunk = atomic_add(pool + (_SEATS + _LINE * owner + _NEXT_CHUNK), 1)
            if chunk >= chunks * (owner + 1) // team:
                break
            call(pool[_TASK], pool[_FRAME], count * chunk // chunks, count * (chunk + 1) // chunks)


@inline
def _announce(pool: Longs, team: int) -> None:
    atomic_add(pool + _EPOCH, 1)
    for thread in range(1, team):
        seat = pool + (_SEATS + _LINE * thread)
        if atomic_read(seat + _ASLEEP) and atomic_swap(seat + _ASLEEP, 0):
            _wake(seat[_WAKE_LOCK])


@routine
def run_job(task: int, frame: int, count: int, cycles: int) -> None:
    """Call `task(frame, start, stop)` over `range(count)`; `cycles` is the whole job's rough cost."""
    pool = _shared_pool(task)
    threads = pool[_THREADS]
    chunks = min(count, cycles // _CHUNK_CYCLES, threads * _CHUNKS_PER_THREAD)
    if threads < 2 or chunks < 2 or atomic_swap(pool + _BUSY, 1):
        if count > 0:
            call(task, frame, 0, count)
        return
    team = min(threads, chunks)
    chunks -= chunks % team if chunks < count else 0
    pool[_TASK], pool[_FRAME], pool[_COUNT], pool[_CHUNKS], pool[_TEAM] = task, frame, count, chunks, team
    for thread in range(team):
        pool[_SEATS + _LINE * thread + _NEXT_CHUNK] = chunks * thread // team
    atomic_swap(pool + _OPEN, 1)
    _announce(pool, team)
    _work(pool, 0)
    atomic_swap(pool + _OPEN, 0)
    spins = 0
    while atomic_read(pool + _WORKING):
        spins += 1
        relax(spins)
    atomic_swap(pool + _BUSY, 0)


def _serve(pool: Longs, thread: int) -> None:
    """A worker's life. Thread 0 is the caller of jobs; as such, this tells the workers to stop."""
    if thread == 0:
        atomic_swap(pool + _STOP, 1)
        _announce(pool, MAX_THREADS)
    seat, seen, spins = pool + (_SEATS + _LINE * thread), 0, 0
    while True:
        epoch = atomic_read(pool + _EPOCH)
        if atomic_read(pool + _STOP):
            return
        if epoch != seen:
            seen = epoch
            atomic_add(pool + _WORKING, 1)
            if atomic_read(pool + _OPEN) and thread < pool[_TEAM]:
                _work(pool, thread)
            atomic_add(pool + _WORKING, -1)
            spins = 0 if thread < pool[_THREADS] else _SPINS_BEFORE_SLEEP
        elif spins < _SPINS_BEFORE_SLEEP:
            spins += 1
            relax(spins)
        else:
            atomic_swap(seat + _ASLEEP, 1)
            # If a job came meanwhile, withdraw; if the caller saw the flag first, consume its wake-up.
            if atomic_read(pool + _EPOCH) == seen or not atomic_swap(seat + _ASLEEP, 0):
                _sleep(seat[_WAKE_LOCK])


def _server() -> Any:
    return compiled(_serve, parameter_types(_serve, "int64"), from_python=True).entry_point


def get_num_threads() -> int:
    """How many threads a kernel may use."""
    return int(_pool[_THREADS])


def set_num_threads(count: int) -> None:
    if not isinstance(count, int) or not 1 <= count <= MAX_THREADS:
        raise RuntimeError(f"set_num_threads expects an integer from 1 to {MAX_THREADS}, but got {count!r}")
    _pool[_THREADS] = count
    if _started:
        start_workers()


def start_workers() -> None:
    global _started
    _started = True
    allocate_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
    for thread in range(len(_workers) + 1, get_num_threads()):
        lock = _pool[_SEATS + _LINE * thread + _WAKE_LOCK] = allocate_lock()
        ctypes.pythonapi.PyThread_acquire_lock(ctypes.c_void_p(lock), 1)
        _workers.append(threading.Thread(target=_server(), args=(_pool, thread), name="distnn-worker", daemon=True))
        _workers[-1].start()


@atexit.register
def _stop_workers() -> None:
    """Workers must leave compiled code before the interpreter frees it."""
    if _workers:
        _server()(_pool, 0)
        for worker in _workers:
            worker.join()


def _forget_workers() -> None:
    """A forked child has none of its parent's threads, and usually shares the cores with its siblings."""
    _workers.clear()
    _pool[:] = 0
    _pool[_THREADS] = 1


os.register_at_fork(after_in_child=_forget_workers)
_requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
set_num_threads(min(MAX_THREADS, int(_requested) if _requested.isdecimal() and int(_requested) else usable_cores()))
