"""Recurrent modules, and their kernel at sizes that reach its panels, bands and threads."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import distnn
from distnn import nn
from distnn.nn.utils import rnn
from oracle import assert_same, on_both

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def noise(T, *shape, seed=0, dtype="float32"):
    return T.tensor(np.random.default_rng(seed).standard_normal(shape).astype(dtype), requires_grad=True)


def tensors_in(value):
    return [x for part in value for x in tensors_in(part)] if isinstance(value, tuple) else [value]


def train_once(T, name, hidden, lengths, features=7, dtype="float32", **options):
    """Results and gradients for sequences of these lengths, packed unless they are equal."""
    T.manual_seed(0)
    module = getattr(T.nn, name)(features, hidden, dtype=getattr(T, dtype), **options)
    padded = noise(T, max(lengths), len(lengths), features, dtype=dtype)
    leading = (len(module.all_weights), len(lengths))
    states = [noise(T, *leading, module.proj_size or hidden, seed=1, dtype=dtype)]
    states += [noise(T, *leading, hidden, seed=2, dtype=dtype)] * (name == "LSTM")
    ragged = len(set(lengths)) > 1
    input = T.nn.utils.rnn.pack_padded_sequence(padded, lengths, enforce_sorted=False) if ragged else padded
    output, last = module(input, tuple(states) if name == "LSTM" else states[0])
    results = [output.data if ragged else output, *tensors_in(last)]
    upstream = [noise(T, *x.shape, seed=3, dtype=dtype).detach() for x in results]
    return results, T.autograd.grad(results, [padded, *states, *module.parameters()], upstream)


@pytest.mark.parametrize(
    "make",
    [
        lambda nn: nn.RNN(3, 4, 2, "relu", False),
        lambda nn: nn.LSTM(3, 4, 2, batch_first=True, dropout=0.5, bidirectional=True, proj_size=2),
        lambda nn: nn.GRU(3, 4),
        lambda nn: nn.RNNCell(3, 4, False, "relu"),
        lambda nn: nn.LSTMCell(3, 4),
        lambda nn: nn.GRUCell(3, 4),
    ],
)
def test_modules_start_as_pytorch_does(make):
    def describe(T):
        T.manual_seed(1)
        module = make(T.nn)
        return repr(module), dict(module.state_dict())

    on_both(describe, tolerance=1e-7)


LARGE = [
    ("LSTM", 150, [5] * 110, {}),  # bands of more rows than one block
    ("LSTM", 530, [3] * 2, {}),  # parts, and depths beyond one panel
    ("LSTM", 280, [4, 1, 3, 4, 2] * 2, {"proj_size": 130, "bidirectional": True}),
    ("GRU", 300, [1, 4, 2] * 3, {"bidirectional": True}),
    ("GRU", 70, [1] * 200, {}),
    ("RNN", 450, [3, 2] * 6, {"nonlinearity": "relu", "dtype": "float64"}),
]


@pytest.mark.parametrize(("name", "hidden", "lengths", "options"), LARGE)
def test_large_layers_match_on_any_number_of_threads(threads, name, hidden, lengths, options):
    threads(1)
    serial = train_once(distnn, name, hidden, lengths, **options)
    assert_same(serial, train_once(torch, name, hidden, lengths, **options), tolerance=1e-4)
    for count in (2, 7):
        threads(count)
        parallel = train_once(distnn, name, hidden, lengths, **options)
        assert all(map(distnn.equal, parallel[0], serial[0]))
        assert all(distnn.allclose(*pair, atol=1e-4) for pair in zip(parallel[1], serial[1]))


@settings(max_examples=30)
@given(
    st.sampled_from(["RNN", "GRU", "LSTM"]),
    st.integers(2, 70),
    st.lists(st.integers(1, 5), min_size=1, max_size=9),
    st.fixed_dictionaries({"num_layers": st.integers(1, 2), "bias": st.booleans(), "bidirectional": st.booleans()}),
    st.booleans(),
)
def test_any_layer_matches(name, hidden, lengths, options, projects):
    if projects and name == "LSTM":
        options = options | {"proj_size": hidden // 2}
    on_both(lambda T: train_once(T, name, hidden, lengths, dtype="float64", **options))


@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM", "RNNCell", "GRUCell", "LSTMCell"])
@pytest.mark.parametrize("batched", [False, True])
def test_a_default_state_then_a_carried_one(name, batched):
    def run(T):
        T.manual_seed(0)
        is_cell = name.endswith("Cell")
        module = getattr(T.nn, name)(3, 4, **{} if is_cell else {"num_layers": 2, "batch_first": True})
        input = noise(T, *[2] * batched, *[5] * (not is_cell), 3)
        first = module(input)
        second = module(input, first if is_cell else first[1])
        tensors_in(second)[-1].sum().backward()
        with T.no_grad():
            return first, second, module(input), input.grad

    on_both(run)


@pytest.mark.parametrize("frozen", ["weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"])
def test_a_frozen_parameter_leaves_the_other_gradients_right(frozen):
    def run(T):
        T.manual_seed(0)
        module = T.nn.LSTM(3, 4)
        getattr(module, frozen).requires_grad_(False)
        for _ in range(2):  # the second pass adds in place, so the biases must not share one gradient
            module(noise(T, 5, 2, 3).detach())[0].square().sum().backward()
        return [parameter.grad for parameter in module.parameters()]

    on_both(run)


def test_results_may_change_in_place_but_weights_may_not():
    module, input = nn.GRU(3, 4), noise(distnn, 5, 2, 3)
    expected = distnn.autograd.grad(2 * module(input)[0].sum(), input)[0]
    output, last = module(input)
    last.detach().zero_()
    loss = output.mul_(2).sum()
    for _ in range(2):
        assert distnn.allclose(distnn.autograd.grad(loss, input, retain_graph=True)[0], expected)
    module.weight_hh_l0.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_dropout_acts_between_layers_and_only_in_training():
    def run(T):
        T.manual_seed(0)
        module, input = T.nn.GRU(3, 4, 2, dropout=1), noise(T, 5, 2, 3)
        return module(input), module.eval()(input)

    on_both(run)


def test_weights_are_looked_up_on_each_call():
    module, input = nn.LSTM(3, 4), noise(distnn, 5, 2, 3)
    twin, raw = copy.deepcopy(module), module.weight_hh_l0
    del module.weight_hh_l0
    module.weight_hh_l0 = raw * 2
    module.flatten_parameters()
    twin.weight_hh_l0.data *= 2
    assert distnn.equal(module(input)[0], twin(input)[0])


def test_half_types_round_once_a_layer():
    module, input = nn.LSTM(3, 4).bfloat16(), noise(distnn, 50, 2, 3).bfloat16()
    output = module(input)[0]
    assert distnn.equal(output, module.float()(input.float())[0].bfloat16())
    with distnn.amp.autocast("cpu"):
        assert distnn.equal(module(input)[0], output)


def test_packed_sequences_convert_and_pickle():
    packed = rnn.pack_sequence([distnn.ones(1), distnn.zeros(2)], enforce_sorted=False)
    assert packed.float() is packed and packed.cpu() is packed and not packed.is_cuda
    restored = pickle.loads(pickle.dumps(packed.long()))
    assert [field.tolist() for field in restored] == [[0, 1, 0], [2, 1], [1, 0], [1, 0]]
    assert restored.data.dtype is distnn.int64


@pytest.mark.parametrize("sizes", [[1, 2], [2, 2], [4, -1], [3, 0], []])
def test_impossible_batch_sizes_are_refused(sizes):
    packed = rnn.PackedSequence(distnn.ones(3, 2), distnn.tensor(sizes, dtype=distnn.int64))
    for use in (nn.GRU(2, 4), rnn.pad_packed_sequence):
        with pytest.raises(RuntimeError, match="batch_sizes"):
            use(packed)


def test_a_length_beyond_the_input_is_refused():
    with pytest.raises(RuntimeError, match=r"1 to 2.*\[3\]"):
        rnn.pack_padded_sequence(distnn.ones(2, 1), [3])


def with_wrong_weight(T):
    module = T.nn.GRU(3, 4)
    module.weight_hh_l0 = T.nn.Parameter(T.ones(12, 3))
    return module(T.ones(5, 2, 3))


def with_wrong_packed_state(T):
    packed = T.nn.utils.rnn.pack_sequence([T.ones(2, 3), T.ones(1, 3)])
    return T.nn.GRU(3, 4)(packed, T.ones(1, 3, 4))


@pytest.mark.parametrize(
    ("misuse", "says"),
    [
        (lambda T: T.nn.LSTM(3, 0), "hidden_size"),
        (lambda T: T.nn.LSTM(3, 4.0), "float"),
        (lambda T: T.nn.LSTM(3, 4, 2, 0.5), "bias"),
        (lambda T: T.nn.LSTM(3, 4, 2, dropout=1.5), "1.5"),
        (lambda T: T.nn.LSTM(3, 4, proj_size=4), "proj_size"),
        (lambda T: T.nn.GRU(3, 4, proj_size=2), "proj_size"),
        (lambda T: T.nn.RNN(3, 4, nonlinearity="gelu"), "gelu"),
        (lambda T: T.nn.GRU(3, 4)(T.ones(3)), "1D"),
        (lambda T: T.nn.GRU(3, 4)(T.ones(5, 2, 6)), "3, got 6"),
        (lambda T: T.nn.GRU(3, 4)(T.ones(5, 2, 3).double()), "float64"),
        (lambda T: T.nn.GRU(3, 4)(T.ones(5, 2, 3), T.ones(1, 5, 4)), r"\[1, 2, .*\[1, 5, 4\]"),
        (lambda T: T.nn.GRU(3, 4)(T.ones(5, 2, 3), T.ones(1, 2, 5)), "5 features"),
        (lambda T: T.nn.GRU(3, 4)(T.ones(5, 3), T.ones(1, 1, 4)), r"\[1, 1, 4\]"),
        (lambda T: T.nn.LSTM(3, 4)(T.ones(5, 2, 3), (T.ones(1, 2, 4), T.ones(1, 2, 5))), "4.*5"),
        (lambda T: T.nn.LSTMCell(3, 4)(T.ones(5, 2, 3)), "3D"),
        (lambda T: T.nn.RNNCell(3, 4, nonlinearity="gelu")(T.ones(3)), "gelu"),
        (with_wrong_weight, r"\[12, 4\].*\[12, 3\]"),
        (with_wrong_packed_state, r"\[1, 2, .*\[1, 3, 4\]"),
    ],
)
def test_misuse_raises_what_pytorch_raises(misuse, says):
    with pytest.raises((TypeError, ValueError, RuntimeError)) as theirs:
        misuse(torch)
    with pytest.raises(theirs.type, match=says):
        misuse(distnn)
