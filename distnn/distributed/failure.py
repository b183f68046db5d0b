"""What a rank says when an exception ends it, so that a job shows its first failure once, and last."""

import sys
import traceback

from distnn.distributed.errors import PeerError
from distnn_launcher.protocol import is_supervised, tell_launcher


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
    sys.stdout.flush()
    if is_supervised():
        tell_launcher(event="failed", text=text, culprit=culprit if is_echo else None)
        if sys.stderr is sys.__stderr__:
            return
    elif shares_output and isinstance(error, PeerError) and error.is_announced:
        return
    print(f"distnn: {text}\n", end="", file=sys.stderr, flush=True)
