from harness import Bench, floats, forward_and_backward, ints, op


def against(name, shape, make_target, prepare=lambda scores: scores, dtype="float32", **options):
    """A loss whose target, `make_target(T)`, needs no gradient."""

    def build(T):
        input, target = prepare(floats(T, *shape)).to(getattr(T, dtype)).requires_grad_(), make_target(T)
        return forward_and_backward(T, lambda x: getattr(T.nn.functional, name)(x, target, **options), input)

    details = [f"{key}={value}" for key, value in options.items()] + [dtype] * (dtype != "float32")
    return Bench(" ".join([name, "x".join(map(str, shape)), *details]), build)


def against_classes(name, *shape, **options):
    return against(name, shape, lambda T: ints(T, shape[1], shape[0], *shape[2:]), **options)


def against_chances(name, *shape, **options):
    return against(name, shape, lambda T: floats(T, *shape, seed=1).sigmoid(), **options)


def ctc(time, batch, classes, labels):
    def build(T):
        scores, targets = floats(T, time, batch, classes).log_softmax(2), ints(T, classes - 1, batch, labels) + 1
        lengths = T.full((batch,), time), T.full((batch,), labels)
        return forward_and_backward(T, T.nn.CTCLoss(), scores.requires_grad_(), targets, *lengths)

    return Bench(f"ctc_loss {time}x{batch}x{classes} labels={labels}", build)


def of_pairs(name, count, *shape):
    return op(name, lambda T, *tensors: getattr(T.nn.functional, name)(*tensors), *[shape] * count)


CASES = [
    against_classes("cross_entropy", 32, 10),
    against_classes("cross_entropy", 128, 10),
    against_classes("cross_entropy", 5000, 7),
    against_classes("cross_entropy", 1000, 65),
    against_classes("cross_entropy", 777, 3001),
    against_classes("cross_entropy", 4, 3, 128, 128),
    against_classes("cross_entropy", 4, 21, 77, 77),
    against_classes("cross_entropy", 256, 1000, label_smoothing=0.1),
    against_classes("cross_entropy", 256, 1000, dtype="bfloat16"),
    against_chances("cross_entropy", 256, 1000),
    against_classes("nll_loss", 64, 10),
    against_classes("nll_loss", 700, 3001),
    against_classes("nll_loss", 4, 21, 77, 77),
    ctc(20, 2, 11, 5),
    ctc(200, 16, 37, 40),
    ctc(50, 8, 3001, 12),
]
for shape in [(32, 1), (500, 784)]:
    CASES += [
        against_chances("mse_loss", *shape),
        against_chances("l1_loss", *shape),
        against_chances("smooth_l1_loss", *shape),
        against_chances("binary_cross_entropy", *shape, prepare=lambda scores: scores.sigmoid()),
        against_chances("binary_cross_entropy_with_logits", *shape),
        against_chances("kl_div", *shape, reduction="batchmean"),
        against_chances("poisson_nll_loss", *shape),
    ]
for shape in [(8, 37), (512, 300)]:
    CASES += [
        of_pairs("cosine_similarity", 2, *shape),
        of_pairs("pairwise_distance", 2, *shape),
        of_pairs("triplet_margin_loss", 3, *shape),
        against_classes("multi_margin_loss", *shape),
    ]
