import copy
import itertools

import pytest

import distnn
from distnn import distributed as dist
from distnn import nn, parallel
from distnn.distributed.algorithms import Join
from distnn.distributed.algorithms.ddp_comm_hooks import default_hooks
from distnn.nn import functional as F
from distnn.parallel import DistributedDataParallel
from distnn.utils.checkpoint import checkpoint
from distnn.utils.data import DataLoader, DistributedLoader, TensorDataset
from ranks import assert_passed, checks_in, launch, write_script
from serial_twin import OPTIMIZERS, assert_close, assert_same_state, from_all_ranks, train

TINY_BUCKETS = 1e-4  # MiB


def doubles(*shape):
    return distnn.randn(*shape, dtype=distnn.float64)


def twins(model, **options):
    serial = model.double()
    replica = copy.deepcopy(serial)
    if dist.get_rank():
        nn.init.ones_(next(replica.parameters()))  # the wrapper must make the replicas equal
    return DistributedDataParallel(replica, bucket_cap_mb=TINY_BUCKETS, **options), serial


def perceptron():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 3))


def assert_average_gradients(model, serial, loss_of):
    """`loss_of(model, rank)` is a rank's loss."""
    ranks = dist.get_world_size()
    loss_of(model, dist.get_rank()).backward()
    (sum(loss_of(serial, rank) for rank in range(ranks)) / ranks).backward()
    assert_same_gradients(model, serial)


def assert_same_gradients(model, serial):
    for (name, ours), theirs in zip(model.named_parameters(), serial.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None), name
        if ours.grad is not None:
            assert_close(ours.grad, theirs.grad, name)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x)


def check_uneven_batches_with_batch_norm_match_serial():
    for optimizer, samples in zip(OPTIMIZERS, (15, 19)):  # last batches of 1 and of 5
        data = TensorDataset(doubles(samples, 2, 5, 5), distnn.randint(3, (samples,)))
        loader = DistributedLoader(data, batch_size=7)
        inner = Checkpointed(nn.Conv2d(3, 3, 2), nn.BatchNorm2d(3), nn.Tanh())
        layers = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), inner, nn.Flatten(), nn.Linear(12, 3))
        model, serial = twins(layers, loader=loader)
        norms = [
            train(net.parameters(), lambda x, y, net=net: F.cross_entropy(net(x), y).backward(), batches, optimizer)
            for net, batches in ((model, loader), (serial, DataLoader(data, 7)))
        ]
        assert_close(*norms)
        assert_same_state(model, serial)


def check_a_count_from_the_user():
    model, serial = twins(perceptron())
    x, labels = doubles(dist.get_world_size(), 4, 4), distnn.randint(3, (dist.get_world_size(), 4))
    labels[0], labels[1, 1:] = -100, -100  # rank 0's own loss is NaN
    own = labels[dist.get_rank()]
    loss, count = F.cross_entropy(model(x[dist.get_rank()]), own), (own != -100).sum()
    assert model.weigh_by(count) == pytest.approx((labels != -100).sum().item())
    loss.backward()
    whole = F.cross_entropy(serial(x.flatten(0, 1)), labels.flatten())
    whole.backward()
    assert_close(model.module[0].weight.grad, serial[0].weight.grad)
    assert parallel.global_mean(loss.detach() * count, count) == pytest.approx(whole.item())


def check_a_count_covers_every_forward_pass_of_its_loss():
    ranks, rank = dist.get_world_size(), dist.get_rank()
    loader = DistributedLoader(doubles(ranks + 1, 4), ranks + 1)
    (encoder, serial_encoder), (head, serial_head) = (
        twins(net, loader=loader) for net in (perceptron(), nn.Linear(3, 3))
    )
    kept = distnn.arange(3) <= distnn.tensor([0, *range(ranks)])[:, None]  # rank 0 has two samples

    def loss_of(encoder, head, x, kept):
        return head(encoder(x) * encoder(x + 1))[kept].square().mean()

    own = kept[rank + 1 : rank + 2] if rank else kept[:2]
    loss = loss_of(encoder, head, next(iter(loader)), own)
    encoder.weigh_by(own.sum())
    loss.backward()
    loss_of(serial_encoder, serial_head, loader.dataset, kept).backward()
    assert_same_gradients(encoder, serial_encoder)
    assert_same_gradients(head, serial_head)


def check_losses_of_several_batches_wait_for_backward():
    data = doubles(8, 4)
    loader = DistributedLoader(data, 7)  # most ranks have no share of the last batch
    model, serial = twins(perceptron(), loader=loader)
    for net, batches in ((model, loader), (serial, data.split(7))):
        sum(net(x).square().mean() for x in batches).backward()
        for loss in [net(x).exp().mean() for x in batches]:
            loss.backward()
    assert_same_gradients(model, serial)
    first, _ = loader
    with pytest.raises(RuntimeError, match="fetch each batch just before"):
        model(first)


def check_a_gan_that_freezes_its_critic():
    data = doubles(15, 4)
    loader, addresses = DistributedLoader(data, 7), []
    ours, serial = zip(twins(perceptron(), loader=loader), twins(nn.Linear(3, 1), loader=loader))
    for (maker, critic), batches in ((serial, data.split(7)), (ours, loader)):
        addresses.clear()
        for x in batches:
            fake = maker(x)
            loss = (critic.requires_grad_(True)(fake.detach()).exp() - critic(x[:, 1:])).mean()
            train(critic.parameters(), loss.backward, [()])
            addresses.append(next(critic.parameters()).grad.data_ptr())
            train(maker.parameters(), critic.requires_grad_(False)(fake).mean().backward, [()])
    assert addresses[0] == addresses[1]  # freezing allocates no new buckets
    assert_same_state(nn.ModuleList(ours), nn.ModuleList(serial))


def check_an_error_in_backward_leaves_the_next_pass_right():
    (model, serial), x = twins(perceptron()), doubles(9, 2, 4)
    failing = x[0].clone().requires_grad_()
    failing.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(failing).sum().backward()
    model.zero_grad()
    assert_average_gradients(model, serial, lambda net, rank: net(x[rank]).square().sum())


def check_the_loader_gives_each_sample_once_and_resumes():
    def make(group=None):
        return DistributedLoader(range(23), batch_size=5, shuffle=True, seed=7, group=group)

    def global_batches(loader, steps=None):
        own = [batch[: loader.count].tolist() for _, batch in zip(range(steps or 99), loader)]
        return [[sample for share in shares for sample in share] for shares in zip(*from_all_ranks(own), strict=True)]

    loader, alone = make(), make(dist.new_group([dist.get_rank()]))
    first, second = global_batches(loader), global_batches(loader)
    assert [first, second] == [[batch.tolist() for batch in alone] for _ in range(2)]
    assert first != second and sorted(itertools.chain(*first)) == list(range(23)) and len(loader) == 5
    start, resumed = global_batches(loader, 2), make()
    resumed.load_state_dict(loader.state_dict())
    assert start + global_batches(resumed) == [batch.tolist() for batch in alone]


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.tied, self.some, self.never, self.frozen = (nn.Linear(4, 4) for _ in range(5))
        self.tied.weight = self.shared.weight
        self.frozen.requires_grad_(False)

    def forward(self, x, rank):
        if rank == 2:
            return {"out": x * 2}  # no parameter at all
        x = self.frozen(self.tied(self.shared(x).tanh()))
        return {"out": self.some(x) if rank == 1 else x}


def check_unused_frozen_and_tied_parameters():
    (model, serial), x = twins(Branching()), doubles(9, 2, 4).requires_grad_()
    assert_average_gradients(model, serial, lambda net, rank: net(x[rank], rank)["out"].square().sum())
    for net in (model.module, serial):
        net.zero_grad()
        net.frozen.requires_grad_(True)
    assert_average_gradients(model, serial, lambda net, rank: net(x[rank], rank)["out"].square().sum())


def check_two_forwards_and_a_gradient_penalty():
    (model, serial), x = twins(perceptron()), doubles(9, 2, 4).requires_grad_()

    def loss_of(net, rank):
        (slope,) = distnn.autograd.grad(net(x[rank]).sum(), x, create_graph=True)
        return slope.square().sum() + (net(x[rank]) * net(x[rank] + 1)).sum()

    assert_average_gradients(model, serial, loss_of)


def check_accumulation_with_and_without_no_sync():
    (model, serial), x = twins(perceptron()), doubles(9, 2, 4)
    with model.no_sync():
        model(x[dist.get_rank()]).sum().backward()
    assert len(set(from_all_ranks(model.module[0].weight.grad.sum().item()))) > 1
    serial(x[: dist.get_world_size()]).sum().div(dist.get_world_size()).backward()
    for _ in range(2):
        assert_average_gradients(model, serial, lambda net, rank: net(x[rank] * 2).square().sum())


def check_a_kept_gradient_never_changes():
    (model, serial), x, kept = twins(perceptron()), doubles(9, 2, 4), []
    for step in range(4):
        model.zero_grad()
        serial.zero_grad()
        assert_average_gradients(model, serial, lambda net, rank, step=step: net(x[rank] + step).square().sum())
        if dist.get_rank() == 0 and step < 2:
            grad = model.module[2 * step].weight.grad
            kept.append((grad.numpy()[1:] if step else grad, grad.tolist()[step:]))
            del grad
    assert all(grad.tolist() == values for grad, values in kept)


def check_gradients_live_in_the_buckets():
    model, addresses = twins(perceptron())[0], set()
    spoilers = []
    for _ in range(3):
        model.zero_grad()
        spoilers.append(doubles(6, 4))  # would take the place of a freed gradient
        model(doubles(2, 4)).sum().backward()
        addresses.add(model.module[0].weight.grad.data_ptr())
    assert len(addresses) == 1


class Reentrant(distnn.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer):
        ctx.x, ctx.layer = x.detach().requires_grad_(), layer
        return layer(x)

    @staticmethod
    def backward(ctx, grad):
        with distnn.enable_grad():
            ctx.layer(ctx.x).backward(grad)
        return ctx.x.grad, None


def check_backward_passes_within_backward():
    class Twice(nn.Sequential):
        def forward(self, x):
            return Reentrant.apply(self[1](Reentrant.apply(self[0](x), self[2])), self[2])

    (model, serial), x = twins(Twice(*[nn.Linear(4, 4) for _ in range(3)])), doubles(9, 2, 4)
    assert_average_gradients(model, serial, lambda net, rank: net(x[rank]).square().sum())


def check_buffers_follow_rank_zero_and_evaluation_is_local():
    model = twins(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))[0]
    model(doubles(5, 4) + dist.get_rank()).square().sum().backward()
    assert len({str(mean) for mean in from_all_ranks(model.module[1].running_mean.tolist())}) == 1
    if dist.get_rank() == 0:
        with distnn.no_grad():
            model(doubles(5, 4))
        assert copy.deepcopy(model).eval()(doubles(5, 4)).shape == model.eval()(doubles(5, 4)).shape


def check_sync_batch_norm():
    serial = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()).double()
    model = DistributedDataParallel(parallel.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(serial)))
    x = doubles(dist.get_world_size(), 3, 4)
    train(model.parameters(), lambda: model(x[dist.get_rank()]).exp().mean().backward(), [()] * 2)
    train(serial.parameters(), lambda: serial(x.flatten(0, 1)).exp().mean().backward(), [()] * 2)
    assert_same_state(model, serial)


def check_join():
    (model, serial), x, ranks = twins(perceptron()), doubles(9, 2, 4), dist.get_world_size()
    optimizer = OPTIMIZERS["adam"](model.parameters())
    with model.join(optimizers=[optimizer]):
        for _ in range(dist.get_rank() + 1):
            optimizer.zero_grad()
            model(x[dist.get_rank()]).square().sum().backward()
            optimizer.step()
    steps = [(first,) for first in range(ranks)]
    train(
        serial.parameters(),
        lambda first: (serial(x[first:ranks]).square().sum() / ranks).backward(),
        steps,
        "adam",
        1e9,
    )
    assert_same_state(model, serial)
    assert optimizer.state[model.module[0].weight]["step"] == ranks
    with pytest.raises(RuntimeError, match=r"Ranks \[0\] exhausted"), Join([model], throw_on_early_termination=True):
        if dist.get_rank():
            model(x[0]).sum().backward()


def check_compression():
    (model, serial), x = twins(perceptron(), compress=distnn.bfloat16), doubles(2, 4)
    for net in (model, serial):
        net(x).sum().backward()
    grad = model.module[0].weight.grad
    assert_close(grad, serial[0].weight.grad, tolerance=1e-2)
    assert distnn.equal(grad, grad.bfloat16().double())
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    model(x).sum().backward()
    assert distnn.equal(grad, grad.half().double()) and not distnn.equal(grad, grad.bfloat16().double())
    with pytest.raises(NotImplementedError, match="fp16_compress_hook"):
        model.register_comm_hook(None, print)


def check_dropout_differs_while_replicas_stay_identical():
    model, masks = twins(nn.Sequential(nn.Linear(4, 64), nn.Dropout()))[0], []

    def backward():
        masks.append((out := model(doubles(1, 4))) == 0)
        out.sum().backward()

    train(model.parameters(), backward, [()] * 2)
    assert len(set(from_all_ranks(str(masks[0].tolist())))) == dist.get_world_size()
    assert len(set(from_all_ranks(str(model.module[0].weight.tolist())))) == 1


def check_states_cross_between_wrapper_and_model():
    model, serial = twins(perceptron())
    bare = perceptron().double()
    bare.load_state_dict(model.state_dict())
    assert_same_state(bare, serial)
    model.load_state_dict((other := perceptron().double()).state_dict())
    assert_same_state(model, other)
    parallel.load_full_state_dict(model, serial.state_dict())
    assert_same_state(model, serial)


def check_faults_are_named_on_every_rank():
    with pytest.raises(RuntimeError, match=r"rank 0 has weight .*\[3, 4\].*rank 1 has weight .*\[5, 4\]"):
        DistributedDataParallel(nn.Linear(4, 5 if dist.get_rank() else 3))
    model = twins(perceptron())[0]
    model.module[2].bias.data[0] += dist.get_rank() * 1e-3
    with pytest.raises(RuntimeError, match=r"drifted apart: `2\.bias`"):
        model(doubles(2, 4)).sum().backward()
    with pytest.raises(RuntimeError, match="a copy of a DistributedDataParallel"):
        copy.deepcopy(model)(doubles(2, 4)).sum().backward()
    model.module[4] = nn.Linear(6, 2).double()
    with pytest.raises(RuntimeError, match=r"`4\.weight` was added"):
        model(doubles(2, 4)).sum().backward()
    loader = DistributedLoader(doubles(20, 4), 4)
    model = twins(perceptron(), loader=loader)[0]
    if dist.get_rank() == 0:
        next(iter(loader))
    with pytest.raises(RuntimeError, match="loaders are out of step"):
        model(next(iter(loader))).sum().backward()


@pytest.mark.parametrize("check", checks_in(__file__))
@pytest.mark.parametrize(
    "job",
    [
        pytest.param({"ranks": 4}, id="one host", marks=pytest.mark.xdist_group("data parallel on one host")),
        pytest.param(
            {"ranks": 3, "hosts": (0, 0, 1)}, id="two hosts", marks=pytest.mark.xdist_group("data parallel on two")
        ),
        pytest.param({"ranks": 3, "backend": "mpi"}, id="mpi", marks=pytest.mark.xdist_group("data parallel on mpi")),
    ],
)
def test_data_parallel(job, check):
    assert_passed(__file__, check, **job)


@pytest.mark.parametrize("afterwards", ["pass", "dist.barrier()"])
def test_uneven_batch_counts_end_the_job_with_the_cause(tmp_path, afterwards):
    script = f"""
        dist.init_process_group()
        model = distnn.nn.parallel.DistributedDataParallel(distnn.nn.Linear(2, 2))
        for _ in range(2 + dist.get_rank()):
            model(distnn.ones(2)).sum().backward()
        {afterwards}
    """
    job = launch(write_script(tmp_path, script))
    assert job.status and "same number of backward passes" in job.text
