"""What goes wrong between ranks."""

from collections.abc import Iterable


class DistError(RuntimeError):
    """A job cannot go on: its ranks disagree, wait for each other, or cannot meet."""


class PeerError(DistError):
    """This rank is sound, but `culprit` has failed or left. `cause` says how.

    If `is_announced`, another rank has printed the cause already.
    """

    def __init__(self, message: str, culprit: int = -1, cause: str = "", is_announced: bool = False) -> None:
        super().__init__(message)
        self.culprit, self.cause, self.is_announced = culprit, cause, is_announced


class NestedCall(DistError):
    """A thread has started one exchange in the middle of another, which would mix up their data."""

    def __init__(self, interrupted: str) -> None:
        super().__init__(
            f"cannot communicate in the middle of {interrupted}. In a signal handler, set a flag, and act on it in the "
            "training loop."
        )


class Disagreement(Exception):
    """Every rank of a collective raises this if their calls differ. The group turns it into a DistError."""


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in sorted(ranks)]
    shown = ", ".join(numbers if len(numbers) <= 12 else [*numbers[:10], f"and {len(numbers) - 10} more"])
    return f"rank {shown}" if len(numbers) == 1 else f"ranks {shown}"
