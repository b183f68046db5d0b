"""The tiled attention kernel at sizes that span blocks, and the layers built on it."""

import math
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import distnn
from distnn import nn
from distnn.nn import functional as F
from distnn_kernels import cpu
from oracle import assert_same, on_both, to_numpy

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")


def draw(T, *shape, seed=0, dtype="float32", tracked=True):
    return T.tensor(np.random.default_rng(seed).standard_normal(shape).astype(dtype), requires_grad=tracked)


def with_gradients(T, result, sources):
    upstream = draw(T, *result.shape, seed=9, tracked=False).to(result.dtype)
    return result, T.autograd.grad(result, sources, upstream)


def make_mask(T, kind, batch, heads, queries, keys, dtype):
    random = np.random.default_rng(3)
    if kind == "learned":
        return draw(T, heads, queries, keys, seed=3, dtype=dtype)
    visible = {
        "scattered": random.random((batch, 1, queries, keys)) < 0.6,
        "padding": np.arange(keys) < random.integers(keys + 1, size=(batch, 1, 1, 1)),
        "window": abs(np.arange(keys) - np.arange(queries)[:, None]) < 20,
        "transposed": (random.random((keys, queries)) < 0.6).T,
    }
    return None if kind is None else T.from_numpy(visible[kind])


LENGTHS = st.sampled_from([1, 2, 4, 5, 16, 31, 33, 64, 65, 97, 130, 200])
DEPTHS = st.sampled_from([1, 7, 16, 37, 80])
MASKS = st.sampled_from([None, "causal", "learned", "scattered", "padding", "window", "transposed"])


@given(LENGTHS, LENGTHS, DEPTHS, DEPTHS, MASKS, st.permutations(range(4)), st.integers(1, 2), st.booleans())
def test_attention_matches_pytorch(queries, keys, depth, value_depth, kind, layout, group, double):
    dtype = "float64" if double else "float32"

    def run(T):
        shapes = [(2, 2 * group, queries, depth), (2, 2, keys, depth), (2, 2, keys, value_depth)]
        stored = [draw(T, *[shape[axis] for axis in layout], seed=i, dtype=dtype) for i, shape in enumerate(shapes)]
        inputs = [x.permute(*np.argsort(layout).tolist()) for x in stored]
        mask = make_mask(T, None if kind == "causal" else kind, 2, 2 * group, queries, keys, dtype)
        result = T.nn.functional.scaled_dot_product_attention(*inputs, mask, 0.0, kind == "causal", enable_gqa=True)
        return with_gradients(T, result, stored + [mask] * (kind == "learned"))

    on_both(run, 1e-10 if double else 2e-4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("queries", "chance"), [(150, 0.3), (2, 0.3), (150, 1.0), (3, 0.0)])
def test_kernel_equals_composition_with_dropout_and_both_masks(monkeypatch, threads, dtype, queries, chance):
    def run():
        distnn.manual_seed(1)
        shapes = [(2, 4, queries, 24), (2, 2, 170, 24), (2, 2, 170, 9), (queries, 170)]
        inputs = [draw(distnn, *shape, seed=seed, dtype=dtype) for seed, shape in enumerate(shapes)]
        result, gradients = with_gradients(
            distnn, F.scaled_dot_product_attention(*inputs, chance, True, enable_gqa=True), inputs
        )
        return [to_numpy(x) for x in (result, *gradients)]

    threads(1)
    serial = run()
    threads(3)
    threaded = run()
    monkeypatch.delitem(cpu.FUSED, "attention")
    for one, several, composed in zip(serial, threaded, run()):
        np.testing.assert_array_equal(one, several)
        np.testing.assert_allclose(one, composed, rtol=1e-4, atol=1e-5)


def test_rows_a_page_apart():
    """Such keys and values, and their gradients, go through compact copies."""

    def run(T):
        T.manual_seed(0)
        layer, x = T.nn.MultiheadAttention(64, 8), draw(T, 140, 4, 64)
        return with_gradients(T, layer(x, x, x, need_weights=False)[0], [x])

    on_both(run, 1e-4)


@pytest.mark.parametrize("queries", [1, 70])
def test_extreme_scores(queries):
    """Large scores, a mask of the lowest float instead of infinity, and a NaN that must show."""

    def run(T):
        q, k, v = (draw(T, 3, 1, length, 8, seed=i, tracked=False) for i, length in enumerate((queries, 120, 120)))
        mask = T.zeros(3, 1, 1, 120)
        mask[0, ..., :100], mask[1], q[2, 0, 0, 0] = -math.inf, float(np.finfo(np.float32).min), math.nan
        return T.nn.functional.scaled_dot_product_attention(q * 40, k, v[..., :5], mask)

    on_both(run, 1e-3)


def test_memory_is_linear_in_length(monkeypatch):
    x = draw(distnn, 1, 1, 2000, 4)
    with_gradients(distnn, F.scaled_dot_product_attention(x, x, x), [x])
    monkeypatch.setattr(cpu.memory, "_SMALL_BYTES", math.inf)  # so that every array comes from the traced allocator
    tracemalloc.start()
    with_gradients(distnn, F.scaled_dot_product_attention(x, x, x), [x])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2000 * 2000 // 4


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (1, 2, 0, 3)])
@pytest.mark.parametrize("chance", [0.0, 0.5])
def test_result_is_laid_out_as_in_pytorch(order, chance):
    def run(T):
        x = draw(T, 3, 4, 5, 8).permute(order)
        return T.nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=chance).stride()

    on_both(run)


def test_changing_an_input_before_backward_is_an_error():
    q = draw(distnn, 1, 1, 5, 4) * 1
    result = F.scaled_dot_product_attention(q, q, q)
    q += 1
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        result.sum().backward()


def encoder(nn, **options):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 12, 0.0, batch_first=True), 2, **options)


LAYERS = {
    "Identity": lambda nn: nn.Identity(3, unused=4),
    "Unflatten": lambda nn: nn.Unflatten(1, (2, -1)),
    "Bilinear": lambda nn: nn.Bilinear(3, 4, 5),
    "Embedding": lambda nn: nn.Embedding(7, 5, -2, 1.5, 1.0, True, True),
    "EmbeddingBag": lambda nn: nn.EmbeddingBag(7, 5, 1.5, mode="sum", sparse=True, padding_idx=0),
    "MultiheadAttention": lambda nn: nn.MultiheadAttention(8, 2, add_bias_kv=True),
    "separate weights": lambda nn: nn.MultiheadAttention(8, 2, bias=False, kdim=3),
    "encoder": lambda nn: encoder(nn, norm=nn.LayerNorm(8)),
    "decoder layer": lambda nn: nn.TransformerDecoderLayer(8, 2, 12, activation=nn.GELU(), bias=False),
    "Transformer": lambda nn: nn.Transformer(8, 2, 2, 3, 12, activation="gelu", batch_first=True),
}


@pytest.mark.parametrize("name", LAYERS)
def test_repr_and_seeded_state(name):
    def run(T):
        T.manual_seed(0)
        layer = LAYERS[name](T.nn)
        return repr(layer), dict(layer.state_dict())

    on_both(run)


@given(
    st.fixed_dictionaries(dict.fromkeys(["bias", "add_bias_kv", "add_zero_attn", "batch_first"], st.booleans())),
    st.sampled_from(["self", "cross", "distinct", "narrow"]),
    st.sampled_from([None, "bool", "float", "hint"]),
    *[st.booleans()] * 3,
)
def test_multi_head_attention_matches_pytorch(options, sources, masking, batched, padded, need_weights):
    def run(T):
        T.manual_seed(0)
        widths = {"kdim": 5, "vdim": 3} if sources == "narrow" else {}
        layer = T.nn.MultiheadAttention(8, 2, **options, **widths)
        batch, keys = (3,) * batched, 6 if sources == "self" else 7

        def sequence(length, width, seed):
            return draw(T, *((*batch, length) if options["batch_first"] else (length, *batch)), width, seed=seed)

        query = sequence(6, 8, 0)
        key = query if sources == "self" else sequence(keys, layer.kdim, 1)
        value = key if sources in ("self", "cross") else sequence(keys, layer.vdim, 2)
        later = T.ones(6, keys, dtype=T.bool).triu(1)
        mask = {None: None, "float": draw(T, 2 * math.prod(batch), 6, keys)}.get(masking, later)
        padding = (T.arange(keys) > 3).expand(*batch, keys) if padded else None
        result, weights = layer(query, key, value, padding, need_weights, mask, is_causal=masking == "hint")
        return weights, with_gradients(T, result, [query, key, value, *layer.parameters()])

    on_both(run, 1e-4)


@pytest.mark.parametrize("norm_first", [False, True])
def test_transformer_to_the_second_derivative(norm_first):
    def run(T):
        T.manual_seed(0)
        model = T.nn.Transformer(8, 2, 1, 2, 12, 0.0, "gelu", norm_first=norm_first).double()
        source, target = draw(T, 7, 3, 8, dtype="float64"), draw(T, 5, 3, 8, seed=1, dtype="float64")
        padding = T.arange(7) >= T.tensor([[7], [4], [2]])
        mask = model.generate_square_subsequent_mask(5, dtype=T.float64)
        result = model(source, target, tgt_mask=mask, src_key_padding_mask=padding, memory_key_padding_mask=padding)
        (slope,) = T.autograd.grad(result.sin().sum(), source, create_graph=True)
        return result, T.autograd.grad(slope.square().sum(), list(model.parameters()))

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        on_both(run, 1e-8)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("hidden", [[0, 0, 0, 1, 1], [1, 0, 0, 0, 1]])
def test_padded_positions_in_inference(nested, hidden):
    def run(T):
        T.manual_seed(0)
        model = encoder(T.nn, enable_nested_tensor=nested).eval()
        with T.no_grad():
            return model(draw(T, 2, 5, 8), src_key_padding_mask=T.tensor([[0] * 5, hidden]).bool())

    on_both(run)


def test_attention_dropout_acts_only_in_training():
    layer, x = nn.MultiheadAttention(8, 2, dropout=0.5), draw(distnn, 40, 2, 8)
    weights = layer(x, x, x, average_attn_weights=False)[1]
    assert 0.45 < (weights == 0).float().mean() < 0.55
    assert not layer(x, x, x, need_weights=False)[0].equal(layer(x, x, x, need_weights=False)[0])
    layer.eval()
    assert_same(layer(x, x, x, need_weights=False)[0], torch.tensor(to_numpy(layer(x, x, x)[0]), requires_grad=True))


def test_autocast_runs_attention_in_the_half_dtype():
    def run(T):
        T.manual_seed(0)
        layer, x = T.nn.MultiheadAttention(8, 2), draw(T, 5, 2, 8)
        with T.amp.autocast("cpu", dtype=T.bfloat16):
            return (
                layer(x, x, x),
                layer(x, x, x, need_weights=False),
                T.nn.functional.scaled_dot_product_attention(x, x, x),
            )

    on_both(run)


@pytest.mark.parametrize(
    ("make", "error", "says"),
    [
        (lambda: nn.MultiheadAttention(8, 3), AssertionError, "num_heads=3"),
        (lambda: nn.MultiheadAttention(0, 1), ValueError, "embed_dim=0"),
        (lambda: nn.TransformerEncoderLayer(8, 2, activation="swish"), RuntimeError, "swish"),
        (lambda: nn.Transformer(8, 2, 1, 1, 4)(distnn.ones(5, 2, 8), distnn.ones(5, 3, 8)), RuntimeError, "batch"),
        (lambda: nn.Unflatten(1, (2.0, 3)), TypeError, "2.0"),
        (lambda: nn.Embedding(3, 2, padding_idx=3), AssertionError, "got 3"),
    ],
)
def test_bad_arguments(make, error, says):
    with pytest.raises(error, match=says):
        make()
