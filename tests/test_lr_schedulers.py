"""Schedulers give PyTorch's rates and momenta, and resume from its state."""

import copy
import inspect
import math
import pickle

import numpy as np
import pytest
import torch

import distnn

pytestmark = pytest.mark.filterwarnings("ignore:The epoch parameter", "ignore:.*optimizer.step")


class Fading:
    """A callable with state of its own."""

    def __init__(self):
        self.level = 1.0

    def __call__(self, epoch):
        self.level *= 0.9
        return self.level


SCHEDULES = {
    "lambda": lambda S, o: S.LambdaLR(o, [lambda epoch: 1 / (1 + epoch), Fading()]),
    "multiplicative": lambda S, o: S.MultiplicativeLR(o, lambda epoch: 1 - 0.01 * epoch),
    "step": lambda S, o: S.StepLR(o, 4, 0.5),
    "multistep": lambda S, o: S.MultiStepLR(o, [9, 0, 3, 3, 20]),
    "constant": lambda S, o: S.ConstantLR(o, 0.25, 13),
    "linear": lambda S, o: S.LinearLR(o, 0.1, 0.8, 14),
    "linear to zero": lambda S, o: S.LinearLR(o, 1, 0, 14),
    "exponential": lambda S, o: S.ExponentialLR(o, 0.9),
    "polynomial": lambda S, o: S.PolynomialLR(o, 17, 2.5),
    "cosine": lambda S, o: S.CosineAnnealingLR(o, 7, 0.001),
    "restarts": lambda S, o: S.CosineAnnealingWarmRestarts(o, 5),
    "slower restarts": lambda S, o: S.CosineAnnealingWarmRestarts(o, 3, 2, 0.001),
    "cyclic": lambda S, o: S.CyclicLR(o, 0.01, [0.1, 0.2], 3),
    "halving cyclic": lambda S, o: S.CyclicLR(o, 0.01, 0.1, 3, 5, "triangular2", base_momentum=[0.5, 0.6]),
    "fading cyclic": lambda S, o: S.CyclicLR(o, 0.01, 0.1, 4, mode="exp_range", gamma=0.9, cycle_momentum=False),
    "own cyclic": lambda S, o: S.CyclicLR(o, 0.01, 0.1, 4, scale_fn=lambda x: 1 / x),
    "one cycle": lambda S, o: S.OneCycleLR(o, [0.1, 0.3], epochs=5, steps_per_epoch=6),
    "three phases": lambda S, o: S.OneCycleLR(o, 0.1, 30, pct_start=0.25, anneal_strategy="linear", three_phase=True),
}
COMBINED = {
    "sequential": lambda S, o: S.SequentialLR(
        o, [S.LinearLR(o, 0.1), S.CosineAnnealingLR(o, 9), S.CosineAnnealingWarmRestarts(o, 4)], [5, 14]
    ),
    "no warm-up": lambda S, o: S.SequentialLR(o, [S.ConstantLR(o), S.StepLR(o, 3)], [0]),
    "chained": lambda S, o: S.ChainedScheduler([S.ConstantLR(o), S.ExponentialLR(o, 0.9)]),
    "nested": lambda S, o: S.SequentialLR(
        o, [S.ChainedScheduler([S.ConstantLR(o), S.ExponentialLR(o, 0.9)]), S.StepLR(o, 3)], [12]
    ),
    "plateau": lambda S, o: S.ReduceLROnPlateau(o, factor=0.5, patience=1, cooldown=2, min_lr=[0.02, 0]),
    "absolute plateau": lambda S, o: S.ReduceLROnPlateau(o, "max", 0.5, 2, 0.3, "abs", eps=0.004),
    "swa": lambda S, o: framework(S).optim.swa_utils.SWALR(o, [0.02, 0.3], 15),
    "straight swa": lambda S, o: framework(S).optim.swa_utils.SWALR(o, 0.02, 5, "linear"),
    "sudden swa": lambda S, o: framework(S).optim.swa_utils.SWALR(o, 0.02, 0),
}
EVERY = SCHEDULES | COMBINED


def framework(schedulers):
    return torch if schedulers is torch.optim.lr_scheduler else distnn


def new_optimizer(T, name="SGD", lr=0.1):
    return getattr(T.optim, name)([{"params": T.ones(1)}, {"params": T.ones(1), "lr": 0.05}], lr=lr)


def settings(scheduler):
    groups = scheduler.optimizer.param_groups
    momenta = [group["betas"][0] if "betas" in group else group["momentum"] for group in groups]
    return [*(float(group["lr"]) for group in groups), *map(float, scheduler.get_last_lr()), *momenta]


def follow(scheduler, epochs):
    seen = [settings(scheduler)]
    for epoch in epochs:
        scheduler.optimizer.step()
        if epoch == 8:
            scheduler.optimizer.param_groups[1]["lr"] *= 0.7
        scheduler.step(*[2 + math.sin(epoch)] * hasattr(scheduler, "patience"))
        seen.append(settings(scheduler))
    return seen


def assert_same(ours, theirs, tolerance=1e-9):
    np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=1e-15)


@pytest.mark.parametrize("optimizer", ["SGD", "Adam"])
@pytest.mark.parametrize("name", EVERY)
def test_follows_pytorch(name, optimizer):
    ours, theirs = (EVERY[name](T.optim.lr_scheduler, new_optimizer(T, optimizer)) for T in (distnn, torch))
    assert_same(follow(ours, range(30)), follow(theirs, range(30)))
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    assert ours.optimizer.param_groups[0].keys() == theirs.optimizer.param_groups[0].keys()
    parameters = [inspect.signature(type(scheduler)).parameters.values() for scheduler in (ours, theirs)]
    assert [(p.name, p.default) for p in parameters[0]] == [(p.name, p.default) for p in parameters[1]]


@pytest.mark.parametrize(("source", "target"), [(torch, distnn), (distnn, torch)])
@pytest.mark.parametrize("name", EVERY)
def test_resumes_from_the_other_framework(name, source, target):
    first, second = (EVERY[name](T.optim.lr_scheduler, new_optimizer(T)) for T in (source, target))
    follow(first, range(11))
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    second.load_state_dict(pickle.loads(pickle.dumps(first.state_dict())))
    assert_same(follow(second, range(11, 30)), follow(first, range(11, 30)))


@pytest.mark.parametrize("name", SCHEDULES)
def test_jumps_to_an_epoch(name):
    def run(T):
        scheduler, seen = SCHEDULES[name](T.optim.lr_scheduler, new_optimizer(T)), []
        for epoch in (3, 9, 2.5, 22, 0, 13):
            scheduler.step(epoch)
            seen.append(settings(scheduler))
        return seen

    assert_same(run(distnn), run(torch))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("StepLR", (3,)),
        ("ExponentialLR", (0.9,)),
        ("LinearLR", (0.1, 1.0, 9)),
        ("PolynomialLR", (9,)),
        ("CosineAnnealingLR", (9,)),
        ("CosineAnnealingWarmRestarts", (4, 2)),
        ("OneCycleLR", (0.1, 30)),
        ("CyclicLR", (0.01, 0.1, 4)),
    ],
)
def test_resumes_by_last_epoch(name, arguments):
    def run(T):
        kind, optimizer = getattr(T.optim.lr_scheduler, name), new_optimizer(T)
        follow(kind(optimizer, *arguments), range(6))
        return follow(kind(optimizer, *arguments, last_epoch=5), range(10))

    assert_same(run(distnn), run(torch))


@pytest.mark.parametrize("name", ["step", "cosine", "sequential", "plateau", "one cycle"])
def test_a_tensor_rate_changes_in_place(name):
    def run(T):
        optimizer = new_optimizer(T, lr=(rate := T.tensor(0.1, dtype=T.float64)))
        seen = follow(EVERY[name](T.optim.lr_scheduler, optimizer), range(20))
        assert optimizer.param_groups[0]["lr"] is rate
        return seen

    assert_same(run(distnn), run(torch), 1e-6)


def test_a_subclass_and_its_copy():
    def run(T):
        class Warmed(T.optim.lr_scheduler.CosineAnnealingLR):
            def get_lr(self):
                warm = [rate * (self.last_epoch + 1) / 4 for rate in self.base_lrs]
                return warm if self.last_epoch < 4 else super().get_lr()

        return follow(copy.deepcopy(Warmed(new_optimizer(T), 20)), range(15))

    assert_same(run(distnn), run(torch))


def test_sequences_nest():
    S, optimizer = distnn.optim.lr_scheduler, new_optimizer(distnn)
    chain = S.ChainedScheduler([S.ConstantLR(optimizer, 0.5, 1), S.ExponentialLR(optimizer, 0.1)])
    inner = S.SequentialLR(optimizer, [S.ExponentialLR(optimizer, 2), S.ExponentialLR(optimizer, 3)], [2])
    outer = S.SequentialLR(optimizer, [S.ConstantLR(optimizer, 0.1), inner, chain], [1, 5])
    assert_same([row[0] for row in follow(outer, range(7))], [0.01, 0.1, 0.2, 0.1, 0.3, 0.05, 0.01, 0.001])


def test_warns_of_the_wrong_order_and_of_get_lr():
    scheduler = distnn.optim.lr_scheduler.StepLR(new_optimizer(distnn), 3)
    with pytest.warns(UserWarning, match="before optimizer.step"):
        scheduler.step()
    with pytest.warns(UserWarning, match="get_last_lr"):
        scheduler.get_lr()


@pytest.mark.parametrize("T", [distnn, torch])
@pytest.mark.parametrize(
    ("error", "action"),
    [
        (TypeError, lambda S, o: S.StepLR("optimizer", 1)),
        (KeyError, lambda S, o: S.StepLR(o, 1, last_epoch=3)),
        (ValueError, lambda S, o: S.LambdaLR(o, [abs])),
        (ValueError, lambda S, o: S.LinearLR(o, 0)),
        (ValueError, lambda S, o: S.ConstantLR(o, 2)),
        (ValueError, lambda S, o: S.CosineAnnealingWarmRestarts(o, 2.5)),
        (ValueError, lambda S, o: S.CyclicLR(o, 0.1, 1, mode="square")),
        (ValueError, lambda S, o: S.OneCycleLR(o, 0.1, epochs=3)),
        (ValueError, lambda S, o: follow(S.OneCycleLR(o, 0.1, 5), range(6))),
        (ValueError, lambda S, o: S.ReduceLROnPlateau(o, "least")),
        (ValueError, lambda S, o: S.SequentialLR(o, [S.StepLR(o, 1)], [3])),
        (ValueError, lambda S, o: S.ChainedScheduler([S.ReduceLROnPlateau(o)])),
    ],
)
def test_errors(T, error, action):
    with pytest.raises(error):
        action(T.optim.lr_scheduler, new_optimizer(T))
