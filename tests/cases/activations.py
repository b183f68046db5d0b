import math

from cases.layers import functional
from oracle import HALVES, Case, Error, N, exactly, floats, ints

X = floats(N, 4, 19)
KINKS = exactly([-6.0, -3.0, -1.0, -0.5, -0.0, 0.0, 0.5, 1.0, 3.0, 6.0])
EXTREMES = exactly(
    [-1e4, -200.0, -90.0, -30.0, -7.0, -1e-20, 1e-6, 7.0, 19.0, 21.0, 90.0, 1e4, math.nan], tracked=False
)
LARGE = exactly([-300.0, -90.0, -30.0, -7.0, 7.0, 19.0, 21.0, 90.0, 300.0])

FORMULAS = {
    "relu6": (), "hardtanh": (-0.5, 1.0), "leaky_relu": (0.2,), "elu": (0.7,), "celu": (2.0,), "selu": (), "silu": (),
    "mish": (), "hardswish": (), "threshold": (0.5, -2.0), "rrelu": (0.1, 0.4),
}  # fmt: skip
NEVER_IN_PLACE = {
    "gelu": (), "softplus": (2.0, 5.0), "logsigmoid": (), "softsign": (), "tanhshrink": (), "hardshrink": (1.0,),
    "softshrink": (1.0,),
}  # fmt: skip


def in_place(name, *args):
    def run(T, x):
        inner = x * 1
        assert getattr(T.nn.functional, name)(inner, *args, inplace=True) is inner
        return inner

    return run


def seeded(name, **options):
    def run(T, x):
        T.manual_seed(0)
        return getattr(T.nn.functional, name)(x * 1, **options)

    return run


CASES = []
for name, args in (FORMULAS | NEVER_IN_PLACE).items():
    CASES += [
        Case(name, functional(name, *args), X, dtypes=HALVES if name in ("gelu", "silu") else ()),
        Case(f"{name} at kinks", functional(name, *args), KINKS, second=False),
        Case(f"{name} extremes", functional(name, *args), EXTREMES),
        Case(f"{name} far out", functional(name, *args), LARGE),
    ]
    CASES += [Case(f"{name} in place", in_place(name, *args), floats(20))] * (name in FORMULAS)

for name in ("softmax", "log_softmax", "softmin"):
    CASES += [Case(f"{name} {dim}", functional(name, dim), X, dtypes=("bfloat16",)) for dim in (0, 1, -1)]
    CASES += [
        Case(f"{name} scalar", functional(name, 0), floats()),
        Case(f"{name} long", functional(name, 1), floats(2, 5000)),
        Case(f"{name} wide", functional(name, 1), floats(2, 3, 601)),
        Case(f"{name} many short", functional(name, 1), floats(700, 3)),
        Case(f"{name} narrow", functional(name, 1), floats(4, 300, 2)),
        Case(f"{name} dtype", lambda T, x, name=name: getattr(T.nn.functional, name)(x, 1, dtype=T.float64), X),
        Error(f"{name} dim", functional(name, 3), X, says="3"),
    ]
    SPECIAL = [[1, -math.inf, 500], [-math.inf] * 3, [0, math.nan, 1], [math.inf, 0, 1], [-1e30, 3, 3]]
    CASES += [Case(f"{name} special {dim}", functional(name, dim), exactly(SPECIAL, tracked=False)) for dim in (0, 1)]

CASES += [
    # PyTorch's slope is a float32 sixth in every dtype.
    Case("hardsigmoid", lambda T, x: T.nn.functional.hardsigmoid(x.float()), KINKS, second=False),
    Case("hardsigmoid in place", lambda T, x: in_place("hardsigmoid")(T, x.float()), X, second=False),
    Case("gelu tanh", functional("gelu", approximate="tanh"), X),
    Case("gelu tanh far out", functional("gelu", approximate="tanh"), LARGE),
    Case("gelu keeps strides", lambda T, x: T.nn.functional.gelu(x.contiguous().t()).t().view(-1), floats(3, 4)),
    Case("gelu scalar", functional("gelu"), floats()),
    Case("hardtanh of integers", functional("hardtanh", -1.5, 2.5), ints(9, low=-4, high=5)),
    Case("threshold of integers", functional("threshold", 1, 7.0), ints(9, low=-4, high=5)),
    Case("prelu", functional("prelu"), X, floats(4)),
    Case("prelu shared", functional("prelu"), X, floats(1)),
    Case("prelu scalar", functional("prelu"), floats(), floats(1)),
    Case("glu", functional("glu", 1), X),
    Case("glu last", functional("glu"), floats(N, 38)),
    Case("rrelu training", seeded("rrelu", training=True), floats(N, 40)),
    Case("rrelu training in place", seeded("rrelu", training=True, inplace=True), floats(40)),
    Case("gumbel_softmax", seeded("gumbel_softmax", tau=0.7, dim=1), X),
    Case("gumbel_softmax hard", seeded("gumbel_softmax", hard=True), X),
    Case("Softmax2d", lambda T, x: T.nn.Softmax2d()(x), X),
    Error("gelu approximation", functional("gelu", approximate="fast"), X, says="fast"),
    Error("gelu of integers", functional("gelu"), ints(3, high=2), says="int64"),
    Error("silu of integers", functional("silu"), ints(3, high=2), says="int64"),
    Error("silu in place on a leaf", functional("silu", True), X, says="leaf"),
    Error("hardtanh limits", functional("hardtanh", 2, 1), X, says="2.*1"),
    Error("celu alpha", functional("celu", 0), X, says="alpha"),
    Error("softshrink width", functional("softshrink", -1), X, says="-1"),
    Error("rrelu bounds", functional("rrelu", 0.5, 0.1), X, says="0.5"),
    Error("prelu slopes", functional("prelu"), X, floats(3), says=r"4 channels.*\[3\]"),
    Error("prelu dtypes", functional("prelu"), X, floats(4, dtype="float64"), says="float64"),
    Error("glu odd", functional("glu"), X, says="19"),
    Error("dropout1d rank", functional("dropout1d"), floats(2, 2, 2, 2), says=r"\[2, 2, 2, 2\]"),
    Error("feature dropout rank", functional("feature_alpha_dropout", 0.5, True), floats(2), says=r"\[2\]"),
    Error("alpha dropout p", functional("alpha_dropout", -0.1), X, says="-0.1"),
]
