import math

from cases.layers import functional
from oracle import HALVES, Case, Error, N, bools, exactly, floats, ints


def attend(**options):
    return functional("scaled_dot_product_attention", **options)


def heads_last(T, x):
    q, k, v = x.contiguous().view(2, 5, 3, 2, 4).permute(2, 0, 3, 1, 4)
    return T.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).view(2, 5, 8)


def changed_in_place(T, q, k, v):
    return T.nn.functional.scaled_dot_product_attention(q, k, v).mul_(2)


def bag(**options):
    def function(T, indices, table, offsets=None, factors=None):
        return T.nn.functional.embedding_bag(indices, table, offsets, per_sample_weights=factors, **options)

    return function


def multi_head(**options):
    def function(T, query, key, in_weight, in_bias, out_weight, *extras):
        arguments = (query, key, key, 4, 2, in_weight, in_bias, None, None, False, 0.0, out_weight, None)
        given = dict(zip(options.get("extras", ()), extras, strict=True))
        given |= {name: value for name, value in options.items() if name != "extras"}
        return T.nn.functional.multi_head_attention_forward(*arguments, **given)

    return function


# With values of another depth than the keys', PyTorch takes the path that has second derivatives.
Q, K, V = floats(N, 2, 5, 4), floats(N, 2, 7, 4), floats(N, 2, 7, 3)
TABLE, FLAT, OFFSETS = floats(6, 5), exactly([1, 2, 2, 5, 0, 2, 4], "int64"), exactly([0, 3, 3, 5], "int64")
PROJECTED = (floats(3, 2, 4), floats(5, 2, 4), floats(12, 4, low=-1, high=1), floats(12), floats(4, 4))
BLIND_ROW = [[-math.inf] * 7, *[[0.5, -math.inf, 1, 0, 0, 2, -math.inf]] * 4]
CASES = [
    Case("attention", attend(), Q, K, V, dtypes=HALVES),
    Case("attention causal", attend(is_causal=True, scale=0.3), Q, K, V),
    Case("attention causal, few keys", attend(is_causal=True), K, Q, floats(N, 2, 5, 3)),
    Case("attention one query", attend(), floats(N, 2, 1, 4), K, V, bools(N, 1, 1, 7)),
    Case("attention no keys", attend(), floats(2, 5, 4), floats(2, N, 4), floats(2, N, 3)),
    Case("attention bool mask", attend(), Q, K, V, bools(5, 7)),
    Case("attention mask of queries", attend(), Q, K, V, bools(5, 1)),
    Case("attention learned mask", attend(), Q, K, V, floats(2, 5, 7)),
    Case("attention blind query", attend(), Q, K, V, exactly(BLIND_ROW)),
    Case("attention 2d", attend(), floats(5, 4), floats(7, 4), floats(7, 3), floats(7)),
    Case("attention 3d", changed_in_place, floats(N, 5, 4), floats(N, 7, 4), floats(N, 7, 4)),
    Case("attention 5d", attend(), floats(2, 3, 2, 5, 4), floats(3, 1, 7, 4), floats(7, 3), floats(3, 1, 1, 7)),
    Case("attention grouped", attend(enable_gqa=True), floats(N, 6, 5, 4), K, V),
    Case("attention unevenly grouped", attend(enable_gqa=True), floats(N, 6, 5, 4), K, floats(N, 3, 7, 3)),
    Case("attention deep", attend(), floats(2, 520, low=-1, high=1), floats(3, 520, low=-1, high=1), floats(3, 2)),
    Case("attention heads last", heads_last, floats(240), second=False),
    Error("attention depths", attend(), Q, V, V, says=r"\[3, 2, 7, 3\]"),
    Error("attention lengths", attend(), Q, K, floats(N, 2, 6, 3), says=r"\[3, 2, 6, 3\]"),
    Error("attention heads", attend(), floats(3, 6, 5, 4), K, V, says="6.*2"),
    Error("attention groups", attend(enable_gqa=True), floats(3, 5, 5, 4), K, V, says=r"\(2\).*\(5\)"),
    Error("attention mask shape", attend(), Q, K, V, floats(2, 3, 2, 5, 7), says=r"\[2, 3, 2, 5, 7\]"),
    Error("attention mask dtype", attend(), Q, K, V, ints(5, 7, high=2), says="int64"),
    Error("attention dtypes", attend(), Q, K, floats(3, 2, 7, 3, dtype="float64"), says="float64"),
    Error("attention dropout", attend(dropout_p=1.5), Q, K, V, says="1.5"),
    Case("multi-head weights", multi_head(average_attn_weights=False), *PROJECTED),
    Case(
        "multi-head masks",
        multi_head(extras=["attn_mask", "key_padding_mask"]),
        *PROJECTED,
        floats(4, 3, 5),
        floats(2, 5),
    ),
    Case(
        "multi-head static", multi_head(extras=["static_k", "static_v"]), *PROJECTED, floats(4, 6, 2), floats(4, 6, 2)
    ),
    Error("multi-head mask", multi_head(extras=["attn_mask"]), *PROJECTED, floats(3, 4), says=r"\(3, 4\).*\(3, 5\)"),
    Error("multi-head padding", multi_head(extras=["key_padding_mask"]), *PROJECTED, bools(5, 2), says=r"\(5, 2\)"),
    Error("multi-head hint", multi_head(is_causal=True), *PROJECTED, says="attn_mask"),
    Error("multi-head width", multi_head(), floats(3, 2, 6), *PROJECTED[1:], says="4, but got 6"),
    Case("bilinear", functional("bilinear"), floats(N, 2, 4), floats(N, 2, 5), floats(3, 4, 5), floats(3)),
    Case("bilinear wide", functional("bilinear"), floats(4), floats(2), floats(6, 4, 2), floats(6)),
    Error("bilinear batches", functional("bilinear"), floats(2, 4), floats(1, 5), floats(3, 4, 5), says=r"\[1, 5\]"),
    Case("embedding", functional("embedding"), ints(N, 4, high=6), TABLE, dtypes=HALVES),
    Case("embedding scalar", functional("embedding"), exactly(2, "int32"), TABLE),
    Case("embedding padded", functional("embedding", padding_idx=-4), FLAT, TABLE, dtypes=HALVES),
    Case("embedding by frequency", functional("embedding", 5, scale_grad_by_freq=True), FLAT, TABLE, second=False),
    Case("embedding max_norm", functional("embedding", max_norm=6.0, norm_type=1), FLAT, TABLE),
    Error("embedding too high", functional("embedding"), exactly([6], "int64"), TABLE, says="got 6.*6 rows"),
    Error("embedding negative", functional("embedding"), exactly([-1], "int64"), TABLE, says="got -1"),
    Error("embedding of floats", functional("embedding"), floats(2), TABLE, says="float32"),
    Error("embedding padding", functional("embedding", 6), FLAT, TABLE, says="6"),
    Case("bag weighted", bag(mode="sum", padding_idx=2), FLAT, TABLE, OFFSETS, floats(7), second=False),
    Error("bag index", bag(), exactly([[6]], "int64"), TABLE, says="got 6"),
    Error("bag first offset", bag(), FLAT, TABLE, exactly([1, 3], "int64"), says="start at 0"),
    Error("bag last offset", bag(), FLAT, TABLE, exactly([0, 8], "int64"), says="length 7"),
    Error("bag without offsets", bag(), FLAT, TABLE, says="offsets"),
    Error("bag weighted mean", bag(), FLAT, TABLE, OFFSETS, floats(7), says="mean"),
    Case("one_hot", functional("one_hot", 7), ints(N, 2, high=5)),
    Case("one_hot inferred", functional("one_hot"), ints(N, 2, 2, high=5)),
    Error("one_hot range", functional("one_hot", 3), exactly([3], "int64"), says="got 3"),
    Error("one_hot negative", functional("one_hot"), exactly([-2], "int64"), says="got -2"),
]
for mode in ("sum", "mean", "max"):
    CASES += [
        Case(f"bag {mode}", bag(mode=mode), ints(N, 4, high=6), floats(6, 19), second=False, dtypes=HALVES),
        Case(f"bag {mode} padded", bag(mode=mode, padding_idx=2), FLAT, TABLE, OFFSETS, second=False),
        Case(f"bag {mode} max_norm", bag(mode=mode, max_norm=4.0), FLAT, TABLE, OFFSETS, second=False),
        Case(
            f"bag {mode} last offset",
            bag(mode=mode, include_last_offset=True),
            FLAT,
            TABLE,
            exactly([0, 0, 4, 7], "int64"),
            second=False,
        ),
    ]
