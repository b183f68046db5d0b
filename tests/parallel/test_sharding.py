import copy
import weakref

import pytest

import distnn
from distnn import distributed as dist
from distnn import nn, parallel
from distnn.distributed.optim import ZeroRedundancyOptimizer
from distnn.nn import functional as F
from distnn.utils.checkpoint import checkpoint
from distnn.utils.data import DataLoader, DistributedLoader, TensorDataset
from ranks import assert_passed, checks_in
from serial_twin import OPTIMIZERS, assert_close, assert_same_state, train


class Awkward(nn.Module):
    """Uses parameters outside their own modules, twice, through views, and under a checkpoint."""

    def __init__(self, width=10):
        super().__init__()
        self.embed = nn.Embedding(13, width)
        self.places = nn.Parameter(distnn.randn(7, width))
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(width, 2, 17, 0, batch_first=True), 2)
        self.memory = nn.GRU(width, width, batch_first=True)
        self.frozen, self.unused = nn.Linear(width, width).requires_grad_(False), nn.Linear(width, width)
        self.norm = nn.BatchNorm1d(5)

    def forward(self, tokens):
        places = self.places[: tokens.shape[1]]
        x = self.memory(self.encoder(self.embed(tokens)) + places)[0]
        x = checkpoint(lambda y: self.frozen(y * self.places[0]), self.norm(x))
        return F.linear(x.mean(1), self.embed.weight)


def compare_training(model, serial, data, loader, optimizer):
    norms = [
        train(net.parameters(), lambda x, y, net=net: F.cross_entropy(net(x), y).backward(), batches, optimizer)
        for net, batches in ((model, loader), (serial, DataLoader(data, loader.batch_size)))
    ]
    assert_close(*norms)
    assert_same_state(model, serial)


def tokens_and_loader():
    data = TensorDataset(distnn.randint(13, (15, 5)), distnn.randint(13, (15,)))
    return data, DistributedLoader(data, 7)


def check_fully_sharded_training_matches_serial():
    for optimizer in OPTIMIZERS:
        serial, (data, loader) = Awkward().double(), tokens_and_loader()
        model = parallel.fully_shard(copy.deepcopy(serial), loader=loader)
        held, whole = (sum(parameter.numel() for parameter in net.parameters()) for net in (model, serial))
        assert held <= 1.3 * whole / dist.get_world_size()
        compare_training(model, serial, data, loader, optimizer)
        with distnn.no_grad():
            assert_close(model.eval().module.encoder(x := distnn.rand(1, 5, 10).double()), serial.eval().encoder(x))


def check_building_in_shards_gives_the_serial_values():
    def build():
        distnn.manual_seed(1)
        model = Awkward(width=70)
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                nn.init.xavier_normal_(layer.weight)
        view = model.frozen.weight.data[3]
        model.unused.weight.data.copy_(model.memory.weight_hh_l0[:70])
        nn.init.zeros_(model.memory.weight_ih_l0)
        view += 1  # written after other parameters were touched
        return model.double()

    serial, (data, loader) = build(), tokens_and_loader()
    model = parallel.fully_shard(build, loader=loader)
    assert all(type(parameter) is nn.Parameter for parameter in model.parameters())
    compare_training(model, serial, data, loader, "sgd")


def check_changes_during_forward_reach_the_shards():
    serial = nn.Sequential(nn.Embedding(9, 6, max_norm=1.0), nn.Linear(6, 6)).double()
    model, tokens = parallel.fully_shard(copy.deepcopy(serial)), distnn.tensor([1, 8, 4])
    for net in (model, serial):
        train(net.parameters(), lambda net=net: net(tokens).exp().sum().backward(), [()] * 2)
    assert_same_state(model, serial)


def check_a_penalty_on_the_shards_with_an_uneven_batch():
    serial, data = nn.Linear(6, 6).double(), distnn.randn(5, 6).double()
    model = parallel.fully_shard(copy.deepcopy(serial), loader=(loader := DistributedLoader(data, 5)))
    for net, x in ((model, next(iter(loader))), (serial, data)):
        loss = net(x).exp().mean() + sum(parameter.square().sum() for parameter in net.parameters())
        train(net.parameters(), loss.backward, [()])
    assert_same_state(model, serial)


def check_sharding_in_place_and_unusual_backward_passes():
    serial, x = nn.Linear(6, 6).double(), distnn.ones(6).double().requires_grad_()
    parallel.fully_shard(model := copy.deepcopy(serial))
    with x.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        model(x).sum().backward()
    with pytest.raises(RuntimeError, match="sharded parameter"):
        distnn.autograd.grad(model(x).sum(), model.weight, allow_unused=True)
    for net in (model, serial):
        train(net.parameters(), lambda net=net: net(x).exp().sum().backward(inputs=[net.weight]), [()])
    assert_same_state(model, serial)


def check_whole_parameters_do_not_outlive_their_layers():
    model, wholes = parallel.fully_shard(nn.Sequential(*[nn.Linear(8, 8) for _ in range(4)])), []
    for layer in model.module:
        layer.register_forward_pre_hook(lambda layer, _: wholes.append(weakref.ref(layer.weight._array)))
    loss = model(distnn.ones(2, 8)).sum()
    assert len(wholes) == 4 and all(whole() is None for whole in wholes)
    loss.backward()
    assert all(parameter.grad.shape == parameter.shape for parameter in model.parameters())


def check_ranks_that_use_different_parameters_are_told():
    model = parallel.fully_shard(nn.ModuleList([nn.Linear(12, 12, bias=False) for _ in range(2)]))
    with pytest.raises(RuntimeError, match="same parameters in the same order"):
        model.module[dist.get_rank() % 2](distnn.ones(12))
    with pytest.raises(ValueError, match="sharded already"):
        parallel.fully_shard(model)
    with pytest.raises(ValueError, match="different parts of the model"):
        ZeroRedundancyOptimizer(model.parameters(), distnn.optim.Adam)


def check_zero_matches_serial_and_resumes():
    def groups(net):
        first, *others = net.parameters()
        return [{"params": others}, {"params": [first], "weight_decay": 0.5}]

    def run(net, optimizer, batches):
        schedule = distnn.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for x, y in batches:
            optimizer.zero_grad()
            F.cross_entropy(net(x), y).backward()
            optimizer.step()
            schedule.step()

    serial, (data, loader) = Awkward().double(), tokens_and_loader()
    model = parallel.DistributedDataParallel(copy.deepcopy(serial), loader=loader)
    whole = distnn.optim.Adam(groups(serial), lr=0.01, eps=1e-4)
    for resumed in (False, True):
        zero = ZeroRedundancyOptimizer(groups(model), distnn.optim.Adam, lr=0.01, eps=1e-4)
        if resumed:
            zero.load_state_dict(whole.state_dict())
        run(model, zero, loader)
        run(serial, whole, DataLoader(data, 7))
        assert_same_state(model, serial)
    assert 0 < len(zero.state) < len(whole.state)
    with pytest.raises(RuntimeError, match="consolidate"):
        zero.state_dict()
    zero.consolidate_state_dict(to=1)
    for number, entry in whole.state_dict()["state"].items() if dist.get_rank() == 1 else ():
        assert_close(zero.state_dict()["state"][number]["exp_avg"], entry["exp_avg"])


@pytest.mark.parametrize("check", checks_in(__file__))
@pytest.mark.parametrize(
    "job",
    [
        pytest.param({"ranks": 3}, id="zmq", marks=pytest.mark.xdist_group("sharding on zmq")),
        pytest.param({"ranks": 2, "backend": "mpi"}, id="mpi", marks=pytest.mark.xdist_group("sharding on mpi")),
    ],
)
def test_sharding(job, check):
    assert_passed(__file__, check, **job)
