"""A float layer and its ReLU, marked to become one quantized layer. `quantization.fuse_modules` makes them."""

from distnn.nn.modules.container import Sequential

__all__ = ["ConvReLU1d", "ConvReLU2d", "ConvReLU3d", "LinearReLU"]


class WithReLU(Sequential):
    pass


class LinearReLU(WithReLU):
    pass


class ConvReLU1d(WithReLU):
    pass


class ConvReLU2d(WithReLU):
    pass


class ConvReLU3d(WithReLU):
    pass
