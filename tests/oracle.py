"""Run one function on distnn and on live PyTorch, and compare everything that it gives.

A case is `Case(name, lambda T, *tensors: ..., *input specs)`, where `T` is either framework. Each case runs in several
forms: float32; float64 with second derivatives; on non-contiguous and on privately laid out inputs; with every size
`N` made zero; and in each further dtype that it lists. Where PyTorch raises, distnn must raise the same type.
"""

import dataclasses
import warnings
from collections.abc import Callable

import numpy as np
import pytest
import torch

import distnn
from distnn.core.tensor import wrap_result


class _Emptiable(int):
    pass


N = _Emptiable(3)
ALL_DTYPES = ("float16", "bfloat16", "int64", "int32", "uint8", "bool")
HALVES = ("float16", "bfloat16")
TOLERANCES = {"float64": 1e-10, "float32": 3e-5, "float16": 4e-3, "bfloat16": 3e-2}


@dataclasses.dataclass
class Spec:
    shape: tuple
    draw: Callable
    dtype: str | None = None  # None follows the form's dtype
    tracked: bool = True


def floats(*shape, low=None, high=None, tracked=True, dtype=None):
    def draw(random, size):
        return 2 * random.standard_normal(size) if low is None else random.uniform(low, high, size)

    return Spec(shape, draw, dtype, tracked)


def positive(*shape, **options):
    return floats(*shape, low=1, high=4, **options)


def ints(*shape, high, low=0, dtype="int64"):
    return Spec(shape, lambda random, size: random.integers(low, high, size), dtype)


def bools(*shape):
    return ints(*shape, high=2, dtype="bool")


def exactly(values, dtype=None, tracked=True):
    return Spec(np.shape(values), lambda random, size: values, dtype, tracked)


class Case:
    def __init__(self, name, function, *specs, dtypes=(), second=True, raises=False):
        """`second=False` where PyTorch has no second derivative; `raises` is text that distnn's error must hold."""
        self.name, self.function, self.specs, self.dtypes = name, function, specs, dtypes
        self.second, self.raises = second, raises

    def forms(self):
        if self.raises:
            return ["float32"]
        forms = ["float32", "float64", *self.dtypes]
        forms += ["strided"] * any(spec.shape for spec in self.specs)
        forms += ["private"] * any(len(spec.shape) > 2 for spec in self.specs)
        return forms + ["empty"] * any(size is N for spec in self.specs for size in spec.shape)


def Error(name, function, *specs, says):
    """A case that both frameworks refuse. distnn's message must match the pattern `says`."""
    return Case(name, function, *specs, raises=says)


def to_numpy(tensor):
    tensor = tensor.detach()
    return (tensor.float() if dtype_name(tensor) == "bfloat16" else tensor).numpy(force=True).copy()


def dtype_name(tensor):
    return str(tensor.dtype).split(".")[1]


def assert_same(ours, theirs, what="result", tolerance=None):
    """Equal structure, dtypes and shapes, and values equal to rounding."""
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs), what
        for key in theirs:
            assert_same(ours[key], theirs[key], f"{what}[{key!r}]", tolerance)
    elif isinstance(theirs, tuple | list):
        assert len(ours) == len(theirs), what
        for index, pair in enumerate(zip(ours, theirs)):
            assert_same(*pair, f"{what}[{index}]", tolerance)
    elif isinstance(theirs, torch.Tensor):
        assert isinstance(ours, distnn.Tensor), what
        described = [(dtype_name(x), tuple(x.shape), x.requires_grad) for x in (ours, theirs)]
        assert described[0] == described[1], what
        actual, expected = to_numpy(ours), to_numpy(theirs)
        if theirs.is_floating_point():
            tolerance = tolerance or TOLERANCES[dtype_name(theirs)]
            scale = np.abs(expected[np.isfinite(expected)]).astype(float)
            floor = tolerance * max(np.median(scale) if scale.size else 0, 0.1)
            np.testing.assert_allclose(actual.astype(float), expected.astype(float), tolerance, floor, err_msg=what)
        else:
            np.testing.assert_array_equal(actual, expected, what)
    else:
        assert ours == (pytest.approx(theirs, rel=1e-5, nan_ok=True) if isinstance(theirs, float) else theirs), what


def on_both(function, tolerance=None):
    """Compare what `function(T)` returns for the two frameworks."""
    assert_same(function(distnn), function(torch), tolerance=tolerance)


def _make(T, spec, form, random):
    shape = tuple(0 if size is N and form == "empty" else size for size in spec.shape)
    dtype = spec.dtype or (form if hasattr(torch, form) and form not in ("strided", "empty") else "float32")
    values = np.asarray(spec.draw(random, shape))
    if dtype in ("uint8", "bool") and not spec.dtype:
        values = np.abs(values).round()
    array = values.astype("float32" if dtype == "bfloat16" else dtype)
    if form == "strided" and shape:
        room = np.zeros([2 * size + 1 for size in shape[::-1]], array.dtype).T
        room[(slice(1, None, 2),) * len(shape)] = array
        array = room[(slice(1, None, 2),) * len(shape)]
    if form == "private" and T is distnn and len(shape) > 2:
        tensor = wrap_result(np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1), distnn.empty(0).device)
    else:
        tensor = T.from_numpy(array).to(getattr(T, dtype))
    return tensor.requires_grad_(spec.tracked and tensor.is_floating_point())


def _tensors_in(T, value):
    if isinstance(value, tuple | list):
        return [tensor for part in value for tensor in _tensors_in(T, part)]
    return [value] if isinstance(value, T.Tensor) else []


def _gradients(T, outputs, sources, seed, create_graph):
    """Under a random upstream gradient: all ones would hide a broken softmax."""
    random = np.random.default_rng(seed)
    noise = [np.asarray(random.standard_normal(tuple(x.shape))) for x in outputs]
    upstream = [
        T.from_numpy(array).to(x.dtype).requires_grad_(create_graph and x.requires_grad)
        for array, x in zip(noise, outputs)
    ]
    pairs = [pair for pair in zip(outputs, upstream) if pair[0].requires_grad]
    found = [None] * len(sources)
    if pairs and sources:
        roots, sent = zip(*pairs)
        before = [to_numpy(x) for x in sent]
        found = T.autograd.grad(roots, sources, sent, retain_graph=True, create_graph=create_graph, allow_unused=True)
        assert all(np.array_equal(to_numpy(x), old) for x, old in zip(sent, before)), "the upstream gradient changed"
    return [T.zeros_like(x) if grad is None else grad for grad, x in zip(found, sources)], [x for _, x in pairs]


def _observe(T, case, form):
    random = np.random.default_rng(0)
    inputs = [_make(T, spec, form, random) for spec in case.specs]
    result = case.function(T, *inputs)
    outputs, sources = _tensors_in(T, result), [x for x in inputs if x.requires_grad]
    seen = {"result": result, "gradients": _gradients(T, outputs, sources, 1, False)[0]}
    if form == "float64" and case.second:
        first, upstream = _gradients(T, outputs, sources, 1, True)
        seen["gradients with a graph"] = [x.detach() for x in first]
        seen["second derivatives"] = _gradients(T, first, sources + upstream, 2, False)[0]
    return seen | {"inputs afterwards": inputs}


def check(case, form):
    try:
        with warnings.catch_warnings(action="ignore"):
            theirs = _observe(torch, case, form)
    except Exception as error:
        if form in ("float32", "float64", "strided", "private") and not case.raises:
            raise
        # PyTorch reports a dtype that it lacks now as RuntimeError, now as that class's NotImplementedError.
        with pytest.raises(RuntimeError if isinstance(error, RuntimeError) else type(error), match=case.raises or None):
            _observe(distnn, case, form)
    else:
        assert not case.raises, "PyTorch accepts this"
        assert_same(_observe(distnn, case, form), theirs, case.name, TOLERANCES[form] if form in HALVES else None)
