"""Indexing, assignment and scattering against PyTorch, on drawn keys and at sizes that spread over threads."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import distnn
from oracle import assert_same, on_both

BOUNDS = st.none() | st.integers(-6, 6)


@st.composite
def keyed_arrays(draw):
    """(an array with its axes in any order in memory, a key for it whose index arrays broadcast)"""
    shape = draw(st.lists(st.integers(1, 4), min_size=1, max_size=4))
    random, order = np.random.default_rng(draw(st.integers(0, 99))), draw(st.permutations(range(len(shape))))
    array = random.standard_normal([shape[axis] for axis in order]).transpose(np.argsort(order))
    key, axis = [], 0
    kinds = ["int", "slice", "new axis", "...", *draw(st.sampled_from([["indices", "list"], ["mask"]]))]
    while axis < len(shape) and (not key or draw(st.integers(0, 5))):
        kind, size = draw(st.sampled_from(kinds)), shape[axis]
        width = 1
        if kind == "int":
            key.append(draw(st.integers(-size, size - 1)))
        elif kind == "slice":
            key.append(slice(draw(BOUNDS), draw(BOUNDS), draw(st.none() | st.integers(1, 3))))
        elif kind == "indices":
            key.append(random.integers(-size, size, draw(st.sampled_from([(), (1,), (3,), (2, 1), (2, 3)]))))
        elif kind == "list":
            key.append(random.integers(-size, size, 3).tolist())
        elif kind == "new axis":
            key, width = [*key, None], 0
        else:
            kinds.remove(kind)
            width = draw(st.integers(kind == "mask", len(shape) - axis))
            key.append(random.random(shape[axis : axis + width]) < 0.5 if kind == "mask" else ...)
        axis += width
    if "..." not in kinds:  # what follows it must reach the last axis
        key += [slice(None)] * (len(shape) - axis)
    return array, tuple(key)


def _for(T, key):
    return tuple(T.tensor(part) if isinstance(part, np.ndarray | np.generic) else part for part in key)


def _with_gradients(T, result, *sources):
    upstream = T.tensor(np.random.default_rng(1).standard_normal(tuple(result.shape)))
    return result, T.autograd.grad(result, sources, upstream)


@settings(max_examples=300)
@given(keyed_arrays())
def test_reading(case):
    def read(T):
        x = T.from_numpy(case[0]).requires_grad_()
        return _with_gradients(T, x[_for(T, case[1])], x)

    on_both(read)


@settings(max_examples=300)
@given(keyed_arrays(), st.sampled_from(["number", "whole", "broadcast", "+="]))
def test_assignment(case, form):
    def assign(T):
        x, key = T.from_numpy(case[0]).requires_grad_(), _for(T, case[1])
        y, value = x.clone(), T.tensor(2.0, dtype=x.dtype, requires_grad=True)
        if form == "number":
            y[key] = 7
        elif form == "broadcast":
            y[key] = value
        elif form == "whole":  # repeated indices get equal values, since PyTorch does not say which one wins
            y[key] = x[key].detach() * value
        else:
            y[key] += value
        return _with_gradients(T, y * value, x, value)

    on_both(assign)


@pytest.mark.parametrize("shape", [(300, 517), (2, 70000), (70000, 2), (5, 130, 3, 77)])
def test_large_gathers_and_scatters(shape, threads):
    def run(T):
        random, results = np.random.default_rng(0), []
        x = T.tensor(random.standard_normal(shape))
        for dim, size in enumerate(shape):
            index, vector = (T.tensor(random.integers(size, size=count)) for count in (shape, size))
            results += [x.gather(dim, index), x.scatter_add(dim, index, x), x.scatter(dim, index, x)]
            results += [
                x.index_select(dim, vector),
                x.index_add(dim, vector, x),
                x[(slice(None),) * dim + (vector - 1,)],
            ]
        return results

    threads(1)
    alone = run(distnn)
    assert_same(alone, run(torch))
    threads(3)
    assert all(map(distnn.equal, alone, run(distnn)))


def test_a_bad_index_is_found_by_any_thread(threads):
    threads(3)
    x, index = distnn.zeros(100_000), distnn.arange(100_000)
    index[77_777] = 2**40
    for access in (lambda: x[index], lambda: x.index_add_(0, index, x + 1), lambda: x.view(1, -1)[index * 0, index]):
        with pytest.raises(IndexError, match=f"index {2**40} .* size 100000"):
            access()


def test_half_types_add_up_in_single_precision():
    index, ones = distnn.zeros(1000, dtype=distnn.int64), distnn.ones(1000, dtype=distnn.bfloat16)
    assert ones.new_zeros(1).index_add_(0, index, ones).item() == 1000
    assert ones.new_zeros(1).index_put_((index,), ones, accumulate=True).item() == 1000


def test_a_scatter_reads_its_own_target_as_it_was():
    x = distnn.tensor([2, 0, 1])
    assert x.scatter_(0, x, x * 1).tolist() == [0, 1, 2]
    assert x.index_add_(0, distnn.tensor([1, 2, 0]), x).tolist() == [2, 1, 3]


def test_a_changed_index_stops_backward():
    index = distnn.tensor([0, 1])
    picked = distnn.ones(2, 3, requires_grad=True).index_select(1, index)
    index += 1
    with pytest.raises(RuntimeError, match="inplace"):
        picked.sum().backward()


def test_out_and_in_place_forms():
    def run(T):
        x, index, out = T.arange(6.0).view(2, 3), T.tensor([[2, 0], [1, 1]]), T.empty(0)
        results = [T.gather(x, 1, index, out=out).clone(), out.clone(), T.cat([x, x], out=T.empty(4, 3))]
        results += [T.zeros(2, out=T.ones(2)), T.arange(3, out=T.empty(3)), T.index_select(x, 1, index[0], out=out)]
        results += [x.scatter_(1, index, 9) is x, x.masked_scatter_(x > 8, T.arange(5.0)) is x, x.tril_(1) is x]
        return results, x

    on_both(run)


def test_large_copies_on_several_threads(threads):
    def run(T):
        x = T.arange(40 * 77 * 131.0).view(40, 77, 131)
        joined = [T.cat([x, x[:, :5]], 1), T.cat([x[..., 1::2], x], 2), T.stack(x.unbind(), 1), T.cat([x, x])]
        return joined, x.flip(2), x.byte().flip(0, 2), x.roll((1, 9), (1, 2)), x.triu(3), T.zeros(1_000_003)

    threads(3)
    on_both(run, tolerance=1e-12)
