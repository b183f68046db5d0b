"""Reductions, scans and sorts at sizes that reach every path of their kernels, and the habits of scripts."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import distnn
from distnn_kernels import cpu
from oracle import Case, assert_same, check, floats, on_both

ALONG_AN_AXIS = {
    "var_mean": lambda T, x, dim: T.var_mean(x, dim),
    "std": lambda T, x, dim: x.std(dim, keepdim=True),
    "norm": lambda T, x, dim: (x.norm(dim=dim), x.norm(1, dim), x.detach().norm(math.inf, dim)),
    "logsumexp": lambda T, x, dim: x.logsumexp(dim),
    "extremes": lambda T, x, dim: (x.max(dim), x.min(dim, True), x.argmin(dim), x.amax(dim), x.mean(dim)),
    "cumsum": lambda T, x, dim: x.cumsum(dim),
    "cumprod": lambda T, x, dim: (1 + x / 1024).cumprod(dim),
    "cummax": lambda T, x, dim: (x.cummax(dim), x.cummin(dim)),
    "sort": lambda T, x, dim: x.sort(dim=dim, descending=True, stable=True),
    "topk": lambda T, x, dim: (x.topk(2, dim), x.topk(x.shape[dim] // 4, dim, False), x.median(dim)),
}


@pytest.fixture
def unfused(monkeypatch):
    """The compositions, which are what a device without these kernels runs."""
    monkeypatch.setattr(cpu, "FUSED", {})


def along_every_axis(name, *shape):
    def function(T, x):
        return [ALONG_AN_AXIS[name](T, x, dim) for dim in range(x.ndim)]

    return Case(name, function, floats(*shape), second=False)


@pytest.mark.parametrize("name", ALONG_AN_AXIS)
def test_long_axes(name):
    check(along_every_axis(name, 2, 33_001), "float64")
    check(along_every_axis(name, 131, 3, 190), "float64")
    check(along_every_axis(name, 50, 4), "float32")


@pytest.mark.parametrize("name", ALONG_AN_AXIS)
def test_compositions(name, unfused):
    check(along_every_axis(name, 5, 4, 37), "private")


def test_search_and_distance_compositions(unfused):
    def search(T, edges, x):
        return [T.searchsorted(edges.sort().values, x, right=right) for right in (False, True)], T.cdist(
            edges, edges + 1, 1
        )

    check(Case("search", search, floats(3, 21), floats(3, 40)), "float32")


@pytest.mark.parametrize("dims", [(0, 2, 3), (1, 3), (0, 1), (2, 3), None])
@pytest.mark.parametrize("form", ["float32", "private", "strided"])
def test_several_axes(dims, form):
    def function(T, x):
        return T.std_mean(x, dims), x.norm(2, dims), x.logsumexp(dims or (0, 1, 2, 3))

    check(Case("several axes", function, floats(9, 37, 11, 13)), form)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.sampled_from(["float32", "float64", "int64", "float16"]),
    st.integers(1, 200) | st.integers(1, 6000),
    st.sampled_from([3, 100, 10**9]),
    st.booleans(),
    st.data(),
)
def test_order_with_ties_and_special_values(dtype, length, kinds, descending, data):
    random = np.random.default_rng(length)
    with np.errstate(over="ignore"):
        values = random.integers(-kinds, kinds, (2, length)).astype(dtype)
    if dtype.startswith("float"):
        values[0, random.integers(length, size=6)] = [math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0]
    if data.draw(st.booleans(), label="already sorted"):
        values.sort()
    ours, theirs, k = distnn.from_numpy(values), torch.from_numpy(values), data.draw(st.integers(0, length), label="k")
    expected = theirs.sort(descending=descending, stable=True)
    assert_same(ours.sort(descending=descending), expected)
    assert_same(ours.topk(k, largest=descending), [part[:, :k] for part in expected])
    assert_same(
        [(x.max(1), x.min(1), x.argmax()) for x in (ours, ours.t().contiguous().t())],
        [(theirs.max(1), theirs.min(1), theirs.argmax())] * 2,
    )


def test_the_least_integer_can_be_the_largest():
    on_both(lambda T: [T.full((3, 20), -(2**63)).max(dim) for dim in (0, 1)])


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(st.text("abcd", max_size=3), min_size=1, max_size=4), st.data())
def test_einsum(terms, data):
    labels = sorted(set("".join(terms)))
    sizes = {label: data.draw(st.integers(1, 3), label) for label in labels}
    output = data.draw(st.permutations(labels))[: data.draw(st.integers(0, len(labels)))]
    equation = f"{','.join(terms)}->{''.join(output)}"
    specs = [floats(*[sizes[label] for label in term]) for term in terms]
    check(Case(equation, lambda T, *operands: T.einsum(equation, *operands), *specs, second=False), "float64")


def test_out_takes_several_results_and_linalg():
    def run(T):
        x, values, indices, size = T.arange(6.0).view(2, 3), T.empty(0), T.empty(0, dtype=T.int64), T.empty(())
        T.topk(x, 2, out=(values, indices))
        T.linalg.vector_norm(x, out=size)
        return values, indices, size, T.linalg.norm(x, axis=1, keepdims=True)

    on_both(run)


def test_results_may_change_in_place_before_backward():
    def run(T):
        x = T.tensor([[1.0, 5.0, 2.0], [7.0, 3.0, 4.0]], requires_grad=True)
        gates, (variance, mean) = x.topk(2).values, T.var_mean(x, 1)
        gates /= gates.detach().sum(1, keepdim=True)
        (gates.sum() + variance.add_(1).sum() + mean.mul_(3).sum() + x.cumsum(1).mul_(2).sum()).backward()
        return x.grad

    on_both(run)


def test_results_along_a_leading_axis_can_be_viewed():
    on_both(lambda T: [part.view(-1) for part in T.arange(24.0).view(2, 3, 4).sin().sort(0)])


def test_a_sample_too_small_for_its_correction_warns():
    with pytest.warns(UserWarning, match="degrees of freedom"):
        assert distnn.ones(1).var().isnan()


def test_singular_norms_refuse_a_second_derivative():
    x = distnn.randn(3, 3, requires_grad=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        distnn.autograd.grad(x.norm("nuc"), x, create_graph=True)


def test_dtypes_under_autocast():
    def run(T):
        m, v = T.ones(3, 3, requires_grad=True), T.ones(3)
        half, batch = m.bfloat16(), m[None]
        with T.amp.autocast("cpu"):
            return [
                (m @ half, m @ v, m.mm(m), batch.bmm(batch), m.mv(v), v.dot(v), T.nn.functional.linear(half, m, v)),
                (v.addmm(m, half), m.baddbmm(batch, batch), m.addbmm(batch, batch), T.linalg.vecdot(m, m)),
                (T.einsum("ij,jk", m, half), T.einsum("ij,ij->ij", m, m), T.tensordot(m, m, 1)),
                (half.prod(), half.quantile(0.5), T.cdist(half, half), half.trace(), half.sum(), half.norm()),
            ]

    on_both(run)


def test_a_scaled_half_product_rounds_once():
    a = distnn.arange(400.0).view(20, 20).sin().bfloat16()
    wide = a.float()
    assert distnn.equal(a.addmm(a, a, beta=-4.7, alpha=2.3), wide.addmm(wide, wide, beta=-4.7, alpha=2.3).bfloat16())
