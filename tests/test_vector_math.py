"""The SIMD transcendental functions, in units in the last place, over the whole range of each dtype."""

import math

import numpy as np
import pytest
import torch

import distnn

COUNT = 20_000
MOST_ULPS = 6
EDGES = [0.0, 1.0, 0.5, 2.0, 3.0, math.inf, math.nan, 1e-40, 5e-324, 1e30, 1e300, 88.8, 89.3, 710.2, 2.0**20]
FUNCTIONS = "exp expm1 tanh sin cos tan asin acos atan sinh cosh asinh acosh atanh exp2 log2 log10 erfc erfinv".split()


def samples(dtype, seed):
    """Every magnitude, ordinary ones closely, and the neighbours of one and of multiples of pi / 2."""
    random, info = np.random.default_rng(seed), np.finfo(dtype)
    parts = [
        EDGES,
        2 ** random.uniform(info.minexp - info.nmant, info.maxexp - 1e-3, COUNT),
        *(random.uniform(0, reach, COUNT) for reach in (1, 5, 30, 1000)),
        1 - 2 ** random.uniform(-info.nmant, 0, COUNT),
        random.integers(1, 600_000, COUNT) * (math.pi / 2),
    ]
    with np.errstate(over="ignore"):
        values = np.concatenate(parts).astype(dtype)
    return np.concatenate([values, -values])


def assert_within_ulps(ours, exact, *inputs):
    with np.errstate(all="ignore"):
        rounded = exact.astype(ours.dtype)
        ulps = np.abs(ours - exact) / np.spacing(np.abs(rounded))
    same = (ours == rounded) & (np.signbit(ours) == np.signbit(rounded)) | np.isnan(ours) & np.isnan(rounded)
    ulps = np.where(same, 0, np.where(np.isfinite(ulps) & (np.signbit(ours) == np.signbit(rounded)), ulps, np.inf))
    worst = ulps.argmax()
    assert ulps[worst] <= MOST_ULPS, f"{ours[worst]} for {[x[worst] for x in inputs]}, not {exact[worst]}"


def reference(name, *inputs):
    wide = [x.astype(np.float64) for x in inputs]
    if name == "erfinv":
        return torch.erfinv(torch.from_numpy(*wide)).numpy()
    with np.errstate(all="ignore"):
        return (np.vectorize(math.erfc) if name == "erfc" else getattr(np, name))(*wide)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_operand(name, dtype):
    x = samples(dtype, 0)
    if name == "erfinv" and dtype == "float64":
        x = x[~(np.abs(x) > 0.9) | (np.abs(x) >= 1)]  # nearer to one, the reference itself loses digits
    assert_within_ulps(getattr(distnn, name)(distnn.from_numpy(x)).numpy(), reference(name, x), x)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["pow", "atan2", "hypot"])
def test_two_operands(name, dtype):
    a, b = samples(dtype, 0), np.random.default_rng(1).permutation(samples(dtype, 1))
    b[::3] = np.round(b[::3])
    edges = np.concatenate([a[: len(EDGES)], -a[: len(EDGES)]])
    a, b = (np.concatenate([x, grid.ravel()]) for x, grid in zip((a, b), np.meshgrid(edges, edges)))
    ours = getattr(distnn, name)(distnn.from_numpy(a), distnn.from_numpy(b)).numpy()
    assert_within_ulps(ours, reference(name, a, b), a, b)


def test_erfinv_inverts_erfc_near_one():
    tails = 2.0 ** -np.arange(2, 53)
    roots = distnn.from_numpy(1 - tails).erfinv().tolist()
    np.testing.assert_allclose([math.erfc(root) for root in roots], tails, rtol=3e-14)


@pytest.mark.parametrize("dtype", [distnn.float32, distnn.float64])
def test_whole_results_are_exact(dtype):
    steps = distnn.arange(10, dtype=dtype)
    assert (2**steps).tolist() == steps.exp2().tolist() == [2**step for step in range(10)]
    assert (2**steps).log2().tolist() == (10**steps).log10().tolist() == steps.tolist()
    assert [getattr(steps, name)()[0].item() for name in ("cos", "cosh", "erfc")] == [1, 1, 1]


def test_a_result_does_not_depend_on_its_neighbours():
    x = distnn.arange(1.0, 9.0)
    assert distnn.cat([x, distnn.tensor([1e30])]).sin()[:8].tolist() == x.sin().tolist()


def test_trigamma_has_its_known_values():
    x = distnn.tensor([1, 0.5, 2, -0.5], dtype=distnn.float64, requires_grad=True)
    (slope,) = distnn.autograd.grad(x.lgamma().sum(), x, create_graph=True)
    (curvature,) = distnn.autograd.grad(slope.sum(), x)
    square = math.pi**2
    np.testing.assert_allclose(curvature.numpy(), [square / 6, square / 2, square / 6 - 1, square / 2 + 4], rtol=1e-14)
