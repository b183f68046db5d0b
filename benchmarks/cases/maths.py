import functools

from harness import Bench, floats, ints, op


def forward(name, function, *shapes):
    """`function(T, *tensors)` without gradients."""

    def build(T):
        inputs = [floats(T, *shape, seed=seed) for seed, shape in enumerate(shapes)]
        return lambda: function(T, *inputs)

    return op(name, function, *shapes)._replace(build=build)


def on_labels(name, function, count, kinds):
    return Bench(f"{name} {count}", lambda T: functools.partial(function, T, ints(T, kinds, count)))


SMALL, LARGE = (8, 37), (777, 1000)
CASES = [
    op(name, function, shape)
    for shape in (SMALL, LARGE)
    for name, function in {
        "sin": lambda T, x: x.sin(),
        "atan2": lambda T, x: x.atan2(x + 1),
        "pow": lambda T, x: x.abs() ** 1.7,
        "erfc": lambda T, x: x.erfc(),
        "erfinv": lambda T, x: (x * 0.15).erfinv(),
        "logaddexp": lambda T, x: x.logaddexp(-x),
        "mean rows": lambda T, x: x.mean(-1),
        "var rows": lambda T, x: x.var(-1),
        "std columns": lambda T, x: x.std(0),
        "norm": lambda T, x: x.norm(),
        "norm rows": lambda T, x: x.norm(dim=-1),
        "logsumexp": lambda T, x: x.logsumexp(-1),
        "amax": lambda T, x: x.amax(-1),
        "prod": lambda T, x: x.prod(0) if len(x) < 10 else (x * 0.01 + 1).prod(0),
        "max rows": lambda T, x: x.max(-1),
        "max columns": lambda T, x: x.max(0),
        "cumsum rows": lambda T, x: x.cumsum(-1),
        "cumsum columns": lambda T, x: x.cumsum(0),
        "cummax": lambda T, x: x.cummax(-1),
        "sort": lambda T, x: x.sort(),
        "topk": lambda T, x: x.topk(5),
        "median": lambda T, x: x.median(-1),
    }.items()
]
CASES += [
    forward(name, function, shape)
    for shape in (SMALL, LARGE, (50_000, 10))
    for name, function in {
        "sum": lambda T, x: x.sum(),
        "sum rows": lambda T, x: x.sum(1),
        "sum columns": lambda T, x: x.sum(0),
        "argmax": lambda T, x: x.argmax(1),
        "count true": lambda T, x: (x > 0).sum(),
        "any": lambda T, x: (x > 3).any(1),
    }.items()
]
CASES += [
    op("var_mean channels", lambda T, x: T.var_mean(x, (0, 2, 3)), (16, 37, 28, 28)),
    op("max channels", lambda T, x: x.max(1), (16, 37, 28, 28)),
    op("topk experts", lambda T, x: x.topk(2), (4096, 8)),
    op("cumprod", lambda T, x: (x * 0.01 + 1).cumprod(-1), (1024, 64)),
    op("logcumsumexp", lambda T, x: x.logcumsumexp(-1), (256, 200)),
    op("cdist", lambda T, a, b: T.cdist(a, b), (300, 77), (500, 77)),
    op("cdist 1", lambda T, a, b: T.cdist(a, b, 1), (200, 77), (300, 77)),
    forward("topk vocabulary", lambda T, x: x.topk(50), (4, 50_257)),
    forward("argsort", lambda T, x: x.argsort(stable=True), (200_000,)),
    forward("quantile", lambda T, x: x.quantile(0.9), (100_000,)),
    forward("bucketize", lambda T, x: T.bucketize(x, T.arange(-3, 3, 0.01)), (100_000,)),
    on_labels("unique", lambda T, x: x.unique(return_inverse=True, return_counts=True), 100_000, 1000),
    on_labels("bincount", lambda T, x: x.bincount(), 100_000, 1000),
]
