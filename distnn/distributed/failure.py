"""What a rank says when an exception ends it, so that a job shows its first failure once, and last."""

import contextlib
import os
import signal
import sys
import traceback
from types import TracebackType

from distnn.distributed.errors import PeerError
from distnn_launcher import protocol


def describe(rank: int, error: BaseException) -> tuple[int, str]:
    """Which rank is to blame, and for what."""
    if isinstance(error, PeerError):
        return error.culprit, error.cause
    if isinstance(error, KeyboardInterrupt):
        return rank, f"rank {rank} was interrupted"
    if isinstance(error, SystemExit):
        return rank, f"rank {rank} called sys.exit({error.code!r})"
    return rank, f"rank {rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}"


def show(rank: int, error: BaseException, shares_output: bool) -> None:
    """`shares_output` says that what the other ranks print reaches the same reader."""
    culprit, cause = describe(rank, error)
    is_echo = isinstance(error, PeerError)
    text = str(error) if is_echo else cause
    with contextlib.suppress(OSError, ValueError):  # the script may have closed it
        sys.stdout.flush()
    if protocol.supervisor:
        is_error = not is_echo and not isinstance(error, KeyboardInterrupt)
        protocol.supervisor(
            {"event": "failed", "text": text, "culprit": culprit if is_echo else None, "is_error": is_error}
        )
        if sys.stderr is sys.__stderr__:
            return
    elif shares_output and isinstance(error, PeerError) and error.is_announced:
        return
    print(f"distnn: {text}\n", end="", file=sys.stderr, flush=True)


def abort_mpi_at_exit() -> None:
    """MPI_Finalize would wait for the other ranks. A launcher ends the job more gently than MPI_Abort."""
    if "mpi4py.MPI" in sys.modules and not protocol.supervisor:
        from mpi4py.run import set_abort_status

        set_abort_status(1)


def show_early_failure(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """An excepthook for a rank of bare mpiexec that has not joined its job, where the others wait for it."""
    show(int(protocol.mpi_variables()["RANK"]), error, shares_output=True)
    abort_mpi_at_exit()
    if "mpi4py.MPI" not in sys.modules:  # then MPICH's mpiexec takes only a signal for a failure
        os.kill(os.getpid(), signal.SIGKILL)
