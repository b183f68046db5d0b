"""A checkpoint restores on another number of ranks, and under another kind of parallelism."""

import contextlib
import errno
import functools
import json
import resource
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest

import distnn
from checkpointed_run import Run, loader_for, network
from distnn import distributed as dist
from distnn import nn, parallel
from distnn.core.placement import SHARDS, TENSOR
from distnn.parallel.splits import add_split, local_part, make_split
from ranks import assert_passed, checks_in


@pytest.mark.xdist_group("layouts")
@pytest.mark.parametrize("check", checks_in(__file__))
def test_on_four_ranks(check):
    assert_passed(__file__, check, ranks=4)


@contextlib.contextmanager
def shared_folder():
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(names := [own])
        yield Path(names[0])
        dist.barrier()


@functools.cache
def first_ranks(count):
    return dist.new_group(list(range(count)))


def replicated(ranks, wrap, make_optimizer=None):
    def start(folder):
        group = first_ranks(ranks)
        if dist.get_rank() < ranks:
            loader = loader_for(group)
            optimizer = functools.partial(make_optimizer, process_group=group) if make_optimizer else distnn.optim.AdamW
            return Run(folder, wrap(network(), group, loader), loader, optimizer, group=group)

    return start


def data_parallel(model, group, loader):
    return parallel.DistributedDataParallel(model, process_group=group, loader=loader)


def sharded(model, group, loader):
    return parallel.fully_shard(model, group, loader=loader)


SERIAL = replicated(1, lambda model, group, loader: model)
ZERO = functools.partial(parallel.ZeroRedundancyOptimizer, optimizer_class=distnn.optim.AdamW)


def assert_handed_on(*layouts):
    """Each layout trains three steps from the one before's checkpoint."""
    with shared_folder() as folder:
        for number, start in enumerate(layouts):
            if run := start(folder):
                assert run.step == 3 * number
                run.checkpoints.save(run.train(run.step + 3).step)
                values = run.values()
            dist.barrier()
        if reference := SERIAL(folder / "reference"):
            np.testing.assert_allclose(values, reference.train(3 * len(layouts)).values(), atol=2e-6)


def check_data_parallel_on_other_rank_counts():
    assert_handed_on(replicated(4, data_parallel), replicated(3, data_parallel), SERIAL, replicated(2, data_parallel))


def check_shards_and_shared_optimizer_state():
    zero = [replicated(ranks, data_parallel, ZERO) for ranks in (2, 4)]
    assert_handed_on(SERIAL, replicated(3, sharded), replicated(4, sharded), *zero, replicated(2, sharded), SERIAL)


def pipelined(stages, **options):
    def start(folder):
        mesh = dist.Mesh(data=4 // stages, pipeline=stages)
        loader = loader_for(mesh.group("data"))
        groups = mesh.group("pipeline"), mesh.group("data")
        return Run(folder, parallel.Pipeline(network(), 2, "1f1b", *groups, loader=loader, **options), loader)

    return start


def check_pipelines():
    with_empty_stage = pipelined(4, split_at=[1, 2, 3])
    assert_handed_on(pipelined(2), SERIAL, with_empty_stage, pipelined(2, shard=True), replicated(3, sharded))


def sliced(ranks, wrap):
    def start(folder):
        mesh = dist.Mesh(data=4 // ranks, tensor=ranks)
        model = parallel.shard_tensors(network(), {"0": "column", "2": "row"}, mesh.group("tensor"))
        loader = loader_for(mesh.group("data"))
        return Run(folder, wrap(model, mesh.group("data"), loader), loader)

    return start


def check_tensor_parallelism():
    assert_handed_on(SERIAL, sliced(4, data_parallel), sliced(2, sharded), pipelined(2), sliced(2, data_parallel))


def check_nested_splits_of_several_runs():
    mesh, whole = dist.Mesh(outer=2, inner=2), distnn.arange(72.0).reshape(12, 6)
    outer = make_split(TENSOR, mesh.group("outer"), 0, ((range(2), range(6, 9)), (range(2, 6), range(9, 12))))
    half = [5, 7][dist.get_rank(outer.group)]
    along = make_split(SHARDS, mesh.group("inner"), 0, ((range(3),), (range(3, half),)))
    across = make_split(SHARDS, mesh.group("inner"), 1, ((range(0),), (range(6),)))

    def holder(values, *splits):
        model = nn.ParameterList([local_part(values, splits)])
        for split in splits:
            add_split(model[0], split)
        return model

    with shared_folder() as folder:
        distnn.Checkpointer(folder, model=holder(whole, along, outer)).save(1)
        for splits in ((), (across, outer), (outer,)):
            distnn.Checkpointer(folder, model=(model := holder(distnn.zeros(12, 6), *splits))).restore()
            assert distnn.equal(model[0], local_part(whole, splits))


def check_replicas_write_once_unless_they_differ():
    model = nn.Sequential(*(nn.Linear(100, 100) for _ in range(8)), nn.BatchNorm1d(100))
    model[-1].running_mean += dist.get_rank()
    with shared_folder() as folder:
        checkpoints = distnn.Checkpointer(folder, model=model)
        manifest = json.loads((checkpoints.save(1) / "manifest.json").read_text())
        assert all(80_000 < file["bytes"] < 100_000 for file in manifest["files"])
        model[-1].reset_running_stats()
        checkpoints.restore()
        assert model[-1].running_mean.tolist() == [dist.get_rank()] * 100


def check_new_ranks_follow_a_generator_seeded_like_theirs():
    with shared_folder() as folder:
        group = first_ranks(1)
        distnn.rand(3)
        if dist.get_rank() == 0:
            distnn.Checkpointer(folder, group=group).save(1)
        expected = [distnn.rand(1), distnn.rand(1, generator=distnn.manual_seed(dist.get_rank() == 3))]
        distnn.manual_seed(dist.get_rank() == 3)
        distnn.Checkpointer(folder).restore()
        assert distnn.rand(1) == expected[dist.get_rank() == 3]


def check_one_ranks_full_disk_or_damaged_file():
    with shared_folder() as folder:
        checkpoints, limits = distnn.Checkpointer(folder, keep=2), resource.getrlimit(resource.RLIMIT_FSIZE)
        checkpoints.save(1)
        newest = checkpoints.save(2)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]) if dist.get_rank() == 2 else limits)
        with pytest.raises(OSError) as failure:
            checkpoints.save(3)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert failure.value.errno == errno.EFBIG and checkpoints.restore() == 2 and len(list(folder.iterdir())) == 2
        dist.barrier()
        if dist.get_rank() == 0:
            next(newest.glob("rank-3-*")).unlink()
        with warnings.catch_warnings(record=True) as said:
            assert checkpoints.restore() == 1
        assert len(said) == (dist.get_rank() == 0)


def check_ranks_that_disagree():
    with shared_folder() as folder:
        with pytest.raises(RuntimeError, match=r"steps are \[0, 1, 2, 3\]"):
            distnn.Checkpointer(folder).save(dist.get_rank())
        with pytest.raises(RuntimeError, match="all ranks must share this folder"):
            distnn.Checkpointer(folder / str(dist.get_rank())).save(1)
