import functools

import numpy as np

from harness import Bench, floats, forward_and_backward, ints, layer


def attend(name, queries, keys=None, compared=True, mask=None, **options):
    def build(T):
        shapes = (queries, keys or queries, keys or queries)
        inputs = [floats(T, *shape, seed=seed, requires_grad=True) for seed, shape in enumerate(shapes)]
        visible = mask and T.tensor(mask(queries[0], queries[-2]))
        function = functools.partial(T.nn.functional.scaled_dot_product_attention, attn_mask=visible, **options)
        return forward_and_backward(T, function, *inputs)

    return Bench(f"attention {name} {'x'.join(map(str, queries))}", build, compared)


def padding(batch, length):
    return np.arange(length) < np.linspace(length / 2, length, batch).reshape(-1, 1, 1, 1)


def scattered(batch, length):
    return np.random.default_rng(0).random((length, length)) < 0.8


def decode(batch, heads, keys, depth):
    def build(T):
        q, k, v = (floats(T, batch, heads, length, depth, seed=seed) for seed, length in enumerate((1, keys, keys)))
        return lambda: T.nn.functional.scaled_dot_product_attention(q, k, v)

    return Bench(f"attention of one query {batch}x{heads}x{keys}x{depth}", build)


def self_attention(shape, heads, need_weights=False, **options):
    def build(T):
        T.manual_seed(0)
        module, x = T.nn.MultiheadAttention(shape[-1], heads, **options), floats(T, *shape, requires_grad=True)
        parameters = list(module.parameters())
        return forward_and_backward(T, lambda x: module(x, x, x, need_weights=need_weights), x, parameters=parameters)

    return Bench(f"MultiheadAttention {'with weights ' * need_weights}{'x'.join(map(str, shape))}", build)


def lookup(kind, rows, width, shape, **options):
    def build(T):
        T.manual_seed(0)
        module = getattr(T.nn, kind)(rows, width, **options)
        return forward_and_backward(T, module, ints(T, rows, *shape), parameters=[module.weight])

    return Bench(f"{kind} {rows}x{width} at {'x'.join(map(str, shape))} {options or ''}", build)


def sparse_step(optimizer, rows, width, count):
    def build(T):
        module = T.nn.Embedding.from_pretrained(T.ones(rows, width), freeze=False, sparse=True)
        stepper, indices = getattr(T.optim, optimizer)(module.parameters()), ints(T, rows, count)

        def step():
            stepper.zero_grad()
            module(indices).square().sum().backward()
            stepper.step()

        return step

    return Bench(f"sparse {optimizer} step {rows}x{width} at {count}", build, False)


def one_hot(classes, count):
    def build(T):
        labels = ints(T, classes, count)
        return lambda: T.nn.functional.one_hot(labels, classes)

    return Bench(f"one_hot {count}x{classes}", build)


CASES = [
    attend("plain", (1, 2, 10, 8)),
    attend("plain", (8, 12, 77, 64)),
    attend("plain", (64, 3, 17, 37)),
    attend("plain", (1, 2, 1500, 128)),
    attend("causal", (4, 6, 256, 32), is_causal=True),
    attend("causal", (1, 4, 1024, 64), is_causal=True),
    attend("padded", (8, 4, 200, 48), mask=padding),
    attend("masked", (8, 4, 200, 48), mask=scattered),
    attend("dropout", (8, 4, 200, 48), dropout_p=0.1, compared=False),
    attend("grouped", (2, 8, 300, 64), (2, 2, 300, 64), enable_gqa=True),
    attend("few queries", (16, 8, 3, 64), (16, 8, 200, 64)),
    decode(1, 4, 30, 16),
    decode(4, 12, 500, 64),
    self_attention((10, 2, 16), 2),
    self_attention((16, 77, 256), 8, batch_first=True),
    self_attention((77, 16, 256), 8, need_weights=True),
    layer("TransformerEncoderLayer", lambda nn: nn.TransformerEncoderLayer(32, 2, 64, 0.0), (10, 2, 32)),
    layer("TransformerEncoderLayer", lambda nn: nn.TransformerEncoderLayer(200, 4, 600), (70, 12, 200), compared=False),
    layer(
        "TransformerDecoderLayer", lambda nn: nn.TransformerDecoderLayer(192, 6, 512, 0.0), (45, 9, 192), (77, 9, 192)
    ),
    layer("Bilinear", lambda nn: nn.Bilinear(7, 9, 3), (8, 7), (8, 9)),
    layer("Bilinear", lambda nn: nn.Bilinear(100, 77, 90), (256, 100), (256, 77)),
    lookup("Embedding", 100, 16, (4, 7)),
    lookup("Embedding", 20000, 300, (32, 77), padding_idx=0),
    lookup("Embedding", 65, 384, (64, 256)),
    lookup("EmbeddingBag", 100, 16, (4, 7)),
    lookup("EmbeddingBag", 50000, 64, (512, 37)),
    lookup("EmbeddingBag", 50000, 37, (512, 37), mode="max"),
    sparse_step("SparseAdam", 500000, 64, 4096),
    sparse_step("SGD", 500000, 64, 4096),
    one_hot(10, 32),
    one_hot(1000, 4096),
]
