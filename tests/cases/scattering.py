from oracle import Case, Error, N, bools, exactly, floats, ints

X = floats(N, 4, 5)
FULL = floats(3, 4, 5)
DISTINCT = exactly([3, 0, 2], "int64")
WITH_ZEROS = exactly([[0.0, 2.0, 3.0, 0.0, 0.0, 4.0, 5.0]])
GROUPS = exactly([[0, 0, 0, 1, 1, 2, 2]], "int64")


def reduced(reduce):
    def scatter(T, x, index, src):
        return [x.scatter_reduce(1, index, src, reduce, include_self=keep) for keep in (True, False)]

    return Case(f"scatter_reduce {reduce}", scatter, X, ints(N, 6, 4, high=4), floats(N, 6, 4), dtypes=("int64",))


def in_a_view(T, x, index, src):
    y = x * 1
    y[:, :, 1:].index_add_(1, index, src, alpha=2)
    y.transpose(0, 1).index_fill_(0, index[:1], 3)
    return y


CASES = [
    Case("gather", lambda T, x, i: [x.gather(dim, i) for dim in range(3)], FULL, ints(2, 3, 4, high=3)),
    Case("gather scalar", lambda T, x: (x.gather(0, T.tensor(0)), x.gather(0, T.tensor([0, 0]))), floats()),
    Case(
        "index_select",
        lambda T, x, i: [x.index_select(dim, i) for dim in (1, -1)] + [x.index_select(1, i[0].int())],
        X,
        ints(7, high=4),
        dtypes=("bfloat16", "bool"),
    ),
    Case(
        "scatter",
        lambda T, x, i, src: x.scatter(1, i.view(1, 3, 1).expand(2, 3, 4), src),
        FULL,
        DISTINCT,
        floats(2, 3, 4),
    ),
    Case("scatter number", lambda T, x, i: x.scatter(2, i, 1.0), X, ints(N, 2, 3, high=5), dtypes=("int64", "bool")),
    Case(
        "scatter with a larger source",
        lambda T, x, i, src: [x.scatter(0, i, src, reduce=reduce) for reduce in ("add", "multiply")],
        floats(3, 4, tracked=False),
        ints(5, 2, high=3),
        floats(6, 4, tracked=False),
    ),
    Case(
        "scatter_add",
        lambda T, x, i, src: [x.scatter_add(dim, i, src) for dim in (1, 2)],
        X,
        ints(N, 4, 5, high=4),
        X,
        dtypes=("float16", "int64", "bool"),
    ),
    *map(reduced, ["sum", "prod", "mean", "amax", "amin"]),
    Case(
        "product with zeros",
        lambda T, x, i, src: x.scatter_reduce(1, i, src, "prod"),
        exactly([[2.0, 3.0, 0.0]]),
        GROUPS,
        WITH_ZEROS,
        second=False,
    ),
    Case(
        "tied maxima",
        lambda T, x, i, src: x.scatter_reduce(1, i, src, "amax"),
        exactly([[3.0, 0, 1]]),
        GROUPS,
        WITH_ZEROS,
    ),
    Case("index_add", lambda T, x, i, src: x.index_add(2, i, src), X, ints(9, high=5), floats(N, 4, 9)),
    Case("index_copy", lambda T, x, i, src: x.index_copy(1, i, src), X, DISTINCT, floats(N, 3, 5)),
    Case("index_fill", lambda T, x, i, v: (x.index_fill(1, i, 2), x.index_fill(2, i, v)), X, ints(6, high=4), floats()),
    Case(
        "index_reduce", lambda T, x, i, src: x.index_reduce(1, i, src, "mean"), FULL, ints(6, high=4), floats(3, 6, 5)
    ),
    Case("in a view", in_a_view, X, ints(6, high=4), floats(N, 6, 4)),
    Case(
        "index_put",
        lambda T, x, i, v: (x.index_put((i, i), v, accumulate=True), x.index_put((x[..., 0] > 0,), v)),
        FULL,
        ints(7, low=-3, high=3),
        floats(5),
    ),
    Case("take", lambda T, x, i: x.take(i), FULL, ints(N, 2, low=-60, high=60)),
    Case("put", lambda T, x, i, v: x.put(i, v, accumulate=True), FULL, ints(2, 4, high=9), floats(2, 4)),
    Case(
        "take_along_dim",
        lambda T, x, i: (x.take_along_dim(i, 1), x.contiguous().take_along_dim(i.contiguous())),
        FULL,
        ints(1, 2, 5, high=4),
    ),
    Case("masked_select", lambda T, x, mask: x.masked_select(mask), X, bools(4, 1)),
    Case("masked_scatter", lambda T, x, mask, src: x.masked_scatter(mask, src), FULL, bools(4, 5), floats(8, 8)),
    Case("nonzero", lambda T, x: (x.relu().nonzero(), T.argwhere(x > 0), x.sum().nonzero()), X),
    Error("index_select range", lambda T, x: x.index_select(0, T.tensor([3])), FULL, says="index 3.*size 3"),
    Error("index_select negative", lambda T, x: x.index_select(0, T.tensor([-1])), FULL, says="index -1"),
    Error("index_select matrix", lambda T, x: x.index_select(0, T.tensor([[0]])), FULL, says=r"\[1, 1\]"),
    Error(
        "gather shape", lambda T, x, i: x.gather(0, i), FULL, ints(1, 5, 1, high=2), says=r"\[1, 5, 1\].*\[3, 4, 5\]"
    ),
    Error("scatter range", lambda T, x: x.scatter(0, T.tensor([-1]), 1.0), floats(3), says="index -1.*size 3"),
    Error("scatter source", lambda T, x: x.scatter(0, T.tensor([0, 1]), x[:1]), floats(3), says=r"\[2\].*\[1\]"),
    Error("scatter dtype", lambda T, x: x.scatter(0, T.tensor([0]), x.double()), floats(3), says="float32.*float64"),
    Error("index_add shape", lambda T, x: x.index_add(0, T.tensor([0]), x), FULL, says=r"\[1, 4, 5\].*\[3, 4, 5\]"),
    Error("reduction name", lambda T, x: x.scatter_reduce(0, T.tensor([0]), x, "mode"), floats(3), says="mode"),
    Error("few elements", lambda T, x: x.masked_scatter(x == x, x[0]), FULL, says="60.*20"),
    Error("take range", lambda T, x: x.take(T.tensor(60)), FULL, says="index 60.*size 60"),
]
