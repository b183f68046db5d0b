"""Random ops: PyTorch's numbers under one seed, and its place in the sequence afterwards."""

import concurrent.futures
import copy
import pickle

import pytest

import distnn
from oracle import on_both

DRAWS = {
    "rand": lambda T: [T.rand(count) for count in (0, 1, 623, 2, 1300, 100_001)],
    "rand dtypes": lambda T: [T.rand(37, dtype=dtype) for dtype in (T.float64, T.float16, T.bfloat16)],
    "randn": lambda T: [T.randn(count) for count in (1, 15, 16, 17, 48, 50, 100_001)],
    "randn dtypes": lambda T: [T.randn(n, dtype=dtype) for dtype in (T.float64, T.bfloat16) for n in (3, 32, 53)],
    "like": lambda T: [make(T.empty(5, 7).t()) for make in (T.rand_like, T.randn_like, lambda x: T.randint_like(x, 9))],
    "integers": lambda T: [
        T.randint(5, (3, 4)),
        T.randint(-(2**62), 2**62, (5,)),
        T.randint(high=2, size=(9,), dtype=T.bool),
        T.randint_like(T.empty(4), low=-3, high=3),
        T.empty(9, dtype=T.uint8).random_(),
        T.empty(9).random_(7),
        T.empty(9, dtype=T.int32).random_(2, to=9),
    ],
    "normal": lambda T: [
        T.normal(1.0, 2.0, (3, 7)),
        T.normal(T.arange(20.0), 0.5),
        T.normal(3.0, T.arange(5.0)),
        T.normal(T.ones(4, 5, requires_grad=True), T.arange(5.0)),
    ],
    "bernoulli": lambda T: [
        T.empty(9, 11).t().bernoulli_(0.3),
        T.empty(50, dtype=T.bool).bernoulli_(),
        T.empty(3, 20).bernoulli_(T.linspace(0, 1, 20)),
        T.bernoulli(T.linspace(0, 1, 50, dtype=T.float64)),
        T.bernoulli(T.tensor(0.5)),
    ],
    "others": lambda T: [
        T.empty(40).exponential_(2),
        T.empty(40).cauchy_(1, 2),
        T.empty(41).log_normal_(0, 1),
        T.empty(40, dtype=T.int64).geometric_(0.2),
    ],
    "multinomial": lambda T: [
        T.rand(4, 30).multinomial(1),
        T.multinomial(T.rand(4, 30), 7),
        T.multinomial(T.rand(3, 9), 20, replacement=True),
        T.multinomial(T.tensor([0, 3, 0, 1], dtype=T.float64), 50, True),
        T.multinomial(T.rand(30), 1, True),
    ],
}


@pytest.mark.parametrize("name", DRAWS)
def test_numbers_are_pytorchs(name):
    on_both(lambda T: (DRAWS[name](T), T.rand(3)))


def test_a_generator_has_a_sequence_of_its_own():
    def draw(T):
        own = T.Generator().manual_seed(7)
        results = [T.randn(20, generator=own), T.bernoulli(T.full((9,), 0.5), generator=own), T.rand(2)]
        return results, T.multinomial(T.ones(9), 3, generator=own), T.normal(T.zeros(3), 1.0, generator=own)

    on_both(draw)


def test_a_copied_generator_goes_on_alike():
    generator = distnn.Generator().manual_seed(3)
    distnn.randn(3, generator=generator)
    twins = [copy.deepcopy(generator), pickle.loads(pickle.dumps(generator)), generator]
    first, second, third = (distnn.randn(5, generator=twin).tolist() for twin in twins)
    assert first == second == third


def test_fork_rng_restores_the_state():
    with distnn.random.fork_rng():
        inside = distnn.rand(3)
    assert distnn.equal(inside, distnn.rand(3))


def test_threads_never_draw_the_same_numbers():
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        drawn = distnn.cat(list(pool.map(lambda _: distnn.rand(20_000, dtype=distnn.float64), range(12))))
    assert len(set(drawn.tolist())) == len(drawn)


def test_poisson_has_the_right_moments():
    counts = distnn.poisson(distnn.full((20_000,), 4.0))
    assert (counts.mean().item(), counts.var().item()) == pytest.approx((4, 4), rel=0.05)


@pytest.mark.parametrize(
    ("draw", "says"),
    [
        (lambda: distnn.bernoulli(distnn.tensor([0.5, 1.5])), "1.5"),
        (lambda: distnn.empty(2).bernoulli_(float("nan")), "nan"),
        (lambda: distnn.empty(2).exponential_(0), "lambd=0"),
        (lambda: distnn.normal(0.0, distnn.tensor([-1.0])), "-1"),
        (lambda: distnn.tensor([1.0, float("nan")]).multinomial(1), "nan"),
        (lambda: distnn.tensor([[1.0], [0.0]]).multinomial(1), "row 1"),
        (lambda: distnn.ones(2).multinomial(3), "3 samples from 2"),
        (lambda: distnn.randint(3, 3, (1,)), "from=3 >= to=3"),
        (lambda: distnn.randint(300, (1,), dtype=distnn.uint8), "uint8"),
        (lambda: distnn.rand(1, dtype=distnn.int64), "int64"),
    ],
)
def test_bad_parameters_are_named(draw, says):
    with pytest.raises(RuntimeError, match=says):
        draw()
