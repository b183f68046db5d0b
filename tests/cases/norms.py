from cases.layers import functional
from oracle import Case, Error, N, exactly, floats, ints, positive

IMAGES, SCALES, ROWS = floats(N, 6, 5, 7), floats(6), floats(N, 2, 37)
MEAN, VARIANCE = floats(6, tracked=False), positive(6, tracked=False)


def over(name, argument, **options):
    """For functions whose second argument is a shape or a number of groups."""
    return lambda T, x, *parameters: getattr(T.nn.functional, name)(x, argument, *parameters, **options)


def without_running(name, **options):
    return lambda T, x, *parameters: getattr(T.nn.functional, name)(x, None, None, *parameters, **options)


TRAIN = without_running("batch_norm", training=True)
CASES = [
    Case("layer_norm", over("layer_norm", (37,)), ROWS, floats(37), floats(37), dtypes=("bfloat16",)),
    Case("layer_norm plain", over("layer_norm", (37,), eps=0.1), ROWS),
    Case(
        "layer_norm bias alone",
        lambda T, x, b: T.nn.functional.layer_norm(x, [37], None, b),
        ROWS,
        floats(37),
        second=False,
    ),
    Case("layer_norm of images", over("layer_norm", (6, 5, 7)), IMAGES, floats(6, 5, 7), floats(6, 5, 7)),
    Case("layer_norm of planes", over("layer_norm", (5, 7)), IMAGES, floats(5, 7), floats(5, 7)),
    Case("layer_norm of data", over("layer_norm", (9,)), floats(70, 9, tracked=False), floats(9), floats(9)),
    Case("layer_norm long", over("layer_norm", (5000,)), floats(5000), floats(5000)),
    Case("rms_norm", over("rms_norm", (37,)), ROWS, floats(37), dtypes=("bfloat16",)),
    Case("rms_norm plain", over("rms_norm", (2, 37), eps=0.5), ROWS),
    Case("rms_norm tiny", over("rms_norm", (2,)), exactly([1e-4, -2e-4])),
    Case("normalize", functional("normalize"), IMAGES, dtypes=("bfloat16",)),
    Case("normalize two axes", functional("normalize", dim=(0, -1)), ROWS),
    Case("normalize short", functional("normalize", eps=0.5), exactly([[0.1, 0.2], [3.0, 4.0]])),
    Case("normalize zero", functional("normalize", eps=0.5), exactly([[0.0, 0.0]]), second=False),
    Case("normalize scalar", functional("normalize", dim=0), floats()),
    Case("normalize p", functional("normalize", p=1, dim=-1), ROWS),
    Case("normalize out", lambda T, x: T.nn.functional.normalize(x, out=T.empty_like(x)), floats(2, 3, tracked=False)),
    Case("group_norm", over("group_norm", 2), IMAGES, SCALES, SCALES, dtypes=("bfloat16",)),
    Case("group_norm plain", over("group_norm", 1, eps=0.1), IMAGES),
    Case("group_norm of rows", over("group_norm", 2), floats(N, 6), SCALES, SCALES),
    Case("group_norm of data", over("group_norm", 3), floats(2, 6, 5, tracked=False), SCALES, SCALES),
    Case("batch_norm", functional("batch_norm", training=True, momentum=0.3), IMAGES, MEAN, VARIANCE, SCALES, SCALES),
    Case("batch_norm halves", TRAIN, floats(3, 6, 5, 7), SCALES, SCALES, dtypes=("bfloat16",)),
    Case("batch_norm plain", TRAIN, floats(9, 37)),
    Case("batch_norm of data", TRAIN, floats(3, 6, 5, tracked=False), SCALES, SCALES),
    Case("batch_norm frozen", functional("batch_norm", eps=0.1), IMAGES, MEAN, VARIANCE, SCALES, SCALES),
    Case("batch_norm frozen plain", functional("batch_norm"), IMAGES, MEAN, VARIANCE),
    Case("instance_norm", functional("instance_norm"), floats(3, 6, 5, 7), MEAN, VARIANCE, SCALES, SCALES),
    Case("instance_norm plain", functional("instance_norm"), floats(2, 3, 40)),
    Case("instance_norm frozen", functional("instance_norm", use_input_stats=False), floats(2, 6, 5), MEAN, VARIANCE),
    Case("local_response_norm", functional("local_response_norm", 4, 0.5, 0.6, 2.0), IMAGES),
    Case("local_response_norm wide", functional("local_response_norm", 9, 0.5), floats(2, 3, 4)),
    Error("layer_norm shape", over("layer_norm", (36,)), ROWS, says=r"\[36\].*\[3, 2, 37\]"),
    Error("layer_norm no axes", over("layer_norm", ()), ROWS, says=r"\[\]"),
    Error("layer_norm weight", over("layer_norm", (37,)), ROWS, floats(36), says=r"\[37\].*\[36\]"),
    Error("layer_norm dtypes", over("layer_norm", (37,)), ROWS, floats(37, dtype="float64"), says="float32.*float64"),
    Error("layer_norm of integers", over("layer_norm", (3,)), ints(3, high=2), says="int64"),
    Error("rms_norm weight", over("rms_norm", (37,)), ROWS, floats(2, 37), says=r"\[2, 37\]"),
    Error("group_norm groups", over("group_norm", 4), IMAGES, says="4 groups"),
    Error("group_norm bias", over("group_norm", 2), IMAGES, SCALES, floats(5), says=r"bias.*\[5\]"),
    Error("group_norm rank", over("group_norm", 2), floats(6), says=r"\[6\]"),
    Error("batch_norm one value", TRAIN, floats(1, 6, 1), says=r"\[1, 6, 1\]"),
    Error("batch_norm weight", TRAIN, IMAGES, floats(5), says=r"weight.*\[5\]"),
    Error("batch_norm running", functional("batch_norm"), floats(2, 5), MEAN, VARIANCE, says=r"running_mean.*\[6\]"),
    Error("batch_norm no running", without_running("batch_norm"), IMAGES, says="evaluation"),
    Error("batch_norm tracked running", functional("batch_norm"), IMAGES, SCALES, VARIANCE, says="running"),
    Error("batch_norm eps", without_running("batch_norm", training=True, eps=0), IMAGES, says="eps"),
    Error("instance_norm one pixel", functional("instance_norm"), floats(2, 6, 1), says=r"\[2, 6, 1\]"),
    Error("local_response_norm rank", functional("local_response_norm", 2), floats(2, 6), says=r"\[2, 6\]"),
]
