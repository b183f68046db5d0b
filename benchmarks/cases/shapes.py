from harness import Bench, floats, forward_and_backward, ints, op


def indexed(name, function, shape, high, index_shape, source_shape=None):
    """`function(x, index)` or `function(x, index, source)`, forward and backward."""

    def build(T):
        sources = [floats(T, *source_shape, seed=1, requires_grad=True)] if source_shape else []
        x, index = floats(T, *shape, requires_grad=True), ints(T, high, *index_shape)
        return forward_and_backward(T, function, x, index, *sources)

    return Bench(f"{name} {'x'.join(map(str, shape))}", build)


def untracked(name, function, *shapes, compared=True):
    def build(T):
        inputs = [floats(T, *shape, seed=seed) for seed, shape in enumerate(shapes)]
        return lambda: function(T, *inputs)

    return Bench(name, build, compared)


def drawn(name, function, *shapes):
    return untracked(name, function, *shapes, compared=False)


SMALL = (8, 37)

CASES = [
    indexed("gather 1", lambda x, i: x.gather(1, i), SMALL, 37, (8, 1)),
    indexed("gather 1", lambda x, i: x.gather(1, i), (500, 777), 777, (500, 300)),
    indexed("gather 0", lambda x, i: x.gather(0, i), (500, 777), 500, (300, 777)),
    indexed("scatter_add 1", lambda x, i, s: x.scatter_add(1, i, s), (500, 777), 777, (500, 300), (500, 300)),
    indexed("index_select 0", lambda x, i: x.index_select(0, i), SMALL, 8, (5,)),
    indexed("index_select 0", lambda x, i: x.index_select(0, i), (5000, 77), 5000, (20000,)),
    indexed("index_select 2", lambda x, i: x.index_select(2, i), (30, 37, 300), 300, (200,)),
    indexed("index_add 0", lambda x, i, s: x.index_add(0, i, s), (5000, 77), 5000, (20000,), (20000, 77)),
    indexed("x[i]", lambda x, i: x[i], SMALL, 8, (5,)),
    indexed("x[:, i]", lambda x, i: x[:, i], (30, 300, 37), 300, (200,)),
    indexed("x[i, i]", lambda x, i: x[i, i], SMALL, 8, (8,)),
    indexed("x[i, i]", lambda x, i: x[i, i], (500, 500), 500, (100000,)),
    op("x[x > 0]", lambda T, x: x[x > 0], (500, 777)),
    op("x[:, 1:]", lambda T, x: x[:, 1:], (500, 777)),
    op("cat", lambda T, a, b: T.cat([a, b], 1), SMALL, SMALL),
    op("cat", lambda T, a, b: T.cat([a, b], 1), (16, 37, 28, 28), (16, 64, 28, 28)),
    op("flip", lambda T, x: x.flip(-1), (64, 3, 77, 77)),
    op("flip pixels", lambda T, x: x.flip(1), (224, 224, 3)),
    op("roll", lambda T, x: x.roll((3, 3), (1, 2)), (8, 28, 28, 96)),
    op("repeat", lambda T, x: x.repeat(4, 1, 2), (8, 77, 96)),
    op("repeat_interleave", lambda T, x: x.repeat_interleave(4, 1), (8, 3, 77, 64)),
    op("repeat_interleave last", lambda T, x: x.repeat_interleave(2, -1), (64, 77, 64)),
    op("unbind and stack", lambda T, x: T.stack(x.unbind(1), 1), (32, 77, 64)),
    op("tril", lambda T, x: x.tril(), (12, 200, 200)),
    op("unfold", lambda T, x: x.unfold(1, 8, 4), (64, 1000)),
    untracked("slice small", lambda T, x: x[:, 1:], SMALL),
    untracked("select small", lambda T, x: x[3], SMALL),
    untracked("view small", lambda T, x: x.view(2, -1), SMALL),
    untracked("transpose small", lambda T, x: x.transpose(0, 1), SMALL),
    untracked("permute small", lambda T, x: x.permute(1, 0), SMALL),
    untracked("unsqueeze small", lambda T, x: x.unsqueeze(1), SMALL),
    untracked("expand small", lambda T, x: x.expand(3, -1, -1), SMALL),
    untracked("chunk small", lambda T, x: x.chunk(4, 1), SMALL),
    untracked("cat small", lambda T, x: T.cat([x, x], 1), SMALL),
    untracked("clone small", lambda T, x: x.clone(), SMALL),
    untracked("flip small", lambda T, x: x.flip(1), SMALL),
    untracked("stack 256 images", lambda T, *xs: T.stack(xs), *[(1, 28, 28)] * 256),
    untracked("stack 256 labels", lambda T, *xs: T.stack(xs), *[()] * 256),
    untracked("stack 32 images", lambda T, *xs: T.stack(xs), *[(3, 77, 77)] * 32),
    untracked("zeros small", lambda T: T.zeros(SMALL)),
    untracked("ones small", lambda T: T.ones(SMALL)),
    untracked("zeros_like small", lambda T, x: T.zeros_like(x), SMALL),
    untracked("arange small", lambda T: T.arange(77)),
    untracked("tensor small", lambda T: T.tensor([1.0, 2.0, 3.0])),
    untracked("zeros large", lambda T: T.zeros(1000, 777)),
    drawn("rand small", lambda T: T.rand(SMALL)),
    drawn("rand large", lambda T: T.rand(1000, 777)),
    drawn("randn small", lambda T: T.randn(SMALL)),
    drawn("randn large", lambda T: T.randn(1000, 777)),
    drawn("randint large", lambda T: T.randint(1000, (100000,))),
    drawn("bernoulli large", lambda T, x: x.bernoulli_(0.3), (300, 777)),
    drawn("multinomial", lambda T, x: x.abs().multinomial(1), (4, 30000)),
]
