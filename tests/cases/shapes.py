import numpy as np

from oracle import ALL_DTYPES, Case, Error, N, bools, floats, ints

X = floats(N, 4, 5)
FULL = floats(3, 4, 5)


def assigned(key, value=None):
    def assign(T, x, *others):
        y = x.clone()
        y[key(*others) if callable(key) else key] = others[-1] if value is None else value
        return y

    return assign


def through_view(T, x, v):
    y = x * 1
    earlier = y[:, 1:3]
    y.transpose(0, 2)[1].mul_(v)
    y[:, 2] += 1
    return y, earlier * 2, earlier.unsqueeze(0).expand(2, *earlier.shape)


CASES = [
    Case(
        "reshape",
        lambda T, x: (x.reshape(-1, 10), x.flatten(), x.flatten(1), T.reshape(x, (20, len(x)))),
        X,
        dtypes=ALL_DTYPES,
    ),
    Case("view", lambda T, x: x.contiguous().view(-1, 2, 10), X),
    Case("squeeze", lambda T, x: (x.unsqueeze(-1), x.squeeze(), x.squeeze(1), x.squeeze((0, 1))), floats(N, 1, 2, 1)),
    Case(
        "permute",
        lambda T, x: (x.permute(2, 0, 1), x.transpose(0, -1), x.mT, x.movedim(0, 2), x[:, 0].t(), x[:, 0].T),
        X,
    ),
    Case("expand", lambda T, x: x.expand(2, -1, 4, 5), floats(N, 1, 5), dtypes=("bfloat16",)),
    Case("narrow", lambda T, x: (x.narrow(1, -3, 2), x.select(2, -1)), X),
    Case("clone", lambda T, x: (x.clone(), x.contiguous()), X, dtypes=ALL_DTYPES),
    Case("transposing copy", lambda T, x: x.permute(2, 0, 1).contiguous(), floats(3, 37, 70), dtypes=ALL_DTYPES),
    Case("crossed layouts", lambda T, a, b: a * b.t(), floats(37, 70), floats(70, 37)),
    Case("cat", lambda T, a, b: (T.cat([a, b, a], 1), T.cat([a, T.empty(0)])), X, floats(N, 2, 5), dtypes=("int64",)),
    Case("stack", lambda T, a, b: (T.stack([a, b]), T.stack([a, b], -1)), X, X),
    Case("split", lambda T, x: (x.split(3, 1), x.split([1, 4], 2)[1], x.chunk(2, -1), x.unbind(1), list(x)), X),
    Case("basic index", lambda T, x: (x[:, 1], x[..., ::2], x[None, :, -1, 1:4], x[:, T.tensor(2)], x[:, :100]), X),
    Case(
        "tensor index",
        lambda T, x, i: (x[i], x[:, i], x[i, :, i], x[:, i, i[:1]], x[0, :, i], x[..., i.int()]),
        FULL,
        ints(N, 2, low=-3, high=3),
        dtypes=("float16", "bool"),
    ),
    Case("list index", lambda T, x: (x[[0, 0, 2]], x[:, [1], [0, 4]], x[np.array([1, 2])], x[True], x[[]]), FULL),
    Case("mask index", lambda T, x, mask: (x[mask], x[:, mask[0]], mask.nonzero(), T.where(mask)), FULL, bools(3, 4)),
    Case("assign slice", assigned((slice(None), slice(1, 3))), X, floats(1, 1, 1, 5)),
    Case("assign number", assigned((..., 0), 7), X, dtypes=ALL_DTYPES),
    Case("assign at indices", assigned((slice(None), [3, 0])), X, floats(2, 1)),
    Case("assign under mask", assigned(lambda mask: mask, 1.5), FULL, bools(3, 4)),
    Case("assign under mask a tensor", assigned(lambda mask, _: mask), FULL, bools(3, 4), floats(5)),
    Case("write through a view", through_view, X, floats(N)),
    Case("gather", lambda T, x, index: x.gather(1, index), X, ints(N, 6, 2, high=4), dtypes=("int64",)),
    Case(
        "filled",
        lambda T, x: (T.zeros_like(x), x.new_ones(2, 3), T.full_like(x, 1), T.full((2,), 3), T.ones(0, 2)),
        X,
        dtypes=ALL_DTYPES,
    ),
    Case("arange", lambda T: (T.arange(5), T.arange(1, 2, 0.3), T.arange(9, 0, -2, dtype=T.float64), T.arange(0))),
    Case(
        "tensor",
        lambda T: [T.tensor(data) for data in ([1, 2.5], [[True]], 3, [], np.arange(3.0), [T.tensor(1), 2], range(3))],
    ),
    Error("reshape size", lambda T, x: x.reshape(7, -1), FULL, says=r"\[7, -1\].*60"),
    Error("view strides", lambda T, x: x.mT.view(-1), FULL, says="reshape"),
    Error("dimension", lambda T, x: x.transpose(0, 3), FULL, says=r"\[-3, 2\].*3"),
    Error("expand size", lambda T, x: x.expand(3, 4, 6), FULL, says=r"\(6\).*\(5\)"),
    Error("cat sizes", lambda T, x: T.cat([x, x[:, :2]]), FULL, says=r"\[3, 4, 5\].*\[3, 2, 5\]"),
    Error("stack sizes", lambda T, x: T.stack([x, x[0]]), FULL, says=r"\[3, 4, 5\].*\[4, 5\]"),
    Error("split sizes", lambda T, x: x.split([1, 1]), FULL, says=r"3.*\[1, 1\]"),
    Error("index range", lambda T, x: x[:, 4], FULL, says="index 4.*size 4"),
    Error("tensor index range", lambda T, x: x[:, [0, -5]], FULL, says="index -5.*dimension 1.*size 4"),
    Error("assign range", assigned([3], 1), FULL, says="index 3.*size 3"),
    Error("too many indices", lambda T, x: x[0, 0, 0, 0], FULL, says="dimension 3"),
    Error("float index", lambda T, x: x[x], FULL, says="float32"),
    Error("falling slice", lambda T, x: x[::-1], FULL, says="-1"),
    Error("mask shape", lambda T, x, mask: x[mask], FULL, bools(4), says=r"\[4\].*\[3, 4, 5\]"),
    Error("assign shape", assigned(0), FULL, floats(3), says=r"\[3\].*\[4, 5\]"),
    Error("gather range", lambda T, x: x.gather(0, T.tensor([3])), floats(3), says="index 3.*size 3"),
    Error("negative size", lambda T: T.zeros(2, -1), says="-1"),
    Error("ragged", lambda T: T.tensor([[1], [1, 2]]), says="shape"),
    Error("item", lambda T, x: x.item(), FULL, says="60"),
]
