from harness import Bench, floats, layer, op


def after_convolution(name, make, shape):
    """The layer's input and upstream gradient are laid out as each framework's convolutions leave them."""

    def build(T):
        module, channels = make(T.nn), shape[1]
        mixer = floats(T, channels, channels, *[1] * (len(shape) - 2)) / channels**0.5
        convolve = getattr(T.nn.functional, f"conv{len(shape) - 2}d")
        x, upstream = (convolve(floats(T, *shape, seed=seed), mixer) for seed in (1, 2))
        sources = [x.requires_grad_(), *module.parameters()]
        return lambda: T.autograd.grad(module(x), sources, upstream)

    return Bench(f"{name} after a convolution {'x'.join(map(str, shape))}", build)


IMAGES = [(2, 5, 7, 9), (16, 3, 77, 77), (32, 64, 16, 16), (8, 37, 56, 56), (64, 512, 4, 4), (1, 24, 150, 150)]
IMAGE_LAYERS = {
    "BatchNorm2d": lambda nn, channels: nn.BatchNorm2d(channels),
    "GroupNorm": lambda nn, channels: nn.GroupNorm(8 if channels % 8 == 0 else 1, channels),
    "InstanceNorm2d": lambda nn, channels: nn.InstanceNorm2d(channels),
}
CASES = [
    kind(name, lambda nn, make=make, channels=shape[1]: make(nn, channels), shape)
    for name, make in IMAGE_LAYERS.items()
    for shape in IMAGES
    for kind in (layer, after_convolution)
]
for shape in [(8, 37), (4, 256, 192), (16, 77, 1000), (20000, 24), (4, 100000)]:
    CASES += [
        layer("LayerNorm", lambda nn, size=shape[-1]: nn.LayerNorm(size), shape),
        layer("RMSNorm", lambda nn, size=shape[-1]: nn.RMSNorm(size), shape),
    ]
CASES += [
    layer("BatchNorm1d", lambda nn: nn.BatchNorm1d(300), (256, 300)),
    layer("BatchNorm1d", lambda nn: nn.BatchNorm1d(37), (32, 37, 77)),
    layer("BatchNorm2d frozen", lambda nn: nn.BatchNorm2d(64).eval(), (16, 64, 28, 28)),
    layer("LocalResponseNorm", lambda nn: nn.LocalResponseNorm(5), (2, 7, 5, 5)),
    after_convolution("LocalResponseNorm", lambda nn: nn.LocalResponseNorm(5), (8, 96, 27, 27)),
]
CASES += [
    op("normalize", lambda T, x: T.nn.functional.normalize(x), shape)
    for shape in [(8, 37), (1024, 300), (8, 37, 40, 40)]
]
