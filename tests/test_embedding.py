"""Lookups at threaded sizes, and sparse gradients."""

import copy
import pickle

import numpy as np
import pytest

import distnn
from distnn import nn
from distnn.nn import functional as F
from distnn.ops.row_gradient import used_rows
from oracle import on_both, to_numpy

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")


@pytest.mark.parametrize("mode", [None, "sum", "mean", "max"])
def test_large_lookups(threads, mode):
    threads(3)

    def run(T):
        T.manual_seed(0)
        layer = T.nn.EmbeddingBag(997, 37, mode=mode, padding_idx=5) if mode else T.nn.Embedding(997, 37, 5)
        result = layer(T.randint(997, (700, 23)))
        return result, T.autograd.grad(result, layer.weight, T.randn(result.shape))

    on_both(run)


@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])
def test_from_pretrained_shares_memory_and_freezes(kind):
    table = distnn.ones(4, 3)
    layer = getattr(nn, kind).from_pretrained(table, padding_idx=0)
    table += 1
    assert not layer.weight.requires_grad
    assert (layer.weight == 2).all()
    assert getattr(nn, kind).from_pretrained(table, freeze=False).weight.requires_grad


def test_max_norm_may_change_the_table_between_lookups():
    def run(T):
        T.manual_seed(0)
        layer = T.nn.EmbeddingBag(5, 4, max_norm=1.0)
        (layer(T.tensor([[0, 1]])) * layer(T.tensor([[2, 1]]))).sum().backward()
        return layer.weight, layer.weight.grad

    on_both(run)


def test_learned_factors_notice_a_changed_table():
    table, factors = distnn.ones(3, 2), distnn.ones(1, 2, requires_grad=True)
    result = F.embedding_bag(distnn.tensor([[0, 1]]), table, mode="sum", per_sample_weights=factors)
    table += 1
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        result.sum().backward()


def test_bag_scales_gradients_by_frequency():
    table = distnn.ones(4, 1, requires_grad=True)
    F.embedding_bag(distnn.tensor([[0, 0, 0, 1], [3, 3, 1, 0]]), table, None, None, 2, True, "sum").sum().backward()
    assert table.grad.flatten().tolist() == [1, 1, 0, 1]


def test_bag_has_second_derivatives():
    table, factors = (distnn.randn(shape, dtype=distnn.float64, requires_grad=True) for shape in [(4, 3), (2, 3)])
    indices = distnn.tensor([[0, 1, 1], [3, 2, 0]])
    assert distnn.autograd.gradgradcheck(
        lambda table, factors: F.embedding_bag(indices, table, mode="sum", per_sample_weights=factors, padding_idx=2),
        (table, factors),
    )


def test_falling_offsets_are_refused():
    with pytest.raises(RuntimeError, match="rise"):
        F.embedding_bag(distnn.arange(4), distnn.ones(4, 2), distnn.tensor([0, 3, 1]))


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])
@pytest.mark.parametrize(
    ("optimizer", "options"),
    [("SparseAdam", {}), ("SparseAdam", {"maximize": True}), ("SGD", {}), ("SGD", {"momentum": 0.9}), ("Adagrad", {})],
)
def test_sparse_training_matches_pytorch(optimizer, options, kind, set_to_none):
    """Several lookups a pass and passes a step. Some rows are used but get a gradient of zero."""

    def run(T):
        T.manual_seed(0)
        layer = getattr(T.nn, kind)(30, 5, padding_idx=3, sparse=True)
        stepper = getattr(T.optim, optimizer)(layer.parameters(), lr=0.1, **options)
        for _ in range(6):
            stepper.zero_grad(set_to_none)
            for _ in range(2):
                first, second, idle = (layer(T.randint(30, (2, 2))) for _ in range(3))
                ((first * second).sum() + 0 * idle.sum()).backward()
            T.autograd.grad(layer(T.randint(30, (2, 2))).sum(), layer.weight)
            stepper.step()
        return layer.weight, stepper.state[layer.weight] if optimizer == "SparseAdam" else None

    on_both(run)


def looked_up(layer, *rows):
    layer(distnn.tensor(rows)).sum().backward()
    return layer.weight.grad


def replace_data(grad):
    grad.data = distnn.zeros(6, 2).index_fill(0, distnn.tensor([4]), 1)


@pytest.mark.parametrize(
    ("change", "rows"),
    [
        (lambda grad: grad.mul_(0.5), [1, 2]),
        (lambda grad: grad.data.zero_(), []),
        (lambda grad: grad[4].add_(1), [1, 2, 4]),
        (lambda grad: grad.numpy().__setitem__(4, 1), [1, 2, 4]),
        (replace_data, [4]),
    ],
)
def test_marks_never_go_stale(change, rows):
    layer = nn.Embedding(6, 2, sparse=True)
    change(looked_up(layer, 1, 2))
    assert used_rows(layer.weight.grad).tolist() == rows
    assert used_rows(looked_up(layer, 0)).tolist() == [0, *rows]
    layer.zero_grad()
    assert looked_up(layer, 5).sum(1).tolist() == [0, 0, 0, 0, 0, 2]


@pytest.mark.parametrize("dense_first", [True, False])
def test_tied_table_gets_its_dense_gradient_too(dense_first):
    layer = nn.Embedding(6, 2, sparse=True)
    terms = [lambda: layer.weight[3:5].sum(), lambda: layer(distnn.tensor([1])).sum()]
    sum(term() for term in terms[:: 1 if dense_first else -1]).backward()
    before = to_numpy(layer.weight)
    distnn.optim.SparseAdam(layer.parameters()).step()
    assert np.flatnonzero((to_numpy(layer.weight) != before).any(1)).tolist() == [1, 3, 4]


@pytest.mark.parametrize(
    "keep",
    [lambda grad: grad, lambda grad: grad.detach(), copy.deepcopy, lambda grad: pickle.loads(pickle.dumps(grad))],
)
def test_a_gradient_that_is_kept_is_not_reused(keep):
    layer = nn.Embedding(3, 1, sparse=True)
    kept = keep(looked_up(layer, 1))
    layer.zero_grad()
    looked_up(layer, 2)
    assert kept.flatten().tolist() == [0, 1, 0]


def test_sparse_gradients_reuse_memory():
    layer = nn.Embedding(3, 1, sparse=True)
    array = looked_up(layer, 1)._array
    layer.zero_grad()
    assert looked_up(layer, 2)._array is array
    assert layer.weight.grad.to_dense().flatten().tolist() == [0, 0, 1]
