from cases.convolutions import case
from harness import op

SMALL, DEEP, ODD, PHOTOS = (1, 5, 12, 12), (16, 64, 32, 32), (4, 37, 45, 77), (8, 3, 128, 128)
SIGNALS, VOLUMES = (8, 37, 2000), (2, 16, 16, 24, 24)


def interpolate(shape, **options):
    return op(f"interpolate {options}", lambda T, x: T.nn.functional.interpolate(x, **options), shape)


def grid_sample(shape, size, mode):
    def sample(T, x, grid):
        return T.nn.functional.grid_sample(x, grid * 0.5, mode, align_corners=False)

    return op(f"grid_sample {mode}", sample, shape, (shape[0], *size, len(size)))


CASES = [
    *[
        case(name, shape, *arguments)
        for name, *arguments in [("MaxPool2d", 2), ("AvgPool2d", 2), ("ReflectionPad2d", 2), ("ZeroPad2d", 1)]
        for shape in (SMALL, DEEP, PHOTOS)
    ],
    case("MaxPool2d", ODD, 3, 2, 1),
    case("MaxPool1d", SIGNALS, 4),
    case("MaxPool3d", VOLUMES, 2),
    case("AvgPool2d", ODD, 3, 1, 1),
    case("AvgPool1d", SIGNALS, 5, 2),
    case("AvgPool3d", VOLUMES, 2),
    case("LPPool2d", DEEP, 2, 2),
    case("AdaptiveAvgPool2d", SMALL, 1),
    case("AdaptiveAvgPool2d", (32, 512, 7, 7), 1),
    case("AdaptiveAvgPool2d", ODD, 7),
    case("AdaptiveMaxPool2d", ODD, 7),
    case("AdaptiveMaxPool1d", SIGNALS, 1),
    case("CircularPad2d", ODD, 3),
    case("ReplicationPad3d", VOLUMES, 1),
    case("PixelShuffle", DEEP, 2),
    case("PixelUnshuffle", PHOTOS, 4),
    case("ChannelShuffle", DEEP, 4),
    case("Unfold", SMALL, 3),
    case("Unfold", ODD, 3, padding=1),
    case("Unfold", PHOTOS, 16, stride=16),
    case("Fold", (4, 144, 900), (32, 32), 3),
    interpolate(SMALL, scale_factor=2),
    interpolate(DEEP, scale_factor=2),
    interpolate(DEEP, scale_factor=2, mode="bilinear"),
    interpolate(ODD, size=(64, 100), mode="bicubic"),
    interpolate(PHOTOS, size=(77, 50), mode="bilinear", antialias=True),
    interpolate(SIGNALS, scale_factor=1.7, mode="linear"),
    interpolate(VOLUMES, scale_factor=2, mode="trilinear"),
    grid_sample(SMALL, (9, 9), "bilinear"),
    grid_sample(PHOTOS, (128, 128), "bilinear"),
    grid_sample(ODD, (50, 50), "bicubic"),
    grid_sample(VOLUMES, (16, 16, 16), "bilinear"),
]
