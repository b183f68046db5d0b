"""Find the ranks that can never go on, from what each says that it waits for."""

from collections.abc import Mapping
from typing import NamedTuple


class Need(NamedTuple):
    """One thread's wait."""

    serial: int  # tells it from the rank's other waits, earlier and later
    text: str
    peers: list[int]
    received: list[int] | None  # from each of the peers, if the wait is for a message
    any_will_do: bool


class Report(NamedTuple):
    """From a rank that does nothing but wait."""

    needs: list[Need]
    sent: list[int]  # messages to each rank


def stuck_ranks(reports: Mapping[int, Report]) -> set[int]:
    """The largest set of ranks that all wait for ranks of the set, with no message on its way."""
    stuck = set(reports)

    def is_hopeless(rank: int, need: Need) -> bool:
        blocked = [
            peer in stuck and (need.received is None or need.received[index] == reports[peer].sent[rank])
            for index, peer in enumerate(need.peers)
        ]
        return all(blocked) if need.any_will_do else any(blocked)

    while freed := {rank for rank in stuck if not all(is_hopeless(rank, need) for need in reports[rank].needs)}:
        stuck -= freed
    return stuck
