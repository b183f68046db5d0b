import copy
import functools
import itertools
import weakref

import pytest

import distnn
from distnn import distributed as dist
from distnn import nn
from distnn.nn import functional as F
from distnn.parallel import DistributedDataParallel, Pipeline, ZeroRedundancyOptimizer, make_schedule, simulate
from distnn.parallel.pipelining.microbatches import items_averaged, join
from distnn.utils.data import DataLoader, DistributedLoader, TensorDataset
from ranks import assert_passed, checks_in
from serial_twin import OPTIMIZERS, assert_close, assert_same_state, from_all_ranks, train

SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero-bubble"]


class Fork(nn.Module):
    def forward(self, x):
        return x.tanh(), x, x.sum(-1, keepdim=True) > 0


class Merge(nn.Module):
    def forward(self, parts):
        return parts[0] * parts[2] + parts[1]


def language_model():
    layers = [nn.Embedding(11, 6), nn.Linear(6, 6), nn.ReLU(True), Fork(), Merge(), nn.LayerNorm(6), nn.Linear(6, 6)]
    model = nn.Sequential(*layers, nn.Linear(6, 11)).double()
    model[-1].weight = model[0].weight
    return model


def token_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def batch(samples, length):
    targets = distnn.randint(11, (samples, length))
    targets[0, 1:], targets[1:2] = -100, -100
    return distnn.randint(11, (samples, length)), targets


def compare(pipe, serial, batches, serial_batches, optimizer="sgd", loss_fn=token_loss):
    ours, theirs = [], []

    def serial_step(x, y):
        theirs.append((loss := loss_fn(serial(x), y)).item())
        loss.backward()

    norms = train(pipe.parameters(), lambda x, y: ours.append(pipe.step(x, y, loss_fn).item()), batches, optimizer)
    assert_close(norms, train(serial.parameters(), serial_step, serial_batches, optimizer), "norms")
    assert_close(ours, theirs, "losses")
    assert_same_state(pipe, serial)


def check_every_schedule_matches_serial():
    batches = [batch(7, 3), batch(2, 5), batch(1, 2), batch(9, 4)]
    for schedule, optimizer in itertools.product(SCHEDULES, OPTIMIZERS):
        serial = language_model()
        pipe = Pipeline(copy.deepcopy(serial), microbatches=4, schedule=schedule)
        compare(pipe, serial, batches, batches, optimizer)
        assert_close(pipe(batches[0][0] if pipe.is_first else None), serial(batches[0][0]))


def check_given_points_a_stage_without_parameters_and_accumulation():
    serial, (x, y) = language_model(), batch(5, 3)
    pipe = Pipeline(list(copy.deepcopy(serial)), 3, "zero-bubble", split_at=[2, "4", 5][: dist.get_world_size() - 1])
    for _ in range(2):
        pipe.step(x if pipe.is_first else None, y if pipe.is_last else None, token_loss)
        token_loss(serial(x), y).backward()
    for name, parameter in pipe.named_parameters():
        if parameter.numel():
            assert_close(parameter.grad, serial.get_parameter(name).grad, name)
    compare(pipe, serial, [(x, y)], [(x, y)])


def check_summed_and_class_weighted_losses():
    data = [(distnn.randn(7, 4).double(), distnn.tensor([0, 1, 1, 2, 0, 0, 2]))]
    weights = distnn.tensor([1.0, 5, 2]).double()
    partials = [
        functools.partial(F.cross_entropy, **options)
        for options in ({"reduction": "sum"}, {"weight": weights, "ignore_index": 0})
    ]
    for loss_fn in (nn.CrossEntropyLoss(reduction="sum"), nn.CrossEntropyLoss(weights, ignore_index=2), *partials):
        serial = nn.Sequential(*[nn.Linear(4, 4) for _ in range(3)], nn.Linear(4, 3)).double()
        compare(Pipeline(copy.deepcopy(serial), 3), serial, data, data, loss_fn=loss_fn)


def check_with_data_parallelism():
    ranks = dist.get_world_size()
    mesh = dist.Mesh(data=2 if ranks % 2 == 0 else ranks, pipeline=-1)
    data = TensorDataset(*batch(15, 3))  # the last batch holds one sample
    for schedule, shard in (("1f1b", False), ("zero-bubble", False), ("zero-bubble", True), ("interleaved", True)):
        serial, loader = language_model(), DistributedLoader(data, 7, group=mesh.group("data"))
        groups = mesh.group("pipeline"), mesh.group("data")
        pipe = Pipeline(copy.deepcopy(serial), 4, schedule, *groups, loader=loader, shard=shard)
        compare(pipe, serial, loader, DataLoader(data, 7), "adam")


def check_a_frozen_stage_is_replicated_and_can_be_unfrozen():
    mesh = dist.Mesh(data=2 if dist.get_world_size() == 4 else 3, pipeline=-1)
    groups, data = (mesh.group("pipeline"), mesh.group("data")), TensorDataset(*distnn.randn(2, 7, 6).double())
    for shard in (False, True):
        serial, loader = (
            nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6)).double(),
            DistributedLoader(data, 7, group=groups[1]),
        )
        serial[0].requires_grad_(False)
        model = copy.deepcopy(serial)
        model[0].weight.data += mesh.rank("data")
        pipe = Pipeline(model, 4, "1f1b", *groups, loader=loader, shard=shard)
        for _ in range(2):
            compare(pipe, serial, loader, DataLoader(data, 7), loss_fn=F.mse_loss)
            pipe.requires_grad_(True), serial.requires_grad_(True)


def check_a_rank_keeps_only_its_balanced_stage():
    ranks = dist.get_world_size()
    model = nn.Sequential(nn.Embedding(5000, 8), *[nn.Linear(8, 8) for _ in range(2 * ranks)])
    layers = list(map(weakref.ref, model))
    pipe = Pipeline(model)
    del model
    assert sum(isinstance(layer(), nn.Linear) for layer in layers) == 2
    assert sum(from_all_ranks(len(list(pipe.children())))) == len(layers)
    convolutions = [nn.Conv2d(2, 2, 1) for _ in range(ranks)]
    pipe = Pipeline(
        [*convolutions, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2, 50)], sample=distnn.ones(1, 2, 30, 30)
    )
    assert sum(isinstance(layer, nn.Conv2d) for layer in pipe.children()) == 1


def check_activations_do_not_grow_with_the_microbatches():
    def most_alive(schedule, microbatches):
        pipe, outputs, counts = (
            Pipeline([nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(8)], microbatches, schedule),
            [],
            [],
        )

        def note(layer, args, output):
            outputs.append(weakref.ref(output._array))
            counts.append(sum(alive() is not None for alive in outputs))

        next(pipe.children()).register_forward_hook(note)
        pipe.step(distnn.ones(32, 4), distnn.ones(32, 4), F.mse_loss)
        return max(counts)

    for schedule in SCHEDULES[1:]:
        assert most_alive(schedule, 16) == most_alive(schedule, 32) <= 2 * dist.get_world_size() + 1
    assert most_alive("gpipe", 32) == 32


def check_impossible_requests_fail_on_every_rank():
    layers = [nn.Linear(2, 2) for _ in range(4)]
    for error, message, model, options in [
        (ValueError, "stages out of 1 layers", layers[:1], {}),
        (ValueError, "'1f1b'.*not '2f2b'", layers, {"schedule": "2f2b"}),
        (ValueError, "split_at", layers, {"split_at": ["head"]}),
        (ValueError, "different axes", layers, {"data_group": dist.group.WORLD}),
        (ValueError, "allow_batch_norm", [*layers, nn.BatchNorm1d(2)], {}),
        (TypeError, "Sequential", layers[0], {}),
    ]:
        with pytest.raises(error, match=message):
            Pipeline(model, **options)
    pipe, x = Pipeline([*copy.deepcopy(layers), nn.BatchNorm1d(2).eval()], 2), distnn.rand(4, 2)
    with pytest.raises(ValueError, match="4 samples and targets with 3"):
        pipe.step(x, x[:3], F.mse_loss)
    with pytest.raises(ValueError, match="different parts of the model"):
        ZeroRedundancyOptimizer(pipe.parameters(), distnn.optim.Adam)
    with pytest.raises(ValueError, match="different parts of the model"):
        DistributedDataParallel(pipe)
    with pytest.raises(ValueError, match="allow_batch_norm"):
        pipe.train().step(x, x, F.mse_loss)
    assert Pipeline([*layers, nn.BatchNorm1d(2)], 2, allow_batch_norm=True).step(x, x, F.mse_loss) > 0


@pytest.mark.parametrize("check", checks_in(__file__))
@pytest.mark.parametrize(
    "job",
    [
        pytest.param({"ranks": 4}, id="zmq", marks=pytest.mark.xdist_group("pipeline on zmq")),
        pytest.param({"ranks": 3, "backend": "mpi"}, id="mpi", marks=pytest.mark.xdist_group("pipeline on mpi")),
    ],
)
def test_pipeline(job, check):
    assert_passed(__file__, check, **job)


@pytest.mark.parametrize("name", SCHEDULES)
def test_schedules_finish_and_hold_each_action_once(name):
    for ranks, microbatches, chunks in itertools.product((1, 2, 3, 5), (1, 2, 7, 12), (1, 2, 3)):
        schedule = make_schedule(name, ranks, microbatches, chunks)
        actions = [action for own in schedule for action in own]
        assert len(set(actions)) == len(actions) == ranks * chunks * microbatches * (3 if name == "zero-bubble" else 2)
        assert 0 <= simulate(schedule).idle_share < 1


def test_what_micro_batches_cannot_stand_for_is_refused():
    with pytest.raises(ValueError, match="ignores targets of -1"):
        items_averaged(token_loss, distnn.tensor([3, -1]), 2)
    with pytest.raises(ValueError, match="scalar that differs"):
        join([distnn.tensor(1.0), distnn.tensor(2.0)])


def test_idle_shares():
    idle = {name: simulate(make_schedule(name, 4, 8, 1 + (name == "interleaved"))).idle_share for name in SCHEDULES}
    assert idle["gpipe"] == idle["1f1b"] == pytest.approx(3 / 11)
    assert idle["interleaved"] == pytest.approx(3 / 19) and idle["zero-bubble"] == pytest.approx(1 / 9)


def test_the_simulator_finds_a_deadlock():
    first, second = make_schedule("1f1b", 2, 2)
    with pytest.raises(ValueError, match="deadlocks"):
        simulate([first[::-1], second])
