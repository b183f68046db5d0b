import numpy as np
import pytest
import torch

import distnn
from oracle import dtype_name, on_both, to_numpy

DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64".split()


def test_type_promotion():
    def run(T):
        operands = [T.ones(shape, dtype=getattr(T, name)) for name in DTYPES for shape in [(2,), ()]]
        return [dtype_name(T.where(T.tensor(False), a, b)) for a in operands for b in (*operands, True, 1, 1.0)]

    on_both(run)


@pytest.mark.parametrize(
    "make",
    [
        lambda T: T.tensor(1.5),
        lambda T: T.tensor([1.0, -20.0, float("nan"), float("inf")]),
        lambda T: T.tensor([1e-5, 0.5]),
        lambda T: T.tensor([1.0, 5000.0]),
        lambda T: T.zeros(2, 2, 2),
        lambda T: T.arange(60).view(2, 30),
        lambda T: T.arange(3000).view(10, 10, 30) / 7,
        lambda T: T.arange(3000.0),
        lambda T: T.rand(7, dtype=T.float64, requires_grad=True),
        lambda T: T.rand(2, 8, requires_grad=True) + 1,
        lambda T: T.tensor([[True, False]]),
        lambda T: T.ones(2, dtype=T.bfloat16),
        lambda T: T.empty(0, 3, dtype=T.int64),
        lambda T: T.nn.Parameter(T.ones(2)),
        lambda T: T.ones(2, 3).shape[1:],
        lambda T: f"{T.tensor(2.345):.2f} {T.tensor(3)}",
    ],
)
def test_printing(make):
    assert str(make(distnn)) == str(make(torch)).replace("torch.", "distnn.")


@pytest.mark.parametrize("seed", [0, 1234, 2**40 + 5])
def test_seeded_numbers_are_pytorchs(seed):
    def draws(T):
        T.manual_seed(seed)
        exact = [T.rand(700), T.rand(5, dtype=T.float64), T.empty(3, 40).t().uniform_(-0.3, 0.7), T.randperm(50)]
        exact += [T.randint(-3, 9, (20,)), T.randint(2**40, (3,)), T.empty(2, dtype=T.int64).random_()]
        exact += [*T.nn.Linear(7, 9).parameters(), *T.nn.Conv2d(3, 4, 5).parameters()]
        return exact, [T.randn(3), T.randn(4), T.randn(100), T.randn(32, dtype=T.float64), T.empty(20).normal_(1, 2)]

    for ours, theirs in zip(draws(distnn)[0], draws(torch)[0]):
        np.testing.assert_array_equal(to_numpy(ours), to_numpy(theirs))
    on_both(lambda T: draws(T)[1])


def test_generator_state_round_trips():
    distnn.randn(3)
    state = distnn.get_rng_state()
    first = [distnn.randn(3).tolist(), distnn.nn.functional.dropout(distnn.ones(64)).tolist()]
    distnn.set_rng_state(state)
    assert first == [distnn.randn(3).tolist(), distnn.nn.functional.dropout(distnn.ones(64)).tolist()]


def test_memory_is_shared_with_numpy_and_views():
    array = np.zeros((2, 3), np.float32)
    tensor = distnn.from_numpy(array)
    tensor.t()[1] += 1
    tensor.view(-1).numpy()[0] = 5
    tensor.data[1, 2] = 7
    assert array.tolist() == [[5, 1, 0], [0, 1, 7]]


def test_a_read_only_array_is_never_written():
    tensor = distnn.from_numpy(np.frombuffer(bytes(8), np.float32))
    with pytest.raises(RuntimeError, match="read-only"):
        tensor.add_(1)


def test_overlapping_operands_read_old_values():
    x = distnn.arange(100.0)
    x[1:] += x[:-1]
    assert x.tolist() == [0, *range(1, 198, 2)]


def test_strides():
    on_both(
        lambda T: [
            x.stride()
            for base in [T.ones(2, 3, 4)]
            for x in (base, base.mT + 1, base[:, 1], base[:, None], base[:1].expand(5, 3, 4))
        ]
    )


def test_a_private_layout_never_shows():
    def result():
        distnn.manual_seed(0)
        return distnn.nn.Conv2d(2, 5, 1)(distnn.rand(2, 2, 3, 4)).relu()

    private, exposed = result(), result()
    exposed.view(-1)
    assert private._private and not exposed._private
    assert private.is_contiguous() and private.stride() == (60, 12, 4, 1)
    masks = []
    for x in (private, exposed):
        distnn.manual_seed(0)
        masks.append(distnn.nn.functional.dropout(x).tolist())
    assert masks[0] == masks[1]
    assert private.detach().numpy().flags.c_contiguous


def test_dropout(threads):
    x = distnn.ones(400_000, requires_grad=True)
    results = []
    for count in (1, 3):
        threads(count)
        distnn.manual_seed(0)
        results.append(distnn.nn.functional.dropout(x, 0.25))
    kept, again = results[0].detach().numpy() != 0, distnn.nn.functional.dropout(x, 0.25).detach().numpy() != 0
    assert distnn.equal(*results)
    assert results[0].max().item() == pytest.approx(4 / 3)
    assert kept.mean() == pytest.approx(0.75, abs=0.003)
    for other in (again, np.roll(kept, 1), np.roll(kept, 16), np.roll(again, 1)):
        assert abs(np.corrcoef(kept, other)[0, 1]) < 0.006
    results[0].sum().backward()
    assert distnn.equal(x.grad, results[0])
