import math

from oracle import HALVES, Case, Error, N, exactly, floats, ints, positive


def functional(name, *args, **kwargs):
    return lambda T, *tensors: getattr(T.nn.functional, name)(*tensors, *args, **kwargs)


IMAGES, LOGITS, LABELS = floats(N, 4, 7, 8), floats(N, 21), ints(N, high=21)
CASES = [
    Case("linear", functional("linear"), floats(N, 4), floats(5, 4), floats(5), dtypes=HALVES),
    Case("linear 3d", functional("linear"), floats(N, 2, 4), floats(5, 4), floats(5)),
    Case("linear 1d", functional("linear"), floats(4), floats(5, 4)),
    Case("linear 1d weight", functional("linear"), floats(N, 4), floats(4)),
    Case("relu in place", lambda T, x: T.nn.functional.relu(x * 2, True), IMAGES),
    Case("conv1d", functional("conv1d", 2, 3), floats(N, 4, 9), floats(5, 4, 3), floats(5)),
    Case("conv2d", functional("conv2d", padding=1), IMAGES, floats(5, 4, 3, 3), floats(5), dtypes=HALVES),
    Case("conv2d options", functional("conv2d", None, (2, 1), (1, 2), (1, 2), 2), IMAGES, floats(6, 2, 3, 2)),
    Case("conv2d same", functional("conv2d", padding="same"), floats(4, 7, 8), floats(5, 4, 2, 4)),
    Case(
        "conv2d then view",
        lambda T, x, w: T.nn.functional.conv2d(x.contiguous(), w).relu().view(-1, 30),
        IMAGES,
        floats(5, 4, 3, 3),
    ),
    Case("conv3d", functional("conv3d", padding=1), floats(N, 2, 4, 5, 3), floats(3, 2, 2, 3, 3)),
    Case("max_pool1d", functional("max_pool1d", 3, 2, 1, return_indices=True), floats(N, 4, 9)),
    Case("max_pool2d", functional("max_pool2d", 2), IMAGES, dtypes=("float16", "int64")),
    Case("max_pool2d options", functional("max_pool2d", (3, 2), (2, 1), 1, (1, 2), True, True), floats(N, 19, 7, 8)),
    Case(
        "max_pool2d special",
        functional("max_pool2d", 2, return_indices=True),
        exactly([[[-math.inf, -math.inf, 1, math.nan], [-math.inf, -math.inf, 2, 3]]]),
    ),
    Case("max_pool3d", functional("max_pool3d", 2, return_indices=True), floats(2, 4, 5, 6)),
    Case("cross_entropy single", functional("cross_entropy", reduction="none"), floats(5), exactly(2, "int64")),
    Case(
        "cross_entropy masked",
        functional("cross_entropy"),
        exactly([[1.0, -math.inf, 500.0]]),
        exactly([0], "int64"),
        second=False,
    ),
    Case(
        "cross_entropy all ignored",
        functional("cross_entropy"),
        floats(2, 3),
        exactly([-100, -100], "int64"),
        second=False,
    ),
    Case("cross_entropy wide", functional("cross_entropy"), floats(40, 3001), ints(40, high=3001)),
    Error("linear shapes", functional("linear"), floats(2, 3), floats(5, 4), says="2x3 and 4x5"),
    Error("linear bias", functional("linear"), floats(2, 4), floats(5, 4), floats(3), says=r"\(5\).*\(3\)"),
    Error("linear dtypes", functional("linear"), floats(2, 4, dtype="float64"), floats(5, 4), says="float64.*float32"),
    Error("conv channels", functional("conv2d"), IMAGES, floats(5, 3, 3, 3), says="3 channels, but got 4"),
    Error("conv kernel", functional("conv2d"), IMAGES, floats(5, 4, 9, 3), says=r"\[7, 8\].*\[9, 3\]"),
    Error("conv rank", functional("conv2d"), floats(7, 8), floats(5, 4, 3, 3), says=r"\[7, 8\]"),
    Error("conv bias", functional("conv2d"), IMAGES, floats(5, 4, 3, 3), floats(4), says=r"\[5\].*\[4\]"),
    Error("conv stride", functional("conv2d", stride=0), IMAGES, floats(5, 4, 3, 3), says=r"stride=\(0, 0\)"),
    Error("conv dtypes", functional("conv2d"), IMAGES, floats(5, 4, 3, 3, dtype="float64"), says="float32.*float64"),
    Error("pool size", functional("max_pool2d", 9), IMAGES, says=r"\[4, 7, 8\]"),
    Error("pool padding", functional("max_pool2d", 2, padding=2), IMAGES, says=r"padding=\(2, 2\)"),
    Error("class too high", functional("cross_entropy"), floats(1, 3), exactly([3], "int64"), says="Target 3"),
    Error("class negative", functional("nll_loss"), floats(1, 3), exactly([-1], "int64"), says="Target -1"),
    Error("batch sizes", functional("cross_entropy"), LOGITS, ints(4, high=2), says=r"\(3\).*\(4\)"),
    Error("float labels", functional("cross_entropy"), LOGITS, floats(3), says="float32"),
    Error("class weights", functional("cross_entropy"), LOGITS, LABELS, floats(3, tracked=False), says=r"21.*\[3\]"),
    Error("reduction", functional("cross_entropy", reduction="avg"), LOGITS, LABELS, says="avg"),
    Error("dropout", functional("dropout", 1.5), LOGITS, says="1.5"),
]
for reduction in ("mean", "sum", "none"):
    weights, pixels = positive(4, tracked=False), ints(N, 7, 8, high=4)
    CASES += [
        Case(
            f"cross_entropy {reduction}",
            functional("cross_entropy", reduction=reduction),
            LOGITS,
            LABELS,
            dtypes=HALVES,
        ),
        Case(
            f"cross_entropy weighted {reduction}",
            functional("cross_entropy", ignore_index=1, reduction=reduction),
            IMAGES,
            pixels,
            weights,
        ),
        Case(
            f"cross_entropy smoothed {reduction}",
            functional("cross_entropy", ignore_index=1, reduction=reduction, label_smoothing=0.2),
            IMAGES,
            pixels,
            weights,
        ),
        Case(
            f"cross_entropy soft {reduction}",
            functional("cross_entropy", reduction=reduction, label_smoothing=0.2),
            IMAGES,
            positive(N, 4, 7, 8),
            weights,
        ),
        Case(
            f"nll_loss {reduction}",
            functional("nll_loss", ignore_index=1, reduction=reduction),
            floats(N, 4),
            ints(N, high=4),
            weights,
        ),
    ]
