"""Collectives on tensors. They work in place, outside the graph, on the elements in their logical order.

`src` and `dst` are ranks in the world; `group_src` and `group_dst` are ranks in the group. With `async_op`, the group's
communication thread does the work, and the tensors must be left alone until `wait()` returns.
"""

import datetime
import math
import operator
from collections.abc import Sequence

import numpy as np

from distnn.core import dtypes
from distnn.core.tensor import Tensor, wrap
from distnn.distributed.arguments import (
    check_list,
    check_target,
    describe,
    fill,
    flatten,
    for_members,
    member,
    plain_call,
    reduction,
    room_for,
    start,
    write_back,
)
from distnn.distributed.calls import Call
from distnn.distributed.errors import DistError
from distnn.distributed.process_group import ProcessGroup
from distnn.distributed.reduce_op import ReduceOp
from distnn.distributed.team import NOTHING
from distnn.distributed.work import Work, seconds
from distnn.distributed.world import resolve
from distnn_kernels import cpu

_BARRIER = Call("barrier")


@for_members
def barrier(
    group: ProcessGroup | None = None, async_op: bool = False, device_ids: Sequence[int] | None = None
) -> Work | None:
    among = resolve(group)
    return start(among, async_op, lambda: among.run(among.team.barrier, _BARRIER) or [])


@for_members
def monitored_barrier(
    group: ProcessGroup | None = None, timeout: datetime.timedelta | None = None, wait_all_ranks: bool = False
) -> None:
    """A barrier that, after `timeout`, raises and names the ranks that it still waits for."""
    among = resolve(group)
    among.finish_pending()
    usual, among.limit = among.limit, seconds(timeout) or among.limit
    try:
        barrier(among)
    finally:
        among.limit = usual


@for_members
def all_reduce(
    tensor: Tensor, op: ReduceOp = ReduceOp.SUM, group: ProcessGroup | None = None, async_op: bool = False
) -> Work | None:
    among = resolve(group)
    check_target(tensor)
    call, code, dtype = reduction("all_reduce", op, tensor._array.dtype, tensor._array.shape)

    def run() -> list[Tensor]:
        flat = flatten(tensor)
        among.run(among.team.all_reduce, call, flat if flat.dtype is dtype else flat.view(dtype), code)
        write_back(tensor, flat)
        return [tensor]

    return start(among, async_op, run)


@for_members
def reduce(
    tensor: Tensor,
    dst: int | None = None,
    op: ReduceOp = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    """The other ranks' tensors stay as they are."""
    among = resolve(group)
    root = member(among, "dst", dst, group_dst)
    is_root = among.rank() == root
    (check_target if is_root else describe)(tensor)
    call, code, dtype = reduction(f"reduce to {among.ranks[root]} ", op, tensor._array.dtype, tensor._array.shape)

    def run() -> list[Tensor]:
        flat = flatten(tensor) if is_root else flatten(tensor).copy()
        among.run(among.team.all_reduce, call, flat.view(dtype), code)
        if is_root:
            write_back(tensor, flat)
        return [tensor]

    return start(among, async_op, run)


@for_members
def broadcast(
    tensor: Tensor,
    src: int | None = None,
    group: ProcessGroup | None = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Work | None:
    among = resolve(group)
    root = member(among, "src", src, group_src)
    call, is_root = plain_call(f"broadcast from {among.ranks[root]} of {describe(tensor)}"), among.rank() == root
    if not is_root:
        check_target(tensor)

    def run() -> list[Tensor]:
        flat = flatten(tensor) if is_root else room_for(tensor)
        among.run(among.team.broadcast, call, flat, root)
        if not is_root:
            write_back(tensor, flat)
        return [tensor]

    return start(among, async_op, run)


def _check_whole(name: str, whole: Tensor, part: Tensor, ranks: int) -> None:
    if whole.dtype is not part.dtype or whole.numel() != ranks * part.numel():
        raise RuntimeError(f"{name} must hold {ranks} times {describe(part)}, but is {describe(whole)}")


@for_members
def all_gather_into_tensor(
    output_tensor: Tensor, input_tensor: Tensor, group: ProcessGroup | None = None, async_op: bool = False
) -> Work | None:
    """The output is the ranks' inputs, concatenated or stacked along the first dimension."""
    among, call = resolve(group), plain_call(f"all_gather of {describe(input_tensor)}")
    check_target(output_tensor)
    _check_whole("output_tensor", output_tensor, input_tensor, among.size())

    def run() -> list[Tensor]:
        flat = room_for(output_tensor)
        among.run(among.team.all_gather, call, flatten(input_tensor), flat)
        write_back(output_tensor, flat)
        return [output_tensor]

    return start(among, async_op, run)


@for_members
def all_gather(
    tensor_list: list[Tensor], tensor: Tensor, group: ProcessGroup | None = None, async_op: bool = False
) -> Work | None:
    """The ranks' tensors may differ in shape, if every rank's `tensor_list` has those shapes."""
    among, own = resolve(group), describe(tensor)
    targets = _targets("tensor_list", tensor_list, among.size(), None)
    _check_like("tensor_list", targets[among.rank()], tensor)
    is_even = all((target.dtype, target.numel()) == (tensor.dtype, tensor.numel()) for target in targets)
    call = plain_call(f"all_gather of {own if is_even else ', '.join(map(describe, targets))}")

    def run() -> list[Tensor]:
        source = flatten(tensor)
        if is_even:
            whole = cpu.empty((among.size(), source.size), source.dtype)
            among.run(among.team.all_gather, call, source, whole.ravel())
            return _fill_all(targets, list(whole))
        return _fill_all(targets, among.run(among.team.exchange, call, [source.copy()] * among.size()))

    return start(among, async_op, run)


def _check_like(name: str, own: Tensor, tensor: Tensor) -> None:
    if (own.dtype, own.numel()) != (tensor.dtype, tensor.numel()):
        raise ValueError(f"this rank's entry in {name} must be {describe(tensor)}, but is {describe(own)}")


def _targets(name: str, tensors: Sequence[Tensor] | None, count: int, like: Tensor | None) -> list[Tensor]:
    targets = check_list(name, tensors, count, like)
    for target in targets:
        check_target(target)
    return targets


def _fill_all(targets: list[Tensor], payloads: Sequence[np.ndarray]) -> list[Tensor]:
    for target, payload in zip(targets, payloads):
        fill(target, payload)
    return targets


@for_members
def gather(
    tensor: Tensor,
    gather_list: list[Tensor] | None = None,
    dst: int | None = None,
    group: ProcessGroup | None = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    among = resolve(group)
    root = member(among, "dst", 0 if dst is None and group_dst is None else dst, group_dst)
    call = plain_call(f"gather to {among.ranks[root]} of {describe(tensor)}")
    if among.rank() != root and gather_list:
        raise ValueError("Argument ``gather_list`` must NOT be specified on non-destination ranks.")
    targets = _targets("gather_list", gather_list, among.size(), tensor) if among.rank() == root else []

    def run() -> list[Tensor]:
        source = flatten(tensor).copy() if targets else flatten(tensor)
        outgoing = [source if peer == root else NOTHING for peer in range(among.size())]
        return _fill_all(targets, among.run(among.team.exchange, call, outgoing))

    return start(among, async_op, run)


@for_members
def scatter(
    tensor: Tensor,
    scatter_list: list[Tensor] | None = None,
    src: int | None = None,
    group: ProcessGroup | None = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Work | None:
    among = resolve(group)
    root = member(among, "src", 0 if src is None and group_src is None else src, group_src)
    check_target(tensor)
    call = plain_call(f"scatter from {among.ranks[root]} of {describe(tensor)}")
    if among.rank() != root and scatter_list:
        raise ValueError("Argument ``scatter_list`` must NOT be specified on non-source ranks.")
    sources = check_list("scatter_list", scatter_list, among.size(), tensor) if among.rank() == root else []

    def run() -> list[Tensor]:
        outgoing = [flatten(source) for source in sources] or [NOTHING] * among.size()
        return _fill_all([tensor], [among.run(among.team.exchange, call, outgoing)[root]])

    return start(among, async_op, run)


def _reduce_scatter(
    output: Tensor, sources: list[Tensor], op: ReduceOp, among: ProcessGroup, async_op: bool
) -> Work | None:
    call, code, dtype = reduction("reduce_scatter", op, output._array.dtype, output._array.shape)

    def run() -> list[Tensor]:
        parts, flat = [flatten(source) for source in sources], room_for(output)
        whole = parts[0] if len(parts) == 1 else np.concatenate(parts)
        among.run(among.team.reduce_scatter, call, whole.view(dtype), flat.view(dtype), code)
        write_back(output, flat)
        return [output]

    return start(among, async_op, run)


@for_members
def reduce_scatter(
    output: Tensor,
    input_list: list[Tensor],
    op: ReduceOp = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Work | None:
    among = resolve(group)
    check_target(output)
    return _reduce_scatter(output, check_list("input_list", input_list, among.size(), output), op, among, async_op)


@for_members
def reduce_scatter_tensor(
    output: Tensor,
    input: Tensor,
    op: ReduceOp = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Work | None:
    """The input is one part for each rank, concatenated or stacked along the first dimension."""
    among = resolve(group)
    check_target(output)
    describe(input)
    _check_whole("input", input, output, among.size())
    return _reduce_scatter(output, [input], op, among, async_op)


def _all_to_all(
    among: ProcessGroup, dtype: dtypes.dtype, outgoing: Sequence[np.ndarray], expected: Sequence[int]
) -> list[np.ndarray]:
    """`expected` counts elements. Every rank sees all the counts, so that all raise if any two do not match."""
    call, size = plain_call(f"all_to_all of {dtype.name}"), among.size()
    counts = np.empty((size, 2, size), np.int64)  # rank, (sends, expects), peer
    own = np.array([*(part.size for part in outgoing), *expected], np.int64)
    among.run(among.team.all_gather, call, own, counts.ravel())
    for source, target in np.argwhere(counts[:, 0] != counts[:, 1].T):
        sends, expects = [part.size for part in outgoing], list(expected)
        sides = among.explain(Call(f"{call.text} that sends {sends} and expects {expects} elements"))
        raise DistError(
            f"{sides}\nrank {among.ranks[source]} sends {counts[source, 0, target]} elements to rank "
            f"{among.ranks[target]}, which expects {counts[target, 1, source]}"
        )
    outgoing = [part.copy() if peer == among.rank() else part for peer, part in enumerate(outgoing)]
    return among.run(among.team.exchange, call, outgoing)


@for_members
def all_to_all(
    output_tensor_list: list[Tensor],
    input_tensor_list: list[Tensor],
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Work | None:
    among = resolve(group)
    targets = _targets("output_tensor_list", output_tensor_list, among.size(), None)
    sources = check_list("input_tensor_list", input_tensor_list, among.size(), None)
    if len(kinds := {tensor.dtype for tensor in targets + sources}) > 1:
        raise ValueError(f"all_to_all needs tensors of one dtype, but got {sorted(map(str, kinds))}")

    def run() -> list[Tensor]:
        outgoing, expected = [flatten(source) for source in sources], [target.numel() for target in targets]
        return _fill_all(targets, _all_to_all(among, targets[0].dtype, outgoing, expected))

    return start(among, async_op, run)


def _split_counts(name: str, tensor: Tensor, sizes: Sequence[int] | None, ranks: int) -> list[int]:
    """The elements for each rank, when the first dimension is cut into `sizes`, or else evenly."""
    sizes = [operator.index(size) for size in sizes] if sizes else [len(tensor) // ranks] * ranks
    if len(sizes) != ranks or sum(sizes) != len(tensor) or min(sizes) < 0:
        raise RuntimeError(f"the {len(tensor)} rows of {name} cannot be split among {ranks} ranks as {sizes}")
    return [size * math.prod(tensor.shape[1:]) for size in sizes]


@for_members
def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Work | None:
    among = resolve(group)
    check_target(output)
    if not isinstance(input, Tensor) or input.dtype is not output.dtype:
        raise ValueError(f"the input is {describe(input)}, but the output is {describe(output)}")
    expected = _split_counts("output", output, output_split_sizes, among.size())
    cuts = np.cumsum(_split_counts("input", input, input_split_sizes, among.size()))[:-1]

    def run() -> list[Tensor]:
        payloads, flat = _all_to_all(among, input.dtype, np.split(flatten(input), cuts), expected), room_for(output)
        np.concatenate(payloads, out=flat.view(np.uint8))
        write_back(output, flat)
        return [output]

    return start(among, async_op, run)


all_gather_single, reduce_scatter_single = all_gather_into_tensor, reduce_scatter_tensor


def shared_zeros(
    size: int | Sequence[int], dtype: dtypes.dtype | None = None, group: ProcessGroup | None = None
) -> Tensor:
    """This rank's own zeros, which `all_reduce` over `group` reduces where they lie. All its ranks must call this.

    That holds for any contiguous part of the tensor too. If the group spans hosts, the memory is ordinary.
    """
    among, kind = resolve(group), dtypes.checked(dtype, dtypes.get_default_dtype())
    shape = [operator.index(length) for length in (size if isinstance(size, Sequence) else [size])]
    if min(shape, default=0) < 0:
        raise RuntimeError(f"Trying to create tensor with negative dimension: {shape}")
    call = Call(f"shared_zeros of {kind.name} {shape}")
    return wrap(among.run(among.team.allocate, call, math.prod(shape), kind.numpy).reshape(shape))
