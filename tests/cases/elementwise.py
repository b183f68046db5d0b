import math
import operator

from oracle import ALL_DTYPES, HALVES, Case, Error, N, bools, exactly, floats, ints, positive

SPECIAL = [0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, 1e-40, 100.0, -100.0, 0.5, 2.5]


def method(name, *args, **kwargs):
    return lambda T, x, *others: getattr(x, name)(*others, *args, **kwargs)


def in_place(name, *args):
    return lambda T, x, *others: getattr(x.clone(), f"{name}_")(*others, *args)


def infix(function):
    return lambda T, a, b: (function(a, b), function(a, 2), function(3, b))


CASES = []
for name in "exp expm1 sin cos erf tanh sigmoid relu neg abs sign floor ceil round trunc square".split():
    CASES += [Case(name, method(name), floats(N, 2, 19), dtypes=("float16", "int64", "uint8"))]
for name in "log log1p sqrt rsqrt reciprocal".split():
    CASES += [Case(name, method(name), positive(N, 2, 19), dtypes=("bfloat16", "int32"))]
for name in "exp expm1 log log1p erf tanh sigmoid relu sqrt abs sign round isnan isinf isfinite".split():
    CASES += [Case(f"{name} special", method(name), exactly(SPECIAL, tracked=False))]
for name in "exp relu tanh neg abs square".split():
    CASES += [Case(f"{name}_", in_place(name), floats(N, 19))]
for name in "add sub mul div pow maximum minimum".split():
    CASES += [Case(name, method(name), positive(N, 1, 19), positive(4, 1), dtypes=("float16", "int64"))]
for name in "add sub mul div pow remainder fmod".split():
    CASES += [Case(f"{name}_", in_place(name), positive(N, 19), positive(19), dtypes=("int64",))]
for name in "add mul truediv lt le gt ge eq ne".split():
    CASES += [Case(f"operator {name}", infix(getattr(operator, name)), positive(N, 5), positive(5), dtypes=ALL_DTYPES)]
for name in "and_ or_ xor lshift rshift floordiv mod".split():
    CASES += [
        Case(f"operator {name}", infix(getattr(operator, name)), ints(N, 19, low=-99, high=99), ints(19, low=1, high=9))
    ]
for name in "logical_and logical_or logical_xor".split():
    CASES += [Case(name, method(name), ints(N, 19, high=2), floats(19, tracked=False))]
for exponent in (0, 1, 2, 3, 2.0, -1, -2, 0.5, -0.5, 1.7, 9):
    CASES += [Case(f"pow {exponent!r}", method("pow", exponent), positive(N, 5), dtypes=("int64",))]
for mode in ("floor", "trunc"):
    CASES += [
        Case(
            f"div {mode}",
            method("div", rounding_mode=mode),
            floats(N, 19),
            floats(19, low=-3, high=-1),
            dtypes=("int32",),
        )
    ]

CASES += [
    Case("not", lambda T, x: (~x, x.logical_not(), ~(x > 0)), ints(N, 19, low=-3, high=3)),
    Case(
        "alpha", lambda T, a, b: (a.add(b, alpha=3), T.sub(a, b, alpha=2)), floats(N, 5), floats(5), dtypes=("int64",)
    ),
    Case("power of a number", lambda T, x: 2**x, positive(N, 5), dtypes=("int64",)),
    Case("remainder", lambda T, a, b: (a % b, a.fmod(b), a % 1.5), floats(N, 19), floats(19, low=-3, high=-1)),
    Case("round decimals", lambda T, x: (x.round(decimals=1), (x * 50).round(decimals=-1)), floats(N, 5)),
    Case("clamp", lambda T, x: (x.clamp(-1, 1), x.clamp(min=0.5), x.clip(max=1)), floats(N, 19), dtypes=("int64",)),
    Case("clamp tensors", lambda T, x, low, high: x.clamp(low, high), floats(N, 19), floats(19), floats(N, 1)),
    Case(
        "addcmul",
        lambda T, *xs: (T.addcmul(*xs, value=2), T.addcdiv(*xs, value=0.5)),
        floats(N, 5),
        floats(5),
        positive(1),
    ),
    Case("lerp", lambda T, a, b, w: (a.lerp(b, w), a.lerp(b, 0.25)), floats(N, 5), floats(5), floats(N, 5)),
    Case("ties", lambda T, a, b: (T.maximum(a, b), T.min(a, b)), exactly([1.0, 2.0, 3.0]), exactly([1.0, 3.0, 2.0])),
    Case(
        "where",
        lambda T, c, a, b: (T.where(c, a, b), T.where(c, a, 0.5), T.where(c, 1, 0), a.where(c, b)),
        bools(N, 19),
        floats(19),
        floats(N, 1),
        dtypes=ALL_DTYPES,
    ),
    Case("masked_fill", lambda T, x, mask: x.masked_fill(mask, 2.5), floats(N, 2, 19), bools(19), dtypes=ALL_DTYPES),
    Case("close", lambda T, x: (T.isclose(x, x + 1e-6), T.allclose(x, x + 1), T.equal(x, x)), positive(N, 5)),
    Case("times itself in place", lambda T, x: (y := x.clone()).mul_(x).add_(y), floats(N, 5)),
    Case("out", lambda T, x: T.add(x, 1, out=T.empty(0, dtype=x.dtype)), floats(N, 5, tracked=False)),
    Case(
        "casts",
        lambda T, x: (x.double(), x.half(), x.bfloat16(), x.long(), x.int(), x.bool(), x.to(T.int8)),
        floats(N, 19),
        dtypes=ALL_DTYPES,
    ),
    Case(
        "mixed dtypes",
        lambda T, a, b, c: (a * b, a + c, b / c, a[0, 0] * b, b[0] * c),
        floats(3, 5, dtype="float64"),
        floats(5, dtype="float32"),
        ints(5, low=1, high=5),
    ),
    Case("half against a number", lambda T, x: x == 0.1, exactly([0.1, 0.2]), dtypes=HALVES),
    Error("shapes", lambda T, a, b: a + b, floats(2, 3), floats(4), says=r"a \(3\).*b \(4\).*dimension 1"),
    Error("grows in place", lambda T, a, b: a.clone().add_(b), floats(3), floats(2, 3), says=r"\[3\].*\[2, 3\]"),
    Error("float into int", lambda T, x: x.div_(2), ints(3, high=5), says="float32.*int64"),
    Error("bool minus", lambda T, x: x - x, bools(3), says="bool"),
    Error("float and", lambda T, x: x & x, floats(3), says="float32"),
    Error("by zero", lambda T, x: x // 0, ints(3, high=5), says="ZeroDivision"),
    Error("string", lambda T, x: x + "1", floats(3), says="str"),
    Error(
        "expanded in place", lambda T, x: x.expand(2, 3).add_(1), floats(3, tracked=False), says="more than one element"
    ),
    Error("float mask", lambda T, x: x.masked_fill(x, 0), floats(3), says="float32"),
    Error("overflow", lambda T, x: x.fill_(300), ints(3, high=5, dtype="int8"), says="300.*int8"),
]
