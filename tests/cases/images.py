"""Transposed convolutions, pools, padding, interpolation, patches and grids."""

import math

import numpy as np

from cases.layers import functional
from oracle import ALL_DTYPES, HALVES, Case, Error, N, exactly, floats, ints, positive


def layer(name, *args, **kwargs):
    return lambda T, x: getattr(T.nn, name)(*args, **kwargs)(x)


def unpooled(count, *window, **options):
    def run(T, x):
        pool, unpool = (getattr(T.nn.functional, f"max_{kind}{count}d") for kind in ("pool", "unpool"))
        return unpool(*pool(x, *window, return_indices=True), *window, **options)

    return run


SIGNALS, IMAGES, DEEP, VOLUMES = floats(N, 4, 37), floats(N, 4, 7, 8), floats(N, 19, 6, 5), floats(N, 2, 4, 5, 6)
ONE_IMAGE, FILTERS, GRID = floats(4, 7, 8), floats(4, 3, 3, 2), floats(N, 3, 5, 2)
CASES = [
    Case("conv_transpose1d", functional("conv_transpose1d", 3, 2, 1), SIGNALS, floats(4, 5, 4), floats(5)),
    Case("conv_transpose2d", functional("conv_transpose2d", 2), IMAGES, FILTERS, floats(3), dtypes=("bfloat16",)),
    Case("conv_transpose2d options", functional("conv_transpose2d", None, (2, 1), 1, 1, 2, (1, 2)), ONE_IMAGE, FILTERS),
    Case("conv_transpose3d", functional("conv_transpose3d", stride=2), VOLUMES, floats(2, 3, 1, 2, 3)),
    Case("conv2d depthwise", functional("conv2d", 1, 1, 1, 19), DEEP, floats(38, 1, 3, 3), floats(38)),
    Case("conv2d beyond float64", functional("conv2d"), ints(2, 3, 5, 5, high=2**40), ints(4, 3, 2, 2, high=2**18)),
    Case("conv2d uint8", functional("conv2d"), *[ints(2, 3, size, 2, high=200, dtype="uint8") for size in (5, 2)]),
    Case("avg_pool1d", functional("avg_pool1d", 4, 3, 2, True), SIGNALS),
    Case("avg_pool2d", functional("avg_pool2d", 2), DEEP, dtypes=ALL_DTYPES),
    Case("avg_pool2d options", functional("avg_pool2d", 3, (2, 1), 1, True, False), ONE_IMAGE, dtypes=("int64",)),
    Case("avg_pool3d", functional("avg_pool3d", (2, 3, 2), divisor_override=-5), VOLUMES, dtypes=("int64",)),
    Case("lp_pool1d", functional("lp_pool1d", 1.5, 3, 2, True), positive(N, 4, 10)),
    Case("lp_pool2d", functional("lp_pool2d", 2, (2, 3)), IMAGES),
    Case("lp_pool2d of zeros", functional("lp_pool2d", 2, 2), exactly([[[0.0, 0, 1, 2], [0, 0, 3, 4]]]), second=False),
    Case("lp_pool2d infinite", functional("lp_pool2d", math.inf, 2), IMAGES),
    Case("lp_pool1d minus infinite", functional("lp_pool1d", -math.inf, 3), SIGNALS),
    Case("max_pool2d NumPy sizes", functional("max_pool2d", np.int64(3), np.int64(2)), IMAGES),
    Case("lp_pool3d", functional("lp_pool3d", 4, 2), VOLUMES),
    Case("adaptive_avg_pool1d", functional("adaptive_avg_pool1d", 50), SIGNALS),
    Case("adaptive_avg_pool2d", functional("adaptive_avg_pool2d", (None, 3)), DEEP, dtypes=HALVES),
    Case("adaptive_avg_pool2d global", functional("adaptive_avg_pool2d", 1), DEEP),
    Case("adaptive_avg_pool3d", functional("adaptive_avg_pool3d", 3), floats(2, 4, 5, 6)),
    Case("adaptive_max_pool1d", functional("adaptive_max_pool1d", 1, True), SIGNALS),
    Case("adaptive_max_pool2d", functional("adaptive_max_pool2d", (4, None), True), DEEP, dtypes=HALVES),
    Case("adaptive_max_pool3d", functional("adaptive_max_pool3d", (3, 7, 2)), VOLUMES),
    Case("max_unpool1d", unpooled(1, 3, output_size=[37]), SIGNALS),
    Case("max_unpool2d", unpooled(2, 2, 2, 1), floats(4, 6, 8)),
    Case("max_unpool3d", unpooled(3, 2, output_size=(4, 5, 6)), VOLUMES),
    Case("pad", functional("pad", (1, 2, -1, 3, 0, 1), value=1), IMAGES, dtypes=ALL_DTYPES),
    Case("pad large", functional("pad", (2, 1, 0, 3, 1, -2), value=-2.5), floats(3, 9, 40, 41)),
    Case("pad nothing", functional("pad", ()), floats()),
    Case("pad reflect", functional("pad", (7, 2, -1, 3), "reflect"), IMAGES, dtypes=("float16", "int64", "uint8")),
    Case("pad replicate", functional("pad", (9, 0, 1, -2, 2, 2), "replicate"), VOLUMES),
    Case("pad circular", functional("pad", (4, -2, 7, 1), "circular"), ONE_IMAGE, dtypes=("bool",)),
    Case("ReflectionPad1d", layer("ReflectionPad1d", 2), floats(4, 9)),
    Case("interpolate nearest", functional("interpolate", None, (1.7, 3)), DEEP, dtypes=("uint8", "int64", "float16")),
    Case("interpolate nearest-exact", functional("interpolate", 23, mode="nearest-exact"), SIGNALS),
    Case("interpolate area", functional("interpolate", None, 0.7, "area"), VOLUMES),
    Case("interpolate linear", functional("interpolate", None, 1.3, "linear", None, True), SIGNALS),
    Case("interpolate bilinear", functional("interpolate", None, 2, "bilinear"), DEEP, dtypes=HALVES),
    Case("interpolate bicubic", functional("interpolate", (11, 5), None, "bicubic", True), IMAGES),
    Case("interpolate trilinear", functional("interpolate", (1, 7, 6), None, "trilinear", True), VOLUMES),
    Case("pixel_shuffle", functional("pixel_shuffle", 2), floats(3, 8, 3, 5), dtypes=("float16", "bool")),
    Case("pixel_unshuffle", functional("pixel_unshuffle", 3), floats(2, 2, 2, 6, 9)),
    Case("channel_shuffle", functional("channel_shuffle", 2), floats(2, 6, 3, 4)),
    Case("unfold", functional("unfold", (3, 2), (1, 2), 1, (2, 1)), IMAGES, dtypes=("float16", "bool")),
    Case("fold", functional("fold", (5, 6), (2, 3), 1, (1, 0), (1, 2)), floats(N, 12, 12), dtypes=("bfloat16",)),
    Case("fold unbatched", functional("fold", 4, 2, stride=2), floats(8, 4)),
    Case("affine_grid", functional("affine_grid", (2, 1, 4, 5), False), floats(2, 2, 3)),
    Case("affine_grid 3d", functional("affine_grid", (2, 1, 1, 4, 5), True), floats(2, 3, 4)),
    Error("transposed channels", functional("conv_transpose2d"), DEEP, FILTERS, says="4 channels, but got 19"),
    Error("output padding", functional("conv_transpose2d", None, 2, 0, 2), IMAGES, FILTERS, says=r"padding=\(2, 2\)"),
    Error("transposed size", functional("conv_transpose2d", padding=9), IMAGES, FILTERS, says=r"\[-9, -9\]"),
    Error("conv padding mode", layer("Conv2d", 4, 4, 3, padding_mode="mirror"), IMAGES, says="mirror"),
    Error("conv same with stride", layer("Conv2d", 4, 4, 3, 2, "same"), IMAGES, says=r"\[2, 2\]"),
    Error("avg_pool divisor", functional("avg_pool2d", 2, divisor_override=0), IMAGES, says="divisor"),
    Error("adaptive size", functional("adaptive_avg_pool2d", (2, -1)), IMAGES, says=r"\[2, -1\]"),
    Error("unpool index", functional("max_unpool1d", 2), floats(1, 2), exactly([[0, 4]], "int64"), says="index: 4"),
    Error("unpool size", unpooled(1, 3, output_size=[50]), SIGNALS, says=r"\[50\]"),
    Error("pad odd", functional("pad", (1, 2, 3)), IMAGES, says=r"\[1, 2, 3\]"),
    Error("pad crop", functional("pad", (-5, -4)), IMAGES, says=r"\[-5, -4\]"),
    Error("pad reflect far", functional("pad", (8, 0, 0, 0), "reflect"), IMAGES, says=r"\(8, 0\).*8"),
    Error("pad circular far", functional("pad", (9, 0, 0, 0), "circular"), IMAGES, says=r"\(9, 0\).*8"),
    Error("pad rank", functional("pad", (1, 1), "replicate"), IMAGES, says="4D"),
    Error("pad value", functional("pad", (1, 1), "reflect", 2.0), SIGNALS, says="2.0"),
    Error("interpolate both", functional("interpolate", 3, 2), IMAGES, says="size=3, scale_factor=2"),
    Error("interpolate rank", functional("interpolate", 3, mode="linear"), IMAGES, says="4D.*3D"),
    Error("interpolate corners", functional("interpolate", 3, align_corners=True), IMAGES, says="nearest"),
    Error("interpolate to nothing", functional("interpolate", scale_factor=0.1), IMAGES, says=r"\[0, 0\]"),
    Error("pixel_shuffle channels", functional("pixel_shuffle", 3), IMAGES, says="4 channels"),
    Error("fold blocks", functional("fold", 4, 2), floats(2, 8, 4), says=r"3 \* 3"),
    Error("grid batch", functional("grid_sample"), IMAGES, floats(2, 3, 3, 2), says=r"\[2, 3, 3, 2\]"),
    Error("grid mode", functional("grid_sample", "cubic"), IMAGES, GRID, says="cubic"),
    Error("affine_grid theta", functional("affine_grid", (2, 1, 4, 5)), floats(2, 3, 3), says=r"\[2, 3, 3\]"),
]
for mode in ("bilinear", "bicubic", "lanczos"):
    resize = functional("interpolate", (13, 7), mode=mode, antialias=True)
    CASES.append(Case(f"interpolate {mode} antialias", resize, floats(N, 3, 5, 23)))
for options, images, grid in [
    (("bilinear", "zeros", False), DEEP, floats(N, 3, 5, 2, low=-1.3, high=1.3)),
    (("bicubic", "reflection", False), IMAGES, floats(N, 3, 5, 2, low=-1.5, high=1.5)),
    (("nearest", "border", True), IMAGES, GRID),
    (("bilinear", "reflection", True), VOLUMES, floats(N, 2, 3, 2, 3)),
]:
    CASES.append(Case(f"grid_sample {options}", functional("grid_sample", *options), images, grid, second=False))
