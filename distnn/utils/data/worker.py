"""The life of a loader's worker process."""

import contextlib
import dataclasses
import fcntl
import gc
import itertools
import os
import pickle
import signal
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

from distnn.utils.data.readers import Exhausted, Reader, seed_everything
from distnn.utils.data.slot import Slot
from distnn_kernels.cpu.jit.threads import set_num_threads


@dataclasses.dataclass(frozen=True)
class WorkerInfo:
    id: int
    num_workers: int
    seed: int
    dataset: Any  # this worker's copy


_info: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """None outside a loader's worker."""
    return _info


def _die_with_loader(lifeline: Connection) -> None:
    """The kernel kills this process when the pipe's other end closes, even if it is stuck and holds the GIL."""
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if lifeline.poll():
        os._exit(1)
    # These reach a whole process group, and the parent may need more batches before it stops.
    # A handler, unlike SIG_IGN, does not pass on to programs that the dataset runs.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: None)
        signal.siginterrupt(number, False)


def _portable(error: Exception, worker: int) -> Exception:
    """A copy of the error that survives pickling, with its traceback as a note."""
    try:
        twin = pickle.loads(pickle.dumps(error))
    except Exception:
        twin = RuntimeError(f"{type(error).__name__}: {error}")
    trace = "".join(traceback.format_exception(error)).rstrip()
    twin.add_note(f"Caught {type(error).__name__} in DataLoader worker process {worker}.\nOriginal {trace}")
    return twin


def serve(
    reader: Reader,
    info: WorkerInfo,
    init_fn: Callable[[int], None] | None,
    slots: Sequence[Slot],
    bell: Connection,
    lifeline: Connection,
) -> None:
    """At each ring of the bell, replace the next slot's `(epoch, task)` by `(batch, error)`, and ring back."""
    global _info
    _info = info
    _die_with_loader(lifeline)
    gc.freeze()  # collections would copy the pages of the parent's objects
    set_num_threads(1)
    seed_everything(info.seed, [info.id, *reversed(divmod(info.seed - info.id, 2**32))])
    begun = None
    with contextlib.suppress(EOFError, ConnectionError):
        for slot in itertools.cycle(slots):
            bell.recv_bytes()
            try:
                if init_fn is not None:
                    init_fn(info.id)
                    init_fn = None
                epoch, task = slot.take()
                if epoch != begun:
                    reader.restart()
                    begun = epoch
                slot.put((reader.read(task), None))
            except Exhausted as end:
                slot.put((None, end))
            except Exception as error:
                slot.put((None, _portable(error, info.id)))
            bell.send_bytes(b"")
