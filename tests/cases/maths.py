import math

from cases.elementwise import SPECIAL, in_place, method
from oracle import Case, Error, N, bools, exactly, floats, ints, positive

X = floats(N, 4, 19)
FULL = floats(3, 4, 19)
UNIT = floats(N, 19, low=-0.9, high=0.9)
SPECIALS = exactly(SPECIAL, tracked=False)
SPECIAL_COLUMN = exactly([[x] for x in SPECIAL], tracked=False)
TIES = exactly([[1.0, 3.0, 3.0, 0.0, -0.0], [2.0, 2.0, 2.0, 1.0, 2.0]])
HOLES = exactly([[1.0, math.nan, 5.0, 2.0], [4.0, 3.0, 0.5, -1.0], [math.nan, 7.0, math.inf, 6.0]], tracked=False)
ZEROS = exactly([[2.0, 0.0, 3.0, 1.5, -1.0], [0.0, 2.0, 0.0, 1.0, 4.0], [1.0, 2.0, -3.0, 0.5, 2.0]])


def methods(names, *args, **kwargs):
    return lambda T, x, *others: [getattr(x, name)(*others, *args, **kwargs) for name in names.split()]


def over(dims, function):
    return lambda T, x: [function(T, x, dim) for dim in dims]


def in_order(found):
    return found.values.sort().values, found.indices.sort().values


ELEMENTWISE = [
    Case("trigonometry", methods("tan asin acos atan sinc"), UNIT),
    Case("hyperbolic", methods("sinh cosh asinh atanh"), UNIT),
    Case("logarithms", methods("exp2 log2 log10 acosh"), positive(N, 19)),
    Case("error function", methods("erfc erfinv"), UNIT),
    # PyTorch's trigamma has only eight digits; test_vector_math.py checks ours.
    Case("gamma", methods("lgamma digamma"), exactly([0.01, 0.7, 2.5, 9.0, 400.0, -0.3, -6.25]), second=False),
    Case("units", methods("deg2rad rad2deg frac positive"), X),
    Case("to float", methods("atan log2"), positive(5), dtypes=("int64", "bfloat16")),
    Case("logit", lambda T, x: (x.logit(), T.logit(x, 0.3)), floats(N, 19, low=0.05, high=0.95)),
    Case("pairs", methods("atan2 logaddexp logaddexp2 hypot fmax fmin copysign"), floats(N, 19), floats(19)),
    Case("xlogy", lambda T, x, y: (x.xlogy(y), T.xlogy(2, y), T.xlogy(x * 0, y * 0).detach()), X, positive(19)),
    Case("scaled", lambda T, x, n: (x.ldexp(n), x.float_power(2), T.rsub(x, 1, alpha=2)), X, ints(19, high=5)),
    Case("special values", methods("signbit isposinf isneginf nan_to_num logit digamma lgamma"), SPECIALS),
    Case("special pairs", methods("logaddexp xlogy fmax fmin"), SPECIAL_COLUMN, SPECIALS),
    Case(
        "nan_to_num", method("nan_to_num", 2, 3, -4), exactly([1.0, math.nan, math.inf, -math.inf]), dtypes=("float16",)
    ),
    Case("heaviside", method("heaviside"), exactly([-1.0, 0.0, 2.0], tracked=False), floats(3, tracked=False)),
    Case("in place", lambda T, x: x.clone().atan_().nan_to_num_().cumsum_(1).sinh_(), UNIT),
    Case("contains", lambda T, x: (3 in x, 7 in x, x[0] in x), TIES),
    Error("maximum of a number", lambda T, x: T.maximum(x, 1), X, says="two tensors.*int"),
    Error("negated mask", lambda T, x: -x, bools(3), says="bool"),
]

REDUCTIONS = [
    *(
        Case(name, over((None, 0, -1, (0, 2)), lambda T, x, dim, name=name: getattr(T, name)(x, dim)), X)
        for name in "var std var_mean std_mean nansum count_nonzero".split()
    ),
    Case(
        "corrections",
        lambda T, x: (x.var(False), x.std(1, False, True), x.var(2, correction=2.5)),
        X,
        dtypes=("float16",),
    ),
    Case("mean alone", lambda T, x: T.var_mean(x, 1, keepdim=True)[1], X),
    Case("spread of one", lambda T, x: (x.var(1), x.std(1, correction=0)), floats(3, 1, tracked=False)),
    Case("spread of equals", lambda T, x: x.std(1), exactly([[2.0, 2.0], [1.0, 3.0]]), second=False),
    Case("spread with an offset", lambda T, x: (x + 1e4).var(-1), floats(2, 300, tracked=False)),
    Case(
        "logsumexp", over((0, -1, (0, 2)), lambda T, x, dim: x.logsumexp(dim, dim == 0)), X, dtypes=("int64", "float16")
    ),
    Case("logsumexp special", lambda T, a, b: (a + b).logsumexp(1, True), SPECIAL_COLUMN, floats(2, tracked=False)),
    Case("skipping nan", lambda T, x: (x.nansum(1), x.nanmean(0), x.nanmedian(1), x.nanmedian()), HOLES),
    Case("nanmean", method("nanmean", 1, True), X),
    Case("prod", lambda T, x: (x.prod(0), x.prod(-1, True), x[0:1, 0].prod()), X, dtypes=("int32",)),
    Case("prod with zeros", lambda T, x: (x.prod(1), x.prod(0), x[0:2:2].prod(), x.cumprod(1), x.cumprod(0)), ZEROS),
    Case("aminmax", lambda T, x: (x.aminmax(), x.aminmax(dim=1, keepdim=True)), floats(3, 4, 5, tracked=False)),
    Case("extremes", over((0, 1, 2), lambda T, x, dim: (x.max(dim), x.min(dim, True))), X, dtypes=("int64",)),
    Case(
        "cov",
        lambda T, x, f, a: (x.cov(), x.corrcoef(), x.cov(fweights=f, aweights=a)),
        floats(3, 9),
        ints(9, low=1, high=4),
        positive(9, tracked=False),
    ),
    Error("integer variance", lambda T, x: x.var(), ints(3, high=4), says="int64"),
]

NORMS = [
    *(
        Case(f"norm {p}", over((None, 1, (0, 2)), lambda T, x, dim, p=p: T.linalg.vector_norm(x, p, dim)), X)
        for p in (0, 1, 2, 3, 0.5, -1, math.inf, -math.inf)
    ),
    Case(
        "norm", lambda T, x: (x.norm(), T.norm(x, 1, -1, True), x.norm(dim=0, dtype=T.float64)), X, dtypes=("float16",)
    ),
    Case("norm of zeros", lambda T, x: (x.norm(dim=1), x.norm(3, 1)), exactly([[0.0, 0.0], [0.0, 2.0]]), second=False),
    Case("matrix norms", over(("fro", 1, -1, math.inf), lambda T, x, p: T.linalg.norm(x, p, (2, 0), True)), FULL),
    Case("singular norms", over(("nuc", 2, -2), lambda T, x, p: T.linalg.matrix_norm(x, p)), FULL, second=False),
    Case("dist", lambda T, a, b: (a.dist(b), a.renorm(2, 1, 14), a.clone().renorm_(1, 0, 120)), FULL, floats(19)),
    Case(
        "cdist",
        lambda T, a, b: [T.cdist(a, b, p) for p in (0, 1, 2, 3, math.inf)],
        floats(2, N, 19),
        floats(5, 19),
        second=False,
    ),
    Case("cdist by a product", lambda T, a, b: T.cdist(a, b), floats(2, 27, 5), floats(N, 5)),
    Error("narrowing norm", lambda T, x: T.linalg.vector_norm(x, dtype=T.float16), X, says="float32.*float16"),
    Error("cdist columns", lambda T, a, b: T.cdist(a, b), floats(2, 3), floats(2, 4), says=r"\[2, 3\].*\[2, 4\]"),
]

SCANS = [
    Case("cumsum", over((0, 1, 2), lambda T, x, dim: x.cumsum(dim)), X, dtypes=("bfloat16", "bool")),
    *(
        Case(name, over((0, 2), lambda T, x, dim, name=name: getattr(x, name)(dim)), X)
        for name in "cumprod cummax cummin logcumsumexp".split()
    ),
    Case("running ties", methods("cummax cummin", 1), TIES),
    Case("running nan", methods("cummax cummin cumsum", 1), HOLES),
    Case("diff", lambda T, x: (x.diff(), x.diff(2, 1, x[:, :1], x), x.diff(9, 1)), X, dtypes=("bool",)),
    Case("trapezoid", lambda T, y, x: (T.trapezoid(y, dx=2), T.trapezoid(y, x, dim=1)), X, floats(4)),
    Case("scalars", methods("cumsum cumprod cummax sort median mode prod logsumexp", 0), floats()),
]

ORDER = [
    Case("sort", over((0, 2), lambda T, x, dim: (x.sort(dim), x.sort(dim, True), x.argsort(dim), x.msort())), X),
    Case("stable", lambda T, x: x.sort(stable=True, descending=True), TIES, dtypes=("bool", "float16")),
    Case("sort nan", lambda T, x: (x.sort(), x.sort(descending=True), x.topk(2), x.median(1), x.median()), HOLES),
    Case("topk", lambda T, x: (x.topk(5), x.topk(2, 1, False), x.topk(0), in_order(x.topk(3, sorted=False))), X),
    Case("topk changed in place", lambda T, x: x.topk(2).values.mul_(2), X),
    Case("ranks", lambda T, x: (x.kthvalue(3), x.kthvalue(2, 1, True), x.median(1), x.median(0), x.median()), X),
    Case("median of ties", lambda T, x: (x.median(), x.mode(1).values.detach()), TIES, dtypes=("int64",)),
    *(
        Case(
            f"quantile {how}",
            method("quantile", 1, True, interpolation=how),
            FULL,
            exactly([0.0, 0.3, 0.9, 1.0], tracked=False),
        )
        for how in "linear lower higher midpoint nearest".split()
    ),
    Case("quantile of all", lambda T, x, q: (x.quantile(0.25), x.quantile(q)), FULL, exactly([0.3, 0.71])),
    Case("quantile nan", lambda T, x: (x[:2].quantile(0.4, 1), x[:2].nanquantile(0.4, 1)), HOLES),
    Error("too many", lambda T, x: x.topk(20), X, says="20.*19"),
    Error("quantile range", lambda T, x: x.quantile(1.5), X, says="1.5"),
]

SEARCHING = [
    Case(
        "unique",
        lambda T, x: (x.unique(), x.unique(True, True, True), x.unique_consecutive(True, True)),
        ints(N, 9, high=4),
    ),
    Case(
        "unique slices",
        over((0, 1), lambda T, x, dim: (x.unique(True, True, True, dim), x.unique_consecutive(True, True, dim))),
        bools(9, 3),
    ),
    Case(
        "isin",
        lambda T, a, b: (T.isin(a, b), T.isin(a, 2, invert=True), T.isin(1, b)),
        ints(N, 5, high=9),
        ints(4, high=9),
    ),
    Case("bincount", lambda T, x, w: (x.bincount(), x.bincount(w, 12)), ints(30, high=9), floats(30, tracked=False)),
    Case("histc", lambda T, x: (x.histc(7), x.histc(5, -1, 2)), floats(N, 50, tracked=False)),
    Case(
        "searchsorted",
        lambda T, s, x: [T.searchsorted(s, x, side=side, sorter=s.argsort()) for side in ("left", "right")],
        ints(2, 11, high=9),
        ints(2, N, high=9),
    ),
    Case(
        "bucketize",
        lambda T, x, edges: (T.bucketize(x, edges, out_int32=True), T.bucketize(0.5, edges, right=True)),
        SPECIALS,
        exactly([-1.0, 0.5, 0.5, 2.0]),
    ),
    Error("negative bin", lambda T, x: (x - 9).bincount(), ints(3, high=4), says="non-negative"),
    Error(
        "sorter range", lambda T, s, i: T.searchsorted(s, s, sorter=i + 5), floats(3), ints(3, high=3), says="out of"
    ),
]

EQUATIONS = {
    "ij,jk": [(N, 4), (4, 5)],
    "bhqd,bhkd->bhqk": [(2, N, 4, 5), (2, N, 6, 5)],
    "bij,bjk->kib": [(1, 3, N), (2, N, 5)],
    "...ij,...j->...i": [(2, 1, 3, 4), (N, 4)],
    "bi,oij,bj->bo": [(N, 4), (2, 4, 5), (N, 5)],
    "i,j->ji": [(N,), (4,)],
    "abc,cb": [(2, N, 4), (4, N)],
    "iij,jk->ik": [(3, 3, 4), (1, 5)],
    "ii": [(N, N)],
    "a...->": [(2, N, 4)],
    "aB,->Ba": [(2, N), ()],
}
PRODUCTS = [
    *(
        Case(f"einsum {text}", lambda T, *xs, text=text: T.einsum(text, *xs), *[floats(*shape) for shape in shapes])
        for text, shapes in EQUATIONS.items()
    ),
    Case(
        "einsum sublists",
        lambda T, a, b: T.einsum(a, [..., 0], b, [0, 30], [30, ...]),
        X,
        floats(19, 2),
        dtypes=("int64",),
    ),
    Case(
        "tensordot",
        lambda T, a, b: (T.tensordot(a, b), T.tensordot(a, b, ([2], [1])), a.inner(b.mT)),
        X,
        floats(4, 19, 2),
    ),
    Case(
        "addmm",
        lambda T, c, a, b: (
            c.addmm(a, b),
            c.addmm(a, b, beta=2, alpha=3),
            (c / 0).to(c.dtype).detach().addmm(a, b, beta=0),
        ),
        floats(5),
        floats(N, 4),
        floats(4, 5),
        dtypes=("int64",),
    ),
    Case("addmm_", in_place("addmm"), floats(N, 5), floats(N, 4), floats(4, 5)),
    Case("batched", methods("baddbmm addbmm", beta=0.5), floats(3, 1), floats(N, 3, 4), floats(N, 4, 5)),
    Case(
        "vectors",
        lambda T, m, u, v: (u.addmv(m, v), m.addr(u, v, alpha=2), u.outer(v), v.vdot(v), m.contiguous().kron(v)),
        floats(N, 4),
        floats(N),
        floats(4),
    ),
    Case(
        "cross",
        lambda T, a, b: (a.cross(b, 1), T.linalg.cross(a, b, dim=1), T.linalg.vecdot(a, b)),
        floats(N, 3, 2),
        floats(1, 3, 2),
    ),
    Case(
        "squares",
        lambda T, m: (m.trace(), m.matrix_power(0).detach(), m.matrix_power(5), m.__rmatmul__(m.t())),
        floats(3, 3),
    ),
    Case("multi_dot", lambda T, *xs: T.linalg.multi_dot(xs), floats(4), floats(4, 9), floats(9, 2), floats(2, 5)),
    Error("einsum sizes", lambda T, a: T.einsum("ij,jk", a, a), floats(2, 3), says="subscript j"),
    Error("einsum rank", lambda T, a: T.einsum("ijk", a), floats(2, 3), says=r"ijk.*\[2, 3\]"),
    Error("einsum output", lambda T, a: T.einsum("ij->k", a), floats(2, 3), says="subscript k"),
    Error("addmm shape", lambda T, c, a: c.addmm(a, a), floats(3, 2, 2), floats(2, 2), says=r"\[3, 2, 2\]"),
]

CASES = ELEMENTWISE + REDUCTIONS + NORMS + SCANS + ORDER + SEARCHING + PRODUCTS
