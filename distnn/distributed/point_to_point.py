"""Messages from one rank to another. A send copies its tensor and does not wait for the receiver."""

import datetime
import operator
from collections.abc import Callable, Sequence

import numpy as np

from distnn.core.tensor import Tensor
from distnn.distributed import calls
from distnn.distributed.arguments import check_target, describe, fill, flatten, for_members, member
from distnn.distributed.errors import DistError
from distnn.distributed.mailbox import Message
from distnn.distributed.process_group import ProcessGroup
from distnn.distributed.work import Work, seconds
from distnn.distributed.world import resolve


def _checked_tag(tag: int) -> int:
    if not 0 <= operator.index(tag) < 2**63:
        raise ValueError(f"a tag must be a non-negative 64-bit integer, but got {tag}")
    return int(tag)


def post(
    among: ProcessGroup, dst: int | None, group_dst: int | None, tag: int, label: str, payload: np.ndarray
) -> None:
    among.check_usable()
    peer = among.ranks[member(among, "dst", dst, group_dst)]
    among.team.mailbox.send(peer, among.team.channel, _checked_tag(tag), label, payload)


class Receiving(Work):
    """A receive, which `accept` completes on the thread that waits for it."""

    def __init__(
        self,
        among: ProcessGroup,
        src: int | None,
        group_src: int | None,
        tag: int,
        what: str,
        accept: Callable[[Message], object],
    ) -> None:
        among.check_usable()
        self._mailbox, self._limit, self._accept = among.team.mailbox, among.limit, accept
        super().__init__(self._mailbox.liveness)
        if src is None and group_src is None:
            sources = [rank for rank in among.ranks if rank != self._liveness.rank] or among.ranks
        else:
            sources = [among.ranks[member(among, "src", src, group_src)]]
        self._text = f"recv of {what}" + (f" with tag {tag}" if tag else "")
        self._receipt = self._mailbox.expect(sources, among.team.channel, _checked_tag(tag))

    def is_completed(self) -> bool:
        if not super().is_completed() and self._mailbox.poll(self._receipt) and (message := self._receipt.message):
            self.settle(lambda: self._accept(message))
            self._receipt.message = message._replace(payload=np.empty(0, np.uint8))
        return super().is_completed()

    def wait(self, timeout: datetime.timedelta | float | None = None) -> bool:
        calls.context.limit = seconds(timeout) or self._limit
        self._mailbox.wait([self._receipt], self._text)
        self.is_completed()
        return super().wait()

    def source_rank(self) -> int:
        """The sender's rank in the world."""
        self.wait()
        assert self._receipt.message
        return self._receipt.message.source


@for_members
def send(
    tensor: Tensor,
    dst: int | None = None,
    group: ProcessGroup | None = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> None:
    post(resolve(group), dst, group_dst, tag, describe(tensor), flatten(tensor))


@for_members
def isend(
    tensor: Tensor,
    dst: int | None = None,
    group: ProcessGroup | None = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> Work:
    send(tensor, dst, group, tag, group_dst)
    return Work(resolve(group).team.mailbox.liveness).settle(lambda: [tensor])


@for_members
def irecv(
    tensor: Tensor,
    src: int | None = None,
    group: ProcessGroup | None = None,
    tag: int = 0,
    group_src: int | None = None,
) -> Receiving:
    """Without a source, from any rank. The tensor is filled by `wait()`, or when `is_completed()` turns true."""
    check_target(tensor)
    expected = describe(tensor)

    def accept(message: Message) -> list[Tensor]:
        if message.label.split()[0] != tensor.dtype.name or message.payload.size != tensor._array.nbytes:
            raise DistError(f"rank {message.source} sent {message.label}, but the receiver expects {expected}")
        fill(tensor, message.payload)
        return [tensor]

    return Receiving(resolve(group), src, group_src, tag, expected, accept)


@for_members
def recv(
    tensor: Tensor,
    src: int | None = None,
    group: ProcessGroup | None = None,
    tag: int = 0,
    group_src: int | None = None,
) -> int:
    """Returns the sender's rank in the world."""
    return irecv(tensor, src, group, tag, group_src).source_rank()


class P2POp:
    """An `isend` or `irecv` for `batch_isend_irecv`."""

    def __init__(
        self,
        op: Callable[..., Work],
        tensor: Tensor,
        peer: int | None = None,
        group: ProcessGroup | None = None,
        tag: int = 0,
        group_peer: int | None = None,
    ) -> None:
        if op not in (isend, irecv):
            raise ValueError(f"op must be distnn.distributed.isend or irecv, not {op!r}")
        self.op, self.tensor, self.group, self.tag = op, tensor, resolve(group), tag
        self.group_peer = member(self.group, "peer", peer, group_peer)
        self.peer = self.group.ranks[self.group_peer]


def batch_isend_irecv(p2p_op_list: Sequence[P2POp]) -> list[Work]:
    return [each.op(each.tensor, each.peer, each.group, each.tag) for each in p2p_op_list]
