"""Every mode of parallelism, composed over a Mesh, trains to the serial model's weights."""

import functools

import pytest

import distnn
from distnn import distributed as dist
from distnn import nn, parallel
from distnn.core.placement import placement_of
from distnn.utils.data import DataLoader, DistributedLoader, TensorDataset
from ranks import assert_passed, checks_in
from serial_twin import OPTIMIZERS, assert_close, assert_same_state, from_all_ranks, train

WORDS, WIDTH, BATCH = 13, 8, 7
PLAN = {
    "0": "vocabulary",
    "*.self_attn": "heads",
    "*.linear1": "column",
    "*.linear2": "row",
    "4": parallel.Vocabulary(gather=False),
}


@functools.cache
def mesh_of(**sizes):
    return dist.Mesh(**sizes)


def tensor_ranks():
    return 3 if dist.get_world_size() % 3 == 0 else 2


def build(dropout=0.0, words=WORDS):
    distnn.manual_seed(1)
    blocks = [nn.TransformerEncoderLayer(WIDTH, 4, 17, dropout, "gelu", batch_first=True) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(words, WIDTH), *blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, words))
    model[4].weight = model[0].weight
    return model.double()


def loss_of(logits, targets):
    return parallel.cross_entropy(logits.flatten(0, 1), targets.flatten(), label_smoothing=0.1)


def backward_of(model):
    if isinstance(model, parallel.Pipeline):
        return lambda inputs, targets: model.step(inputs, targets, loss_of)
    return lambda inputs, targets: loss_of(model(inputs), targets).backward()


def batches(group, words=WORDS):
    """The last holds one sample."""
    distnn.manual_seed(2)
    data = TensorDataset(*distnn.randint(words, (2, 2 * BATCH + 1, 5)))
    return DataLoader(data, BATCH) if group is None else DistributedLoader(data, BATCH, group=group)


def compare_training(spread_out, data_group, optimizers=OPTIMIZERS, words=WORDS):
    for optimizer in optimizers:
        loader, serial = batches(data_group, words), build(words=words)
        model = spread_out(loader)
        norms = train(model.parameters(), backward_of(model), loader, optimizer)
        assert_close(norms, train(serial.parameters(), backward_of(serial), batches(None, words), optimizer))
        assert max(norms) > 0.7  # so that clipping mattered
        assert_same_state(model, serial)


def sliced(mesh, **settings):
    return parallel.shard_tensors(build(**settings), PLAN, mesh.group("tensor"))


def pipeline(mesh, loader, dropout=0.0, **options):
    groups = {"group": mesh.group("pipeline"), "data_group": mesh.group("data")}
    return parallel.Pipeline(sliced(mesh, dropout=dropout), 3, **groups, loader=loader, **options)


def full_mesh():
    """On 8 ranks, two along each axis."""
    return mesh_of(data=-1, pipeline=2, tensor=tensor_ranks())


def check_tensor_alone():
    mesh = mesh_of(data=-1, tensor=tensor_ranks())
    compare_training(lambda _: sliced(mesh), None)


def check_tensor_and_replicas():
    mesh = mesh_of(data=-1, tensor=tensor_ranks())
    data = mesh.group("data")
    compare_training(
        lambda loader: parallel.DistributedDataParallel(sliced(mesh), process_group=data, loader=loader), data
    )


def check_tensor_and_shards():
    mesh = mesh_of(data=-1, tensor=tensor_ranks())
    data = mesh.group("data")
    compare_training(lambda loader: parallel.fully_shard(sliced(mesh), data, loader=loader), data)


def check_tensor_and_a_model_built_in_shards():
    mesh, words = mesh_of(data=-1, tensor=tensor_ranks()), 1031  # enough that the table is never kept whole
    data, builder = mesh.group("data"), functools.partial(sliced, mesh, words=words)
    compare_training(lambda loader: parallel.fully_shard(builder, data, loader=loader), data, ["sgd"], words)


def check_data_pipeline_and_tensor():
    mesh = full_mesh()
    compare_training(functools.partial(pipeline, mesh), mesh.group("data"))
    for options in ({"schedule": "zero-bubble"}, {"schedule": "interleaved", "shard": True}):
        compare_training(functools.partial(pipeline, mesh, **options), mesh.group("data"), ["sgd"])


def check_replicas_stay_identical_under_dropout():
    mesh = full_mesh()
    loader = batches(mesh.group("data"))
    model = pipeline(mesh, loader, dropout=0.3)
    train(model.parameters(), backward_of(model), loader)
    for parameter in model.parameters():
        is_sliced = any(split.dim is not None for split in placement_of(parameter))
        copies = from_all_ranks(parameter.tolist(), mesh.group("data") if is_sliced else mesh.group("data", "tensor"))
        assert all(copy == copies[0] for copy in copies)
    mask = str(nn.functional.dropout(distnn.ones(64)).tolist())
    assert len(set(from_all_ranks(mask, mesh.group("tensor")))) == 1
    assert len(set(from_all_ranks(mask, mesh.group("data")))) == mesh.size("data")


@pytest.mark.parametrize("check", checks_in(__file__))
@pytest.mark.parametrize(
    "job",
    [
        pytest.param({"ranks": 8}, id="8 on zmq", marks=pytest.mark.xdist_group("mesh of 8")),
        pytest.param({"ranks": 6, "backend": "mpi"}, id="6 on mpi", marks=pytest.mark.xdist_group("mesh of 6")),
    ],
)
def test_mesh_training(job, check):
    assert_passed(__file__, check, **job)
