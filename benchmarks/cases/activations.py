from harness import layer, op

SHAPES = [(8, 37), (8, 37, 45, 45)]
LAYERS = [
    "ELU", "GELU", "Hardsigmoid", "Hardswish", "LeakyReLU", "LogSigmoid", "Mish", "ReLU6", "SiLU", "Softplus",
    "Softshrink", "Softsign",
]  # fmt: skip
CASES = [layer(name, lambda nn, name=name: getattr(nn, name)(), shape) for name in LAYERS for shape in SHAPES]
for shape in SHAPES:
    CASES += [
        layer("GELU tanh", lambda nn: nn.GELU("tanh"), shape),
        layer("PReLU", lambda nn: nn.PReLU(37), shape),
        layer("GLU", lambda nn: nn.GLU(0), shape),
        layer("AlphaDropout", lambda nn: nn.AlphaDropout(0.1), shape, compared=False),
    ]
CASES += [
    layer("GLU", lambda nn: nn.GLU(), (16, 77, 600)),
    layer("Dropout2d", lambda nn: nn.Dropout2d(0.2), SHAPES[1], compared=False),
    layer("RReLU", lambda nn: nn.RReLU(), SHAPES[1], compared=False),
]
CASES += [
    op(f"{name} dim {dim}", lambda T, x, name=name, dim=dim: getattr(x, name)(dim), shape)
    for name in ("softmax", "log_softmax")
    for shape, dim in [
        ((8, 10), 1), ((96, 77, 77), 2), ((32, 20000), 1), ((50000, 4), 1), ((4, 21, 64, 64), 1), ((64, 2000, 3), 1),
        ((700, 700), 0),
    ]
]  # fmt: skip
