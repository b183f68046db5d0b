import math

from oracle import ALL_DTYPES, HALVES, Case, Error, N, exactly, floats, ints

X = floats(N, 4, 70)


def reduction(name, dim):
    return lambda T, x: getattr(x, name)() if dim is None else getattr(x, name)(dim, keepdim=dim == 0)


CASES = []
for dim in (None, 0, -1, (0, 2), (1, 2)):
    for name in ("sum", "mean", "amax", "amin", "all", "any"):
        CASES += [Case(f"{name} {dim}", reduction(name, dim), X, dtypes=ALL_DTYPES if dim == 0 else ())]
for left, right in [
    ((N, 4), (4, 5)),
    ((4,), (4,)),
    ((N, 4), (4,)),
    ((4,), (2, 4, N)),
    ((2, N, 4), (4, 5)),
    ((2, 1, 5, N), (4, N, 2)),
    ((5, 4), (N, 4, 2)),
]:
    CASES += [
        Case(f"matmul {left} {right}", lambda T, a, b: a @ b, floats(*left), floats(*right), dtypes=("int64", *HALVES))
    ]

CASES += [
    Case("sum long", lambda T, x: (x.sum(), x.sum(0), x.sum(1), x.t().mean(-1)), floats(700, 131, low=0, high=1)),
    Case("sum dtype", lambda T, x: (x.sum(dtype=T.float64), T.sum(x, axis=1, keepdims=True)), X),
    Case("scalar", lambda T, x: (x.sum(0), x.mean(), x.max(0), x.argmax(), x.softmax(0)), floats()),
    Case(
        "extremes",
        lambda T, x: (x.max(), x.min(1), T.max(x, 2, True), x.argmax(), x.argmin(0, keepdim=True)),
        X,
        dtypes=("float16", "int64"),
    ),
    Case("ties", lambda T, x: (x.max(), x.amax(1), x.max(1), x.argmax(0)), exactly([[1.0, 3.0, 3.0], [3.0, 3.0, 2.0]])),
    Case(
        "nan",
        lambda T, x: (x.max(), x.amin(1), x.max(1), x.sum(0)),
        exactly([[1.0, math.nan], [math.inf, 2.0]], tracked=False),
    ),
    Case("softmax", lambda T, x: (x.softmax(1), T.log_softmax(x, -1), x.softmax(0, dtype=T.float64)), X),
    Case(
        "named products",
        lambda T, a, b: (a.bmm(b), a[0].mm(b[0]), a[0].mv(b[0, :, 0]), a[0, 0].dot(a[1, 1])),
        floats(2, 3, 4),
        floats(2, 4, N),
    ),
    Error("matmul shapes", lambda T, a: a @ a, floats(2, 3), says="2x3 and 2x3"),
    Error("matmul dtypes", lambda T, a: a @ a.double(), floats(3, 3), says="float32.*float64"),
    Error("bmm batch", lambda T, a: a.bmm(a[:1]), floats(2, 3, 3), says=r"\[2, 3, 3\].*\[1, 3, 3\]"),
    Error("integer mean", lambda T, x: x.mean(), ints(3, high=4), says="int64"),
    Error("repeated dim", lambda T, x: x.sum((0, -2)), floats(2, 3), says="dim 0"),
    Error("sum dim", lambda T, x: x.sum(2), floats(2, 3), says="got 2"),
]
