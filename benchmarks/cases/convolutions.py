from harness import layer


def case(name, shape, *args, **kwargs):
    options = ", ".join([*map(str, args), *(f"{key}={value}" for key, value in kwargs.items())])
    return layer(f"{name}({options})", lambda nn: getattr(nn, name)(*args, **kwargs), shape)


CASES = [
    case("Conv1d", (4, 5, 77), 5, 7, 3),
    case("Conv1d", (16, 128, 300), 128, 128, 5, padding=2),
    case("Conv1d", (4, 1, 16000), 1, 64, 10, 5),
    case("Conv1d", (1, 37, 20000), 37, 37, 3, padding=8, dilation=8),
    case("Conv1d", (8, 256, 200), 256, 256, 31, padding=15, groups=256),
    case("Conv2d", (1, 3, 9, 9), 3, 8, 3),
    case("Conv2d", (64, 1, 28, 28), 1, 32, 3),
    case("Conv2d", (4, 3, 128, 128), 3, 64, 7, 2, 3),
    case("Conv2d", (16, 64, 32, 32), 64, 64, 3, padding=1),
    case("Conv2d", (16, 256, 8, 8), 256, 256, 3, padding=1),
    case("Conv2d", (1, 512, 7, 7), 512, 512, 3, padding=1),
    case("Conv2d", (8, 37, 31, 29), 37, 53, 3, 2, 1),
    case("Conv2d", (8, 256, 14, 14), 256, 1024, 1),
    case("Conv2d", (8, 32, 64, 64), 32, 4, 1),
    case("Conv2d", (8, 64, 64, 64), 64, 3, 3, padding=1),
    case("Conv2d", (8, 32, 32, 32), 32, 32, 3, padding=1, padding_mode="reflect"),
    case("Conv2d", (16, 144, 28, 28), 144, 144, 3, padding=1, groups=144),
    case("Conv2d", (16, 37, 31, 29), 37, 37, 5, 2, 2, groups=37),
    case("Conv2d", (8, 96, 28, 28), 96, 96, 7, padding=3, groups=96),
    case("Conv2d", (8, 32, 28, 28), 32, 64, 3, padding=1, groups=32),
    case("Conv2d", (8, 128, 28, 28), 128, 128, 3, padding=1, groups=32),
    case("Conv2d", (8, 256, 14, 14), 256, 256, 3, padding=1, groups=32),
    case("Conv3d", (1, 2, 5, 6, 7), 2, 3, 3),
    case("Conv3d", (2, 32, 16, 16, 16), 32, 32, 3, padding=1),
    case("ConvTranspose1d", (4, 128, 100), 128, 64, 16, 8, 4),
    case("ConvTranspose2d", (1, 5, 7, 7), 5, 3, 3),
    case("ConvTranspose2d", (16, 128, 16, 16), 128, 64, 4, 2, 1),
    case("ConvTranspose2d", (16, 64, 32, 32), 64, 3, 4, 2, 1),
    case("ConvTranspose3d", (2, 32, 8, 8, 8), 32, 16, 2, 2),
]
