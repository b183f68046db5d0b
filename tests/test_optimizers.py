"""Optimizers follow PyTorch's over many steps, and keep its state_dict format."""

import copy
import inspect
import pickle

import numpy as np
import pytest
import torch

import distnn
from distnn.core.placement import SHARDS, Split

SHAPES = [(7, 5), (33,), (2, 3, 4), (), (0, 3)]
DECAY = {"weight_decay": 0.1}
CASES = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "maximize": True}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, **DECAY}),
    ("ASGD", {"t0": 5, "lambd": 0.1, **DECAY}),
    ("Adam", {}),
    ("Adam", {"amsgrad": True, "betas": (0.5, 0.8), "maximize": True, **DECAY}),
    ("AdamW", {"eps": 0.01}),
    ("Adamax", DECAY),
    ("NAdam", {"momentum_decay": 0.1, "decoupled_weight_decay": True, **DECAY}),
    ("RAdam", {"betas": (0.8, 0.9), **DECAY}),
    ("RMSprop", {}),
    ("RMSprop", {"centered": True, "momentum": 0.5, **DECAY}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.2}),
    ("Adadelta", {"rho": 0.8}),
    ("Rprop", {"step_sizes": (0.003, 0.02)}),
]
NAMES = sorted({name for name, _ in CASES} | {"LBFGS", "Adafactor", "Muon"})


def parameters(T, shapes=SHAPES, dtype="float32"):
    rng = np.random.default_rng(0)
    return [T.nn.Parameter(T.tensor(rng.standard_normal(shape), dtype=getattr(T, dtype))) for shape in shapes]


def build(T, name, options, params):
    return getattr(T.optim, name)([{"params": params[:1], "lr": 0.05}, {"params": params[1:]}], **options)


def train(T, optimizer, steps):
    """Rates are edited on the way, and the parameters sit out steps at different times."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for step in steps:
        rng = np.random.default_rng(step)
        for number, param in enumerate(params):
            grad = T.tensor(rng.standard_normal(tuple(param.shape)), dtype=param.dtype)
            param.grad = None if step % 7 == number - 1 else grad
        optimizer.step()
        optimizer.param_groups[-1]["lr"] *= 0.97
    return params


def converted(value, T):
    if isinstance(value, torch.Tensor | distnn.Tensor):
        return T.tensor(value.detach().numpy())
    if isinstance(value, dict):
        return {key: converted(item, T) for key, item in value.items()}
    return [converted(item, T) for item in value] if isinstance(value, list) else value


def assert_same(ours, theirs, tolerance=2e-5):
    torch.testing.assert_close(converted(ours, torch), converted(theirs, torch), rtol=tolerance, atol=tolerance / 10)


@pytest.mark.parametrize(("name", "options"), CASES)
def test_follows_pytorch(name, options):
    ours, theirs = (build(T, name, options, parameters(T)) for T in (distnn, torch))
    assert_same(ours.state_dict()["state"], theirs.state_dict()["state"])
    assert_same(train(distnn, ours, range(40)), train(torch, theirs, range(40)))
    assert_same(ours.state_dict()["state"], theirs.state_dict()["state"])
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]
    assert repr(ours) == repr(theirs)


@pytest.mark.parametrize(("source", "target"), [(torch, distnn), (distnn, torch)])
@pytest.mark.parametrize(("name", "options"), CASES)
def test_resumes_from_the_other_framework(name, options, source, target):
    first = build(source, name, options, parameters(source))
    params = converted(train(source, first, range(9)), target)
    second = build(target, name, {}, params)
    second.load_state_dict(converted(first.state_dict(), target))
    assert_same(train(target, second, range(9, 20)), train(source, first, range(9, 20)))


@pytest.mark.parametrize("name", NAMES)
def test_signature(name):
    def described(T):
        return [(p.name, p.kind, p.default) for p in inspect.signature(getattr(T.optim, name)).parameters.values()]

    assert described(distnn) == described(torch)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_copies_continue_exactly_and_share_nothing(dtype):
    optimizer = build(distnn, "NAdam", {}, parameters(distnn, dtype=dtype))
    loaded = build(distnn, "NAdam", {}, copy.deepcopy(train(distnn, optimizer, range(5))))
    loaded.load_state_dict(optimizer.state_dict())
    copies = [loaded, copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))]
    expected = train(distnn, optimizer, range(5, 10))
    for other in copies:
        assert all(map(distnn.equal, train(distnn, other, range(5, 10)), expected))


@pytest.mark.parametrize(
    ("name", "options", "shapes", "tolerance"),
    [
        ("Adafactor", {}, SHAPES[:-1], 1e-4),
        ("Adafactor", {"lr": 0.5, "eps": (0.5, 2), "d": 1.1, "maximize": True, **DECAY}, SHAPES[:-1], 1e-4),
        # Muon works in bfloat16.
        ("Muon", {}, [(9, 40), (30, 5)], 2e-2),
        ("Muon", {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 3}, [(9, 40), (30, 5)], 2e-2),
    ],
)
def test_matrix_wise_optimizers_move_alike_and_resume(name, options, shapes, tolerance):
    starts = parameters(torch, shapes)
    ours, theirs = (build(T, name, options, parameters(T, shapes)) for T in (distnn, torch))
    for steps in (range(6), range(6, 12)):
        for start, our, their in zip(starts, converted(train(distnn, ours, steps), torch), train(torch, theirs, steps)):
            assert (our - their).norm() <= tolerance * (their - start).norm()
        assert_same(ours.state_dict()["state"], theirs.state_dict()["state"])
        ours.load_state_dict(converted(theirs.state_dict(), distnn))


@pytest.mark.parametrize("name", ["Adafactor", "Muon", "LBFGS"])
def test_a_split_parameter_is_refused_where_the_update_is_not_elementwise(name):
    (param,) = parameters(distnn, [(2, 2)])
    param.placement = (Split(SHARDS, None, None, dim=0),)
    with pytest.raises(RuntimeError, match="over ranks"):
        getattr(distnn.optim, name)([param]).step(lambda: 0)


def test_foreach_ops():
    def run(T):
        xs = [param.detach() for param in parameters(T)]
        ys = T._foreach_mul(xs, [1, 2, 3, 4, 5])
        T._foreach_addcmul_(xs, ys, ys, 0.5)
        T._foreach_add_(xs, ys, alpha=2)
        T._foreach_maximum_(ys, xs)
        T._foreach_lerp_(xs, ys, 0.25)
        return [*xs, *ys, *T._foreach_norm(xs)]

    assert_same(run(distnn), run(torch))


def test_large_strided_and_mixed_parameters():
    def run(T):
        large, base, wide = parameters(T, [(301, 517), (40, 30)]) + parameters(T, [(9,)], "float64")
        params = [large, T.nn.Parameter(base.detach().t()[::2]), wide]
        optimizer = T.optim.Adam(params, lr=0.1)
        train(T, optimizer, range(3))
        large.grad = T.arange(517.0).expand(301, 517)
        optimizer.step()
        return [*params, base]

    assert_same(run(distnn), run(torch))


def test_a_parameter_listed_twice_steps_twice():
    def run(T):
        with pytest.warns(UserWarning, match="duplicate"):
            optimizer = T.optim.Adam(parameters(T, [(100_000,)]) * 2, lr=0.1)
        return train(T, optimizer, range(4))

    assert_same(run(distnn), run(torch))


@pytest.mark.parametrize(("name", "options"), [("SGD", {}), ("SGD", {"momentum": 0.9}), ("Adagrad", {})])
def test_sparse_lookups(name, options):
    def run(T):
        table, scale = parameters(T, [(9, 4), (4,)])
        optimizer = getattr(T.optim, name)([table, scale], lr=0.1, **options)
        for rows in ([1, 1, 7], [0, 7], [3]):
            optimizer.zero_grad()
            (T.nn.functional.embedding(T.tensor(rows), table, sparse=T is distnn) * scale).sum().backward()
            optimizer.step()
        return [table, scale]

    assert_same(run(distnn), run(torch))


def test_settings_as_tensors_and_numpy_numbers():
    def run(T):
        return train(T, T.optim.Adam(parameters(T), lr=T.tensor(0.1), eps=np.float32(0.01)), range(5))

    assert_same(run(distnn), run(torch))


def test_a_step_invalidates_a_graph_that_saved_the_parameter():
    (param,) = parameters(distnn, [(3,)])
    loss = (param * param).sum()
    train(distnn, distnn.optim.SGD([param]), [0])
    with pytest.raises(RuntimeError, match=r"in-?place"):
        loss.backward()


def test_a_read_only_parameter_is_refused():
    values = np.ones(3, np.float32)
    values.flags.writeable = False
    with pytest.raises(RuntimeError, match="read-only"):
        train(distnn, distnn.optim.SGD([distnn.from_numpy(values)]), [0])


@pytest.mark.parametrize(("name", "options"), [("SGD", DECAY), ("Adam", DECAY), ("RMSprop", {})])
def test_differentiable(name, options):
    def run(T):
        start, grad = parameters(T, [(5,), (5,)], "float64")
        param = start.clone()
        optimizer = getattr(T.optim, name)([param], lr=0.1, differentiable=True, **options)
        for scale in (1, -3):
            param.grad = grad * scale + 1
            optimizer.step()
        return [param, *T.autograd.grad((param**2).sum(), [start, grad])]

    assert_same(run(distnn), run(torch))


def test_wrong_state_is_refused_and_changes_nothing():
    source = distnn.optim.Adam(parameters(distnn, [(2, 3)]), lr=0.5)
    train(distnn, source, [0])
    for name, shapes, message in [
        ("Adam", [(3, 2)], r"'exp_avg' of parameter 0 has shape \[2, 3\], but the parameter needs shape \[3, 2\]"),
        ("Adam", [(2, 3), (1,)], r"sizes \[1\], but the optimizer's have \[2\]"),
        ("RMSprop", [(2, 3)], "RMSprop needs 'square_avg'"),
    ]:
        target = getattr(distnn.optim, name)(parameters(distnn, shapes), lr=0.25)
        with pytest.raises(ValueError, match=message):
            target.load_state_dict(source.state_dict())
        assert not target.state and target.param_groups[0]["lr"] == 0.25


def test_state_from_an_older_pytorch():
    def run(T):
        optimizer = T.optim.AdamW(parameters(T, [(3,)]))
        group = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-8, "weight_decay": 0.1, "params": [140_001]}
        state = {"step": 4, "exp_avg": T.ones(3).double(), "exp_avg_sq": T.ones(3)}
        optimizer.load_state_dict({"state": {140_001: state}, "param_groups": [group]})
        return train(T, optimizer, range(3))

    assert_same(run(distnn), run(torch))


def test_named_parameters():
    def run(T):
        optimizer = T.optim.SGD(T.nn.Linear(2, 2).named_parameters())
        optimizer.add_param_group({"params": [("extra", T.ones(1))], "momentum": 0.5})
        with pytest.raises(ValueError):
            optimizer.add_param_group({"params": T.ones(1)})
        return optimizer.state_dict()

    assert run(distnn) == run(torch)


def test_hooks_and_a_subclass():
    def run(T):
        class Lion(T.optim.Optimizer):
            def __init__(self, params):
                super().__init__(params, {"lr": 0.1})

            @T.no_grad()
            def step(self, closure=None):
                for group in self.param_groups:
                    for p in (p for p in group["params"] if p.grad is not None):
                        mean = self.state[p].setdefault("mean", T.zeros_like(p))
                        p.add_(mean.mul(0.9).add(p.grad, alpha=0.1).sign(), alpha=-group["lr"])
                        mean.lerp_(p.grad, 0.01)
                return closure

        optimizer, calls = Lion(parameters(T)), []
        optimizer.register_step_pre_hook(lambda _, args, kwargs: (args, {"closure": "replaced"}))
        optimizer.register_state_dict_pre_hook(lambda _: calls.append("second"))
        optimizer.register_state_dict_pre_hook(lambda _: calls.append("first"), prepend=True)
        optimizer.register_state_dict_post_hook(lambda _, state: state | {"note": 1})
        optimizer.register_load_state_dict_pre_hook(lambda _, state: calls.append(state["note"]))
        optimizer.register_load_state_dict_post_hook(lambda _: calls.append("loaded"))
        with optimizer.register_step_post_hook(lambda *_: calls.append("stepped")):
            calls.append(optimizer.step())
        train(T, optimizer, range(3))
        optimizer.load_state_dict(optimizer.state_dict())
        return calls, train(T, optimizer, range(3))

    ours, theirs = run(distnn), run(torch)
    assert ours[0] == theirs[0]
    assert_same(ours[1], theirs[1])


def test_hooks_run_once_through_super():
    class Wrapped(distnn.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    calls = []
    with distnn.optim.optimizer.register_optimizer_step_pre_hook(lambda *_: calls.append("before")):
        assert Wrapped(parameters(distnn)).step(lambda: 3) == 3
    assert calls == ["before"]


@pytest.mark.parametrize("T", [distnn, torch])
@pytest.mark.parametrize(
    ("error", "action"),
    [
        (ValueError, lambda T, p: T.optim.SGD([])),
        (TypeError, lambda T, p: T.optim.SGD(p)),
        (TypeError, lambda T, p: T.optim.SGD([{"params": {p}}])),
        (TypeError, lambda T, p: T.optim.SGD([p, 1.0])),
        (ValueError, lambda T, p: T.optim.SGD([p * 2])),
        (ValueError, lambda T, p: T.optim.SGD([{"params": p}, {"params": p}])),
        (ValueError, lambda T, p: T.optim.SGD([p], lr=-1)),
        (ValueError, lambda T, p: T.optim.SGD([p], lr=T.ones(2))),
        (ValueError, lambda T, p: T.optim.SGD([p], nesterov=True)),
        (ValueError, lambda T, p: T.optim.NAdam([p], betas=(0.9, 1.0))),
        (ValueError, lambda T, p: T.optim.Adadelta([p], rho=2)),
        (ValueError, lambda T, p: T.optim.RMSprop([p], eps=float("nan"))),
        (ValueError, lambda T, p: T.optim.LBFGS([{"params": p}, {"params": T.ones(1)}])),
    ],
)
def test_errors(T, error, action):
    with pytest.raises(error):
        action(T, parameters(T)[0])


def minimise(T, optimizer, params, steps):
    """A rippled Rosenbrock function. Returns every loss seen, and the parameters."""
    x, y, _unused = params
    losses = []

    def closure():
        optimizer.zero_grad()
        loss = ((1 - x) ** 2 + 20 * (y - x * x) ** 2 + (3 * x).sin()).sum()
        loss.backward()
        losses.append(loss.item())
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return [losses, params]


@pytest.mark.parametrize(
    "options",
    [
        {"lr": 0.1, "max_iter": 5},
        {"lr": 0.1, "history_size": 2, "max_iter": 9, "max_eval": 4},
        {"line_search_fn": "strong_wolfe"},
        {"line_search_fn": "strong_wolfe", "lr": 0.001, "max_iter": 3},
        {"line_search_fn": "strong_wolfe", "lr": 300, "max_iter": 4, "max_eval": 20, "history_size": 3},
    ],
)
def test_lbfgs_visits_the_same_points_and_resumes(options):
    params = {T: parameters(T, [(2, 2), (2, 2), (3,)], "float64") for T in (distnn, torch)}
    ours, theirs = (T.optim.LBFGS(params[T], **options) for T in (distnn, torch))
    assert_same(minimise(distnn, ours, params[distnn], 2), minimise(torch, theirs, params[torch], 2), 1e-6)
    ours.load_state_dict(converted(theirs.state_dict(), distnn))
    assert_same(minimise(distnn, ours, params[distnn], 2), minimise(torch, theirs, params[torch], 2), 1e-6)


@pytest.mark.parametrize("size", [5003, 140_000])  # within the fused kernel's range, and beyond it
def test_lbfgs_on_long_vectors(size):
    def run(T):
        (x,) = parameters(T, [(size,)], "float64")
        scales = T.linspace(1, 9, size, dtype=T.float64)

        def closure():
            x.grad = x.detach() * scales
            return x.grad.dot(x.detach()) / 2

        T.optim.LBFGS([x], max_iter=6, history_size=3).step(closure)
        return x

    assert_same(run(distnn), run(torch), 1e-8)
