"""Matrix products at the sizes and layouts that choose each kernel."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import distnn
from distnn.autograd.graph import Claim
from distnn.nn import functional

LAYOUTS = ["rows", "columns", "gaps", "repeated"]
SIZES = {
    "dot": ((), 1, 1, 9001),
    "matrix times vector": ((), 77, 1, 301),
    "vector times matrix": ((), 1, 530, 301),
    "few rows": ((2,), 7, 61, 301),
    "few columns": ((), 133, 5, 301),
    "outer": ((3,), 77, 91, 1),
    "tiny": ((5, 1, 40), 3, 4, 2),
    "deep": ((2,), 19, 21, 9001),
    "deep and thin": ((), 3, 2, 70_001),
    "aliasing rows": ((), 250, 200, 1024),
    "no depth": ((2,), 3, 4, 0),
}


def operand(random, shape, layout, dtype):
    """Small integers, whose products add up exactly in any order."""
    values = random.integers(-3, 4, shape).astype(dtype)
    if layout == "columns":
        return values.swapaxes(-1, -2).copy().swapaxes(-1, -2)
    if layout == "gaps":
        return values.repeat(2, -1)[..., ::2]
    return np.lib.stride_tricks.as_strided(values, shape, (0, *values.strides[1:])) if layout == "repeated" else values


def check_product(batch, m, n, k, layouts, dtype):
    random = np.random.default_rng(0)
    a, b = (operand(random, (*batch, *shape), *pair) for shape, *pair in zip([(m, k), (k, n)], layouts, [dtype] * 2))
    expected = a @ b
    left, right = distnn.from_numpy(a), distnn.from_numpy(b)
    np.testing.assert_array_equal((left @ right).numpy(), expected, str(layouts))
    if not batch:
        bias = np.arange(n, dtype=dtype)
        np.testing.assert_array_equal(
            functional.linear(left, right.T, distnn.from_numpy(bias)).numpy(), expected + bias
        )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("sizes", SIZES)
def test_every_layout(sizes, dtype):
    for a_layout in LAYOUTS:
        for b_layout in LAYOUTS:
            check_product(*SIZES[sizes], (a_layout, b_layout), dtype)


SIDES = st.integers(0, 18) | st.integers(0, 300)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 3), max_size=2), SIDES, SIDES, SIDES, st.tuples(*[st.sampled_from(LAYOUTS)] * 2))
def test_any_sizes(batch, m, n, k, layouts):
    check_product(batch, m, n, k, layouts, "float32")


@pytest.mark.parametrize("sizes", ["dot", "few rows", "deep"])
def test_threads_do_not_change_the_rounding(sizes):
    batch, m, n, k = SIZES[sizes]
    a, b, threads = distnn.randn(*batch, m, 20 * k), distnn.randn(*batch, n, 20 * k), distnn.get_num_threads()
    results = []
    try:
        for count in (1, 3):
            distnn.set_num_threads(count)
            results.append(a @ b.mT)
    finally:
        distnn.set_num_threads(threads)
    assert distnn.equal(*results)


class Bucket:
    """A leaf's sink that offers memory, as a data-parallel bucket does."""

    def __init__(self, weight):
        self.memory, self.received = distnn.zeros_like(weight)._array, None

    def begin(self):
        return Claim((), 1.0)

    def destination(self):
        return self.memory

    def accumulate(self, tensor, grad):
        self.received = grad._array


@pytest.mark.parametrize("dtype", [distnn.float32, distnn.bfloat16])
def test_a_weight_gradient_goes_into_the_memory_that_its_leaf_offers(dtype):
    weight = distnn.ones(2, 3, dtype=dtype, requires_grad=True)
    bucket = weight._node.sink = Bucket(weight)
    functional.linear(distnn.arange(12, dtype=dtype).view(2, 2, 3), weight).sum().backward()
    assert bucket.received is bucket.memory
    assert bucket.memory.tolist() == [[18, 22, 26]] * 2
