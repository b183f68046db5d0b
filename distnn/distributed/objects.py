"""Collectives on Python objects; `encoding` says which objects can travel."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distnn.distributed.arguments import for_members, member, plain_call
from distnn.distributed.encoding import decode, encode
from distnn.distributed.errors import DistError
from distnn.distributed.mailbox import Message
from distnn.distributed.point_to_point import Receiving, post
from distnn.distributed.process_group import ProcessGroup
from distnn.distributed.team import NOTHING
from distnn.distributed.world import resolve


def _check_length(name: str, things: Sequence[Any] | None, length: int) -> None:
    if not isinstance(things, list) or len(things) != length:
        found = f"has {len(things)}" if isinstance(things, list) else f"is {things!r}"
        raise ValueError(f"{name} must be a list with an entry for each of the {length} ranks, but {found}")


@for_members
def all_gather_object(object_list: list[Any], obj: Any, group: ProcessGroup | None = None) -> None:
    among = resolve(group)
    _check_length("object_list", object_list, among.size())
    payloads = among.run(among.team.exchange, plain_call("all_gather_object"), [encode(obj)] * among.size())
    object_list[:] = map(decode, payloads)


@for_members
def gather_object(
    obj: Any,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: ProcessGroup | None = None,
    group_dst: int | None = None,
) -> None:
    among = resolve(group)
    root = member(among, "dst", 0 if dst is None and group_dst is None else dst, group_dst)
    if among.rank() == root:
        _check_length("object_gather_list", object_gather_list, among.size())
    elif object_gather_list:
        raise ValueError("Argument ``object_gather_list`` must NOT be specified on non-destination ranks.")
    outgoing = [encode(obj) if peer == root else NOTHING for peer in range(among.size())]
    payloads = among.run(among.team.exchange, plain_call(f"gather_object to {among.ranks[root]}"), outgoing)
    if object_gather_list:
        object_gather_list[:] = map(decode, payloads)


@for_members
def broadcast_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: ProcessGroup | None = None,
    device: Any = None,
    group_src: int | None = None,
) -> None:
    among = resolve(group)
    root = member(among, "src", 0 if src is None and group_src is None else src, group_src)
    call = plain_call(f"broadcast_object_list from {among.ranks[root]} of {len(object_list)} objects")
    payload = encode(list(object_list)) if among.rank() == root else NOTHING
    size = np.array([payload.size])
    among.run(among.team.broadcast, call, size, root)
    payload = payload if among.rank() == root else np.empty(size[0], np.uint8)
    among.run(among.team.broadcast, call, payload, root)
    if among.rank() != root:
        object_list[:] = decode(payload)


@for_members
def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: list[Any] | None = None,
    src: int | None = None,
    group: ProcessGroup | None = None,
    group_src: int | None = None,
) -> None:
    """This rank's object goes into the first place of the output list."""
    among = resolve(group)
    root = member(among, "src", 0 if src is None and group_src is None else src, group_src)
    if not isinstance(scatter_object_output_list, list) or not scatter_object_output_list:
        raise ValueError("Expected argument scatter_object_output_list to be a list of size at least 1.")
    outgoing = [NOTHING] * among.size()
    if among.rank() == root:
        _check_length("scatter_object_input_list", scatter_object_input_list, among.size())
        outgoing = [encode(thing) for thing in scatter_object_input_list or ()]
    payloads = among.run(among.team.exchange, plain_call(f"scatter_object_list from {among.ranks[root]}"), outgoing)
    scatter_object_output_list[0] = decode(payloads[root])


@for_members
def send_object_list(
    object_list: list[Any],
    dst: int | None = None,
    group: ProcessGroup | None = None,
    device: Any = None,
    group_dst: int | None = None,
    use_batch: bool = False,
) -> None:
    post(resolve(group), dst, group_dst, 0, f"{len(object_list)} objects", encode(list(object_list)))


@for_members
def recv_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: ProcessGroup | None = None,
    device: Any = None,
    group_src: int | None = None,
    use_batch: bool = False,
) -> int:
    """Returns the sender's rank in the world."""
    expected = f"{len(object_list)} objects"

    def accept(message: Message) -> None:
        if message.label != expected:
            raise DistError(f"rank {message.source} sent {message.label}, but the receiver expects {expected}")
        object_list[:] = decode(message.payload)

    return Receiving(resolve(group), src, group_src, 0, expected, accept).source_rank()
