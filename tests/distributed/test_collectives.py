"""Every collective against NumPy, on each back end and each arrangement of ranks on hosts."""

import argparse
import collections
import dataclasses
import datetime
import functools
import pathlib
import threading
import time

import numpy as np
import pytest

import distnn
from distnn import distributed as dist
from distnn.distributed import ReduceOp
from ranks import assert_passed, checks_in

LAYOUTS = {
    "alone": (1, "zmq", ()),
    "one host": (3, "zmq", ()),
    "a rank a host": (3, "zmq", (0, 1, 2)),
    "uneven hosts": (5, "zmq", (0, 1, 0, 1, 1)),
    "mpi, one host": (2, "mpi", ()),
    "mpi, two hosts": (4, "mpi", (0, 0, 1, 1)),
}
# Around each change of algorithm, and several pieces long.
LENGTHS = [0, 1, 5, 2048, 2049, 16385, 65537, 700_001]
FLOATS = [distnn.float16, distnn.bfloat16, distnn.float32, distnn.float64]
INTEGERS = [distnn.uint8, distnn.int8, distnn.int16, distnn.int32, distnn.int64]


@pytest.mark.parametrize("check", checks_in(__file__))
@pytest.mark.parametrize("layout", [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in LAYOUTS])
def test(layout, check):
    assert_passed(__file__, check, *LAYOUTS[layout])


def place(group=None):
    return dist.get_rank(group), dist.get_world_size(group)


def whole_numbers(rank, *shape, dtype=np.float32):
    """Their sums are exact in any order."""
    return np.random.default_rng(rank).integers(1, 100, shape).astype(dtype)


def of_all_ranks(*shape, dtype=np.float32):
    return np.stack([whole_numbers(rank, *shape, dtype=dtype) for rank in range(dist.get_world_size())])


def own(*shape, dtype=np.float32):
    return distnn.from_numpy(whole_numbers(dist.get_rank(), *shape, dtype=dtype))


def same(tensor, expected):
    assert tensor.shape == np.shape(expected) and np.array_equal(tensor.numpy(), expected), (tensor, expected)


def check_all_reduce_of_every_length():
    for length in [*LENGTHS, 5_000_003]:
        tensor = own(length)
        assert dist.all_reduce(tensor) is None
        same(tensor, of_all_ranks(length).sum(0))


def check_every_op_and_dtype():
    arithmetic = {ReduceOp.SUM: np.add, ReduceOp.PRODUCT: np.multiply, ReduceOp.MIN: np.minimum}
    arithmetic[ReduceOp.MAX] = np.maximum
    bitwise = {ReduceOp.BAND: np.bitwise_and, ReduceOp.BOR: np.bitwise_or, ReduceOp.BXOR: np.bitwise_xor}
    rank, size = place()
    for dtype in [*FLOATS, *INTEGERS, distnn.bool]:
        for length in (131, 40_003):
            values = (of_all_ranks(length) % 5 - (dtype.is_signed)).astype(dtype.numpy)
            wide = values.astype(np.float64) if dtype.is_floating_point else values
            for op, function in (arithmetic if dtype.is_floating_point else arithmetic | bitwise).items():
                tensor = distnn.from_numpy(values[rank].copy())
                dist.all_reduce(tensor, op)
                same(tensor, functools.reduce(function, wide).astype(dtype.numpy))
            if dtype.is_floating_point:
                tensor = distnn.from_numpy(values[rank].copy())
                dist.all_reduce(tensor, ReduceOp.AVG)
                same(tensor, (wide.sum(0) / size).astype(dtype.numpy))


def check_half_types_round_once_and_nan_spreads():
    rank, size = place()
    tensor = distnn.from_numpy(np.full(3, 1 if rank else 2048, np.float16))
    dist.all_reduce(tensor)
    same(tensor, np.full(3, 2048 + size - 1, np.float16))
    for op in (ReduceOp.MIN, ReduceOp.MAX):
        tensor = distnn.from_numpy(np.where(np.arange(size) == rank, np.nan, 1.0))
        dist.all_reduce(tensor, op)
        assert np.isnan(tensor.numpy()).all()


def check_ranks_get_the_same_bits_every_time():
    rank, size = place()
    for length in (100, 300_000):
        results = []
        for repeat in range(2):
            time.sleep(0.01 * ((rank + repeat) % size))
            tensor = distnn.from_numpy(np.random.default_rng(rank).standard_normal(length, np.float32))
            dist.all_reduce(tensor)
            results.append(tensor.numpy().tobytes())
        everyone = [None] * size
        dist.all_gather_object(everyone, results)
        assert len({result for pair in everyone for result in pair}) == 1


def check_strided_tensors_go_by_logical_order():
    rank, _ = place()
    values = whole_numbers(rank, 4, 6)
    tensor = distnn.from_numpy(np.asfortranarray(values) if rank % 2 else values)
    dist.all_reduce(tensor)
    same(tensor, of_all_ranks(4, 6).sum(0))
    base, expected = own(4, 6), whole_numbers(rank, 4, 6)
    dist.broadcast(base[:, ::2], 0)
    expected[:, ::2] = whole_numbers(0, 4, 6)[:, ::2]
    same(base, expected)
    scalar = distnn.tensor(rank)
    dist.all_reduce(scalar, ReduceOp.MIN)
    assert scalar.item() == 0


def check_parameters_are_written_outside_the_graph():
    parameter = distnn.nn.Parameter(own(3))
    loss = (parameter * parameter).sum()
    dist.all_reduce(parameter)
    same(parameter.detach(), of_all_ranks(3).sum(0))
    with pytest.raises(RuntimeError, match=r"inplace|in-place|in place"):
        loss.backward()


def check_broadcast_and_reduce():
    rank, size = place()
    for index, length in enumerate(LENGTHS):
        root, tensor = index % size, own(length)
        dist.reduce(tensor, root)
        same(tensor, of_all_ranks(length).sum(0) if rank == root else whole_numbers(rank, length))
        tensor = own(length, dtype=np.int8)
        dist.broadcast(tensor, root)
        same(tensor, whole_numbers(root, length, dtype=np.int8))


def check_all_gather_and_reduce_scatter():
    rank, size = place()
    for length in LENGTHS:
        whole, parts = distnn.empty(size, length), [distnn.empty(length) for _ in range(size)]
        dist.all_gather_into_tensor(whole, own(length))
        dist.all_gather(parts, own(length))
        same(whole, of_all_ranks(length))
        same(distnn.stack(parts), of_all_ranks(length))
        expected, first, second = of_all_ranks(size, length)[:, rank], distnn.empty(length), distnn.empty(length)
        dist.reduce_scatter_tensor(first, own(size, length))
        dist.reduce_scatter(second, list(own(size, length)), ReduceOp.MAX)
        same(first, expected.sum(0))
        same(second, expected.max(0))


def check_a_part_may_lie_inside_the_whole():
    rank, size = place()
    whole = own(size, 100_001)
    dist.reduce_scatter_tensor(whole[rank], whole)
    dist.all_gather_into_tensor(whole, whole[rank])
    same(whole, of_all_ranks(size, 100_001).sum(0))


def check_all_gather_of_unequal_shapes():
    rank, size = place()
    parts = [distnn.empty(peer, 2) for peer in range(size)]
    dist.all_gather(parts, own(rank, 2))
    for peer, part in enumerate(parts):
        same(part, whole_numbers(peer, peer, 2))


def check_gather_and_scatter():
    rank, size = place()
    root = size - 1
    for length in (0, 7, 400_000):
        parts = [distnn.empty(length) for _ in range(size)] if rank == root else None
        dist.gather(own(length), parts, root)
        if parts:
            same(distnn.stack(parts), of_all_ranks(length))
        tensor = distnn.empty(length)
        dist.scatter(tensor, parts, root)
        same(tensor, whole_numbers(rank, length))


def check_all_to_all():
    rank, size = place()
    output = distnn.empty(size, 3)
    dist.all_to_all_single(output, own(size, 3))
    same(output, of_all_ranks(size, 3)[:, rank])
    sends, expects = list(range(size)), [rank] * size
    output = distnn.empty(rank * size, 2)
    dist.all_to_all_single(output, distnn.full((sum(sends), 2), float(rank)), expects, sends)
    same(output, np.repeat(np.arange(size), rank * 2).reshape(-1, 2))
    parts = [distnn.empty(peer + rank) for peer in range(size)]
    dist.all_to_all(parts, [distnn.full((peer + rank,), 10.0 * rank + peer) for peer in range(size)])
    for peer, part in enumerate(parts):
        same(part, np.full(peer + rank, 10 * peer + rank))


def check_shared_zeros():
    rank, _ = place()
    tensor = dist.shared_zeros((3, 100_001))
    same(tensor, np.zeros((3, 100_001)))
    expected = of_all_ranks(3, 100_001).sum(0)
    dist.all_reduce(tensor.copy_(own(3, 100_001)))
    same(tensor, expected)
    dist.all_reduce(tensor.copy_(own(3, 100_001))[1])
    same(tensor[1], expected[1])
    same(tensor[2], whole_numbers(rank, 3, 100_001)[2])
    # Ranks need not pass the same part of it, or any.
    mixed = [tensor[0], tensor[2], distnn.empty(100_001)][rank % 3].copy_(own(100_001))
    dist.all_reduce(mixed)
    same(mixed, of_all_ranks(100_001).sum(0))
    large = [dist.shared_zeros(1_100_001), distnn.empty(1_100_001)][rank % 2].copy_(own(1_100_001))
    dist.all_reduce(large)
    same(large, of_all_ranks(1_100_001).sum(0))


def check_async_operations_keep_their_order():
    tensor, last = own(100_000), own(3)
    works = [dist.all_reduce(tensor, async_op=True), dist.broadcast(tensor, 0, async_op=True)]
    doubled = dist.all_reduce(tensor, ReduceOp.MAX, async_op=True).get_future().then(lambda done: done.value()[0] * 2)
    dist.all_reduce(last)
    assert all(work.is_completed() and work.wait() for work in works)
    same(doubled.wait(), 2 * of_all_ranks(100_000).sum(0))
    same(last, of_all_ranks(3).sum(0))


def check_an_async_operation_does_not_block():
    rank, size = place()
    tensor, token = own(3), distnn.zeros(1)
    if rank:
        dist.recv(token, rank - 1)
    work = dist.all_reduce(tensor, async_op=True)
    if rank + 1 < size:
        assert not work.is_completed()
        dist.send(token, rank + 1)
    work.wait()
    same(tensor, of_all_ranks(3).sum(0))


def check_messages_match_by_tag_and_order():
    rank, size = place()
    after, before = (rank + 1) % size, (rank - 1) % size
    for length in (0, 3, 900_000):
        tensor, received = own(length), [distnn.empty(length) for _ in range(3)]
        early = dist.irecv(received[0], before, tag=1)
        for tag in (1, 1, 2):
            dist.isend(tensor, after, tag=tag).wait()
            tensor += 1
        assert dist.recv(received[2], before, tag=2) == dist.recv(received[1], before, tag=1) == before
        assert early.is_completed()
        for step, tensor in enumerate(received):
            same(tensor, whole_numbers(before, length) + step)
    tensor = distnn.empty(2)
    for work in dist.batch_isend_irecv([dist.P2POp(dist.irecv, tensor, before), dist.P2POp(dist.isend, own(2), after)]):
        work.wait()
    same(tensor, whole_numbers(before, 2))


def check_receiving_from_anyone():
    rank, size = place()
    tensor = distnn.tensor(rank)
    if rank:
        dist.send(tensor, 0)
    else:
        assert sorted((dist.recv(tensor), tensor.item()) for _ in range(1, size)) == [(n, n) for n in range(1, size)]


def check_threads_can_use_their_own_groups():
    groups, tensors = [dist.new_group() for _ in range(3)], [own(30_000) for _ in range(3)]

    def work(group, tensor):
        for _ in range(5):
            dist.all_reduce(tensor, ReduceOp.MAX, group)
            dist.all_gather_object([None] * group.size(), 1, group)

    threads = [threading.Thread(target=work, args=pair) for pair in zip(groups, tensors)]
    for thread in threads:
        thread.start()
    for thread, tensor in zip(threads, tensors):
        thread.join()
        same(tensor, of_all_ranks(30_000).max(0))


def check_objects():
    from distnn.distributed.deadlock import Report
    from distnn.distributed.environment import Place

    rank, size = place()
    things = [
        *(None, True, 2**80, float("inf"), "né\udc80", b"\0", 1j, range(3), {1: (2, [3])}, {frozenset({1})}),
        *(collections.OrderedDict(a=1), collections.Counter("aab"), collections.defaultdict(list, a=[1])),
        *(argparse.Namespace(lr=0.1), pathlib.Path("a/b"), np.float32(1.5), distnn.bfloat16, distnn.Size([2])),
        *(ReduceOp.MAX, Report([], [1]), Place(3, 4), distnn.device("cpu")),
    ]
    received = list(things) if rank == 0 else [None] * len(things)
    dist.broadcast_object_list(received)
    assert received == things and list(map(type, received)) == list(map(type, things))

    everyone = [None] * size
    dist.all_gather_object(everyone, {"tensor": own(rank, 3).t(), "array": np.arange(rank)})
    for peer, entry in enumerate(everyone):
        same(entry["tensor"], whole_numbers(peer, peer, 3).T)
        assert entry["array"].tolist() == list(range(peer))

    gathered, scattered = [None] * size if rank == 0 else None, [None]
    dist.gather_object("x" * rank, gathered)
    dist.scatter_object_list(scattered, gathered)
    assert scattered == ["x" * rank]
    dist.send_object_list([rank], (rank + 1) % size)
    assert [dist.recv_object_list(scattered, (rank - 1) % size)] == scattered


def check_code_does_not_travel():
    class Trap:
        def __reduce__(self):
            return print, ("ran",)

    for thing in (Trap(), print, dataclasses, np.array([None])):
        with pytest.raises(TypeError, match="never as a pickle"):
            dist.all_gather_object([None] * dist.get_world_size(), thing)


def check_subgroups():
    rank, size = place()
    members = list(range(size))[::-2]
    group, tensor = dist.new_group(members), own(70_000)
    if rank not in members:
        assert place(group) == (-1, -1)
        with pytest.warns(UserWarning, match="not in the group"):
            dist.all_reduce(tensor, group=group)
        return
    assert dist.get_process_group_ranks(group) == sorted(members)
    assert dist.get_global_rank(group, dist.get_rank(group)) == rank
    dist.all_reduce(tensor, group=group)
    same(tensor, of_all_ranks(70_000)[members].sum(0))
    for source in ({"src": size - 1}, {"group_src": len(members) - 1}):
        dist.broadcast(tensor := own(2), group=group, **source)
        same(tensor, whole_numbers(size - 1, 2))
    dist.destroy_process_group(group)
    with pytest.raises(dist.DistError, match="destroyed"):
        dist.barrier(group)


def check_mesh():
    rank, size = place()
    width = 2 if size % 2 == 0 else size
    mesh = dist.Mesh(data=-1, tensor=width)
    assert mesh.shape == {"data": size // width, "tensor": width}
    assert (mesh.rank("data"), mesh.rank("tensor")) == divmod(rank, width)
    assert mesh.group("data", "tensor").size() == mesh.size() == size
    dist.all_reduce(tensor := own(5), group=mesh.group("data"))
    same(tensor, of_all_ranks(5)[rank % width :: width].sum(0))
    with pytest.raises(ValueError, match=f"needs {7 * size} ranks, but the world has {size}"):
        dist.Mesh(data=size, tensor=7)
    with pytest.raises(KeyError, match="pipeline"):
        mesh.group("pipeline")


def check_ranks_that_disagree_all_raise_and_get_no_result():
    rank, size = place()
    if size == 1:
        return
    tensor, other = own(50_000), own(50_000, dtype=np.float64)
    disagreements = {
        r"all_reduce\(MAX\)": lambda: dist.all_reduce(tensor, ReduceOp.MAX),
        r"float32 \[2, 25000\]": lambda: dist.all_reduce(tensor.view(2, -1)),
        r"float32 \[3\]": lambda: dist.all_reduce(tensor[:3]),
        "float64": lambda: dist.all_reduce(other),
        "broadcast from 0": lambda: dist.broadcast(tensor, 0),
        "barrier": lambda: dist.barrier(async_op=True).wait(),
        "all_gather_object": lambda: dist.all_gather_object([None] * size, 1),
    }
    for pattern, odd_one in disagreements.items():
        with pytest.raises(dist.DistError, match=f"rank {size - 1}: .*{pattern}.*, at .*py:\\d+: .*lambda") as caught:
            odd_one() if rank == size - 1 else dist.all_reduce(tensor)
        caught.match(r"all_reduce\(SUM\) of float32 \[50000\], at .*test_collectives.py:\d+: odd_one\(\) if")
        same(tensor, whole_numbers(rank, 50_000))
    with pytest.raises(dist.DistError, match=r"\(why it is done\)"), dist.hint("why it is done"):
        dist.all_reduce(tensor[:rank], async_op=True).wait()
    with pytest.raises(dist.DistError, match="rank 0 sends 2 elements to rank 1, which expects 1"):
        dist.all_to_all_single(distnn.empty(size * (1 if rank else 2)), distnn.ones(size * (1 if rank else 2)))


def check_a_message_must_fit_its_receiver():
    rank, size = place()
    for tensor in (distnn.empty(2), distnn.empty(3, dtype=distnn.int32)):
        dist.send(own(3), (rank + 1) % size)
        with pytest.raises(dist.DistError, match=r"sent float32 \[3\], but the receiver expects"):
            dist.recv(tensor, (rank - 1) % size)


def check_a_timeout_names_who_is_late():
    rank, size = place()
    group = dist.new_group([0, size - 1][:size], timeout=datetime.timedelta(seconds=0.2))
    if rank == 0 and size > 1:
        with pytest.raises(dist.DistError, match=f"timed out: rank 0 has waited 0.2 s for rank {size - 1} in barrier"):
            dist.barrier(group)
        with pytest.raises(dist.DistError, match="cannot be used: barrier was cut short"):
            dist.barrier(group)


def check_bad_arguments():
    _, size = place()
    tensor = own(2)
    for error, pattern, call in [
        (TypeError, "expected a Tensor, but got list", lambda: dist.all_reduce([1.0])),
        (TypeError, "must be a ReduceOp", lambda: dist.all_reduce(tensor, "sum")),
        (TypeError, "must be a ProcessGroup", lambda: dist.barrier([0])),
        (RuntimeError, "AVG with distnn.int64", lambda: dist.all_reduce(distnn.tensor(1), ReduceOp.AVG)),
        (RuntimeError, "BOR with distnn.float32", lambda: dist.all_reduce(tensor, ReduceOp.BOR)),
        (RuntimeError, "more than one element", lambda: dist.all_reduce(tensor.expand(2, 2))),
        (RuntimeError, f"must hold {size} times", lambda: dist.all_gather_into_tensor(distnn.empty(1), tensor)),
        (RuntimeError, "cannot be split", lambda: dist.all_to_all_single(tensor, tensor, [3] * size, [3] * size)),
        (ValueError, f"rank {size} is not in the group", lambda: dist.broadcast(tensor, size)),
        (ValueError, "either dst or group_dst", lambda: dist.send(tensor)),
        (ValueError, "non-negative", lambda: dist.send(tensor, 0, tag=-1)),
        (ValueError, "but holds 0", lambda: dist.all_gather([], tensor)),
        (ValueError, "distinct ranks", lambda: dist.new_group([0, 0])),
        (ValueError, "twice", dist.init_process_group),
    ]:
        with pytest.raises(error, match=pattern):
            call()
