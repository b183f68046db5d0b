"""`nn.init` gives PyTorch's seeded values."""

import numpy as np
import pytest
import torch

import distnn

CASES = [
    ("constant_", (3, 4), {"val": 0.3}),
    ("ones_", (3,), {}),
    ("zeros_", (3,), {}),
    ("uniform_", (5, 7), {"a": -1, "b": 3}),
    ("normal_", (5, 7), {"mean": 1, "std": 0.2}),
    ("trunc_normal_", (50, 7), {}),
    ("trunc_normal_", (50, 7), {"std": 0.02}),
    ("trunc_normal_", (5,), {"a": -0.5, "b": 0.7}),
    ("trunc_normal_", (50, 7), {"mean": 0.5, "a": 1.5, "b": 4}),
    ("xavier_uniform_", (6, 5, 3), {"gain": 2}),
    ("xavier_normal_", (6, 5, 3), {}),
    ("kaiming_uniform_", (6, 5, 3, 3), {"mode": "fan_out", "nonlinearity": "relu"}),
    ("kaiming_normal_", (6, 5), {"a": 0.2}),
    ("kaiming_normal_", (6, 5), {"nonlinearity": "tanh"}),
    ("eye_", (3, 5), {}),
    ("dirac_", (6, 2, 3), {"groups": 2}),
    ("dirac_", (2, 3, 4, 3, 2), {}),
    ("orthogonal_", (4, 3, 5), {"gain": 1.5}),
    ("orthogonal_", (20, 5), {}),
    ("sparse_", (10, 4), {"sparsity": 0.35, "std": 1}),
]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("name", "shape", "options"), CASES)
def test_seeded_values(name, shape, options, dtype):
    def run(T):
        T.manual_seed(3)
        weight = T.nn.Parameter(T.empty(shape, dtype=getattr(T, dtype)))
        assert getattr(T.nn.init, name)(weight, **options) is weight
        assert weight.requires_grad and weight.is_leaf
        return np.append(weight.detach().numpy(), T.rand(1).numpy())  # the generator ends in the same state

    np.testing.assert_allclose(run(distnn), run(torch), rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("name", ["trunc_normal_", "orthogonal_", "xavier_normal_", "kaiming_uniform_"])
def test_own_generator_and_a_view(name):
    def run(T):
        weight = T.zeros(12, 5)
        getattr(T.nn.init, name)(weight[4:8], generator=T.Generator().manual_seed(1))
        return weight.numpy()

    np.testing.assert_allclose(run(distnn), run(torch), rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("eye_", (3,), {}),
        ("dirac_", (3, 3), {}),
        ("dirac_", (3, 3, 3), {"groups": 2}),
        ("orthogonal_", (3,), {}),
        ("sparse_", (3, 3, 3), {"sparsity": 0.5}),
        ("xavier_normal_", (3,), {}),
        ("kaiming_normal_", (3, 3), {"mode": "fan"}),
        ("kaiming_normal_", (3, 3), {"nonlinearity": "swish"}),
    ],
)
@pytest.mark.parametrize("T", [distnn, torch])
def test_bad_arguments(T, name, shape, options):
    with pytest.raises(ValueError):
        getattr(T.nn.init, name)(T.empty(shape), **options)
