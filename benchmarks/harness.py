"""Benchmark cases. A case's `build(T)` gets either framework and returns the function to time."""

from collections import namedtuple

import numpy as np

Bench = namedtuple("Bench", "name build compared", defaults=[True])  # random results are not `compared`


def floats(T, *shape, seed=0, requires_grad=False):
    array = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return T.tensor(array, requires_grad=requires_grad)


def ints(T, high, *shape, seed=0):
    return T.tensor(np.random.default_rng(seed).integers(high, size=shape))


def first_tensor(result):
    return first_tensor(result[0]) if isinstance(result, tuple | list) else result


def forward_and_backward(T, function, *inputs, parameters=()):
    """The function to time for `function(*inputs)` and its gradients, if it has any."""
    sources = [x for x in (*inputs, *parameters) if getattr(x, "requires_grad", False)]
    sample = first_tensor(function(*inputs))
    if not sample.requires_grad:
        return lambda: function(*inputs)
    upstream = floats(T, *sample.shape, seed=99).to(sample.dtype)
    return lambda: T.autograd.grad(first_tensor(function(*inputs)), sources, upstream, allow_unused=True)


def op(name, function, *shapes, compared=True):
    """`function(T, *tensors)`, forward and backward, on random tensors of these shapes."""

    def build(T):
        inputs = [floats(T, *shape, seed=seed, requires_grad=True) for seed, shape in enumerate(shapes)]
        return forward_and_backward(T, lambda *tensors: function(T, *tensors), *inputs)

    return Bench(f"{name} {' '.join('x'.join(map(str, shape)) for shape in shapes)}", build, compared)


def layer(name, make, *shapes, compared=True):
    """The module `make(T.nn)`, forward and backward, on random tensors of these shapes."""

    def build(T):
        T.manual_seed(0)
        module = make(T.nn)
        inputs = [floats(T, *shape, seed=seed, requires_grad=True) for seed, shape in enumerate(shapes)]
        return forward_and_backward(T, module, *inputs, parameters=list(module.parameters()))

    return Bench(f"{name} {' '.join('x'.join(map(str, shape)) for shape in shapes)}", build, compared)
