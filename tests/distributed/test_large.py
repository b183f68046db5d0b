"""Tensors with more than 2**31 elements, which is where 32-bit counts end."""

import os

import pytest

import distnn
from distnn import distributed as dist
from ranks import assert_passed


@pytest.mark.xdist_group("large")
@pytest.mark.parametrize(("backend", "hosts"), [("zmq", ()), ("mpi", (0, 1))])
def test_over_two_gibibytes(backend, hosts):
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 20 * 2**30:
        pytest.skip("needs 20 GiB of memory")
    assert_passed(__file__, "large", 2, backend, hosts)


def check_large():
    rank, tensor = dist.get_rank(), distnn.empty(2**31 + 77, dtype=distnn.int8)
    values = tensor.numpy()

    def holds(most, last):
        return values[:-1].min() == values[:-1].max() == most and values[-1] == last

    values[:], values[-1] = rank, 30 + rank
    dist.broadcast(tensor, 1)
    assert holds(1, 31)
    if dist.get_backend() == "zmq":
        dist.all_reduce(tensor)
        assert holds(2, 62)
    else:  # ZeroMQ cuts every message into small frames, but MPI only one as large as this
        values[:], values[-1] = rank, 40 + rank
        (dist.recv if rank else dist.send)(tensor, 1 - rank)
        assert holds(0, 40)
