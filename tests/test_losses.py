"""Loss modules, and what the table in cases/losses.py cannot see."""

import inspect

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import distnn
from distnn.nn import functional as F
from distnn.nn.modules import distance, loss
from oracle import assert_same, on_both


def noise(T, *shape, seed=0, dtype="float32"):
    return T.tensor(np.random.default_rng(seed).standard_normal(shape).astype(dtype), requires_grad=True)


def labels(T, high, *shape):
    return T.tensor(np.random.default_rng(9).integers(high, size=shape))


def arguments_for(T, name):
    x, y, z = (noise(T, 6, 5, seed=seed) for seed in range(3))
    chances, signs = z.detach().sigmoid(), z.detach().sign()
    return {
        "BCELoss": (x.sigmoid(), chances),
        "CosineEmbeddingLoss": (x, y, signs[:, 0]),
        "CrossEntropyLoss": (x, labels(T, 5, 6)),
        "CTCLoss": (x.log_softmax(1), T.tensor([1, 3]), T.tensor(6), T.tensor(2)),
        "GaussianNLLLoss": (x, y, chances),
        "HingeEmbeddingLoss": (x, signs),
        "MarginRankingLoss": (x, y, signs),
        "MultiLabelMarginLoss": (x, labels(T, 6, 6, 5) - 1),
        "MultiMarginLoss": (x, labels(T, 5, 6)),
        "NLLLoss": (x, labels(T, 5, 6)),
        "PoissonNLLLoss": (x.exp(), 3 * chances),
        "TripletMarginLoss": (x, y, z),
        "TripletMarginWithDistanceLoss": (x, y, z),
    }.get(name, (x, chances))


def unusual_options(T):
    """A value other than the default for each option that a module may have."""
    weight = noise(T, 5).detach().exp()
    numbers = {
        "beta": 0.3,
        "delta": 0.3,
        "eps": 0.4,
        "margin": 0.3,
        "label_smoothing": 0.3,
        "p": 2,
        "blank": 2,
        "ignore_index": 2,
        "dim": 0,
    }
    flags = {"log_input": False, "full": True, "log_target": True, "swap": True, "keepdim": True, "zero_infinity": True}
    return {"weight": weight, "pos_weight": 1 / weight, "reduction": "sum", **numbers, **flags}


@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize("name", loss.__all__ + distance.__all__)
@pytest.mark.parametrize("unusual", [False, True])
def test_modules_pass_their_options_on(name, unusual):
    def run(T):
        kind = getattr(T.nn, name)
        defaults = {key: option.default for key, option in inspect.signature(kind).parameters.items()}
        module = kind(**{key: value for key, value in unusual_options(T).items() if unusual and key in defaults})
        return defaults, repr(module), dict(module.state_dict()), module(*arguments_for(T, name))

    on_both(run)


@pytest.mark.filterwarnings("ignore:size_average")
@pytest.mark.parametrize("flags", [(False, None), (None, False), (True, True), (0, 1)])
def test_the_old_flags_choose_the_reduction(flags):
    on_both(lambda T: T.nn.MSELoss(*flags).reduction)


@pytest.mark.parametrize("name", ["CrossEntropyLoss", "NLLLoss", "MSELoss", "BCEWithLogitsLoss"])
def test_autocast_computes_losses_in_float32(name):
    def run(T):
        input, target = arguments_for(T, name)
        with T.amp.autocast("cpu"):
            return getattr(T.nn, name)()(input.bfloat16(), target)

    on_both(run)


def test_broadcasting_warns_at_the_caller():
    with pytest.warns(UserWarning, match=r"\[3\].*\[3, 1\]") as caught:
        F.mse_loss(distnn.ones(3, 1), distnn.ones(3))
    assert caught[0].filename == __file__


def with_gradient(result, input):
    upstream = noise(torch if isinstance(input, torch.Tensor) else distnn, *result.shape, seed=5)
    result.backward(upstream.detach().to(result.dtype))
    return result, input.grad


@pytest.mark.parametrize(
    ("shape", "function"),
    [
        ((300, 700), lambda T, x: T.nn.functional.mse_loss(x, x.detach().sin(), reduction="sum")),
        ((300, 700), lambda T, x: T.nn.functional.cosine_similarity(x, x.detach().sin() + 1)),
        ((300, 700), lambda T, x: T.nn.functional.pairwise_distance(x, x.detach().sin())),
        ((9, 5, 3001), lambda T, x: T.nn.functional.cross_entropy(x, labels(T, 5, 9, 3001), reduction="none")),
        ((9, 11, 3001), lambda T, x: T.nn.functional.nll_loss(x, labels(T, 11, 9, 3001), reduction="none")),
    ],
)
def test_large_losses_match_on_any_number_of_threads(threads, shape, function):
    def run(T):
        input = noise(T, *shape)
        return with_gradient(function(T, input), input)

    threads(1)
    serial = run(distnn)
    assert_same(serial, run(torch))
    threads(3)
    assert all(map(distnn.equal, run(distnn), serial))


@pytest.mark.parametrize("shape", [(2, 3), (2, 40), (200, 3)])
def test_cross_entropy_lets_nan_through_and_finds_wrong_labels(shape):
    logits, targets = distnn.zeros(shape), distnn.zeros(shape[0], dtype=distnn.int64)
    logits[1, 1] = float("nan")
    assert F.cross_entropy(logits, targets, reduction="none").isnan().nonzero().tolist() == [[1]]
    targets[-1] = 1 << 40
    for function in (F.cross_entropy, F.nll_loss):
        with pytest.raises(IndexError, match=str(1 << 40)):
            function(logits, targets)


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 25)), min_size=1, max_size=5), st.integers(2, 20))
def test_ctc_matches_for_any_lengths(lengths, classes):
    def run(T):
        logits, targets = noise(T, len(lengths), 60, classes, dtype="float64"), labels(T, classes - 1, len(lengths), 25)
        log_probs = logits.log_softmax(2).transpose(0, 1)
        return with_gradient(T.nn.functional.ctc_loss(log_probs, targets + 1, *zip(*lengths), 0, "none", True), logits)

    on_both(run)


def test_ctc_refuses_wrong_labels_and_second_derivatives():
    logits = noise(distnn, 5, 1, 3)
    with pytest.raises(RuntimeError, match="target 3 is out of range"):
        F.ctc_loss(logits.log_softmax(2), distnn.tensor([[1, 3]]), [5], [2])
    padded_with_junk = F.ctc_loss(logits.log_softmax(2), distnn.tensor([[1, -7]]), [5], [1])
    (gradient,) = distnn.autograd.grad(padded_with_junk, logits, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        gradient.square().sum().backward()
