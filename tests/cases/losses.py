import math

import numpy as np

import distnn
from cases.layers import functional
from oracle import HALVES, Case, Error, N, Spec, exactly, floats, ints, positive


def chances(*shape, **options):
    return floats(*shape, low=0.02, high=0.98, **options)


def signs(*shape, dtype=None):
    return Spec(shape, lambda random, size: random.choice([-1, 1], size), dtype, tracked=False)


def keyword(name, option, **options):
    """The last tensor goes by keyword."""
    return lambda T, *tensors: functional(name, **{option: tensors[-1]}, **options)(T, *tensors[:-1])


def pixel_nll(**options):
    """PyTorch's backward fails on a strided input."""
    return lambda T, x, *rest: T.nn.functional.nll_loss(x if T is distnn else x.contiguous(), *rest, **options)


def ctc(input_lengths, target_lengths, **options):
    return lambda T, logits, targets: T.nn.functional.ctc_loss(
        logits.log_softmax(-1), targets, input_lengths, target_lengths, **options
    )


X, EXTREMES = floats(N, 19), exactly([-200.0, -30, -1, 0, 0, 1, 30, 200])
IMAGES, PIXELS, CLASS_WEIGHTS = floats(N, 4, 3, 5), ints(N, 3, 5, high=4), positive(4, tracked=False)
SPEECH, WORDS = floats(30, 4, 6), ints(4, 11, low=1, high=6)
CASES = [
    Case("mse", functional("mse_loss"), X, X, dtypes=HALVES),
    Case("mse broadcast", functional("mse_loss", reduction="sum"), floats(3, 1), floats(3)),
    Case("mse weighted", keyword("mse_loss", "weight"), X, X, positive(N, 19)),
    Case("mse legacy flags", functional("mse_loss", False, True), X, X),
    Case("l1", functional("l1_loss", reduction="none"), X, X, dtypes=("int64",)),
    Case("l1 weighted", keyword("l1_loss", "weight", reduction="sum"), X, X, positive(N, 19)),
    Case("l1 ties", functional("l1_loss"), exactly([1.0, 2]), exactly([1.0, 3])),
    Case("smooth_l1", functional("smooth_l1_loss", beta=1.7), X, X),
    Case("smooth_l1 without a bend", functional("smooth_l1_loss", beta=0), X, X),
    Case("huber", keyword("huber_loss", "weight", delta=2), X, X, positive(N, 19)),
    Case("poisson", functional("poisson_nll_loss", full=True), X, floats(N, 19, low=0.1, high=4)),
    Case("poisson of rates", functional("poisson_nll_loss", False, eps=0.1), positive(N, 19), positive(19)),
    Case("gaussian", functional("gaussian_nll_loss", True, 2.0), X, X, positive(N, 19)),
    Case("gaussian one variance a row", functional("gaussian_nll_loss"), X, X, positive(N)),
    Case("gaussian one variance", functional("gaussian_nll_loss", 0.5), X, X),
    Case("bce", functional("binary_cross_entropy"), chances(N, 19), chances(N, 19, tracked=False), dtypes=HALVES),
    Case("bce of targets", functional("binary_cross_entropy"), chances(3, 4), chances(3, 4), second=False),
    Case(
        "bce certain",
        functional("binary_cross_entropy", reduction="none"),
        exactly([0.0, 0, 1, 1], "float32"),
        exactly([0.0, 1, 0, 1], "float32", tracked=False),
        positive(4, tracked=False, dtype="float32"),
        second=False,
    ),
    Case("logits", functional("binary_cross_entropy_with_logits"), X, chances(N, 19), positive(19, tracked=False)),
    Case("logits extreme", functional("binary_cross_entropy_with_logits", reduction="none"), EXTREMES, chances(8)),
    Case(
        "logits balanced",
        keyword("binary_cross_entropy_with_logits", "pos_weight"),
        X,
        chances(N, 19),
        positive(19, tracked=False),
    ),
    Case("soft_margin", functional("soft_margin_loss"), X, signs(N, 19)),
    Case("multilabel_soft_margin", functional("multilabel_soft_margin_loss"), X, chances(N, 19), positive(19)),
    Case("kl_div", functional("kl_div", reduction="batchmean"), X, chances(N, 19)),
    Case("kl_div of logs", functional("kl_div", log_target=True), X, X),
    Case("kl_div one-hot", functional("kl_div", reduction="sum"), floats(2), exactly([0.0, 1], tracked=False)),
    Case("margin_ranking", functional("margin_ranking_loss", 0.5), X, X, signs(N, 19, dtype="int64")),
    Case("hinge_embedding", functional("hinge_embedding_loss", 0.7), X, signs(N, 19)),
    Case("cosine_embedding", functional("cosine_embedding_loss", -0.1), floats(9, 5), floats(9, 5), signs(9)),
    Case("triplet", functional("triplet_margin_loss"), X, X, X),
    Case("triplet swapped", functional("triplet_margin_loss", 3.0, 1, swap=True, reduction="none"), X, X, X),
    Case("multi_margin", functional("multi_margin_loss"), floats(3, 19), ints(3, high=19), second=False),
    Case(
        "multi_margin squared",
        keyword("multi_margin_loss", "weight", p=2, margin=0.5, reduction="none"),
        floats(5, 4),
        ints(5, high=4),
        CLASS_WEIGHTS,
        second=False,
    ),
    Case(
        "multilabel_margin",
        functional("multilabel_margin_loss", reduction="none"),
        floats(3, 4),
        exactly([[3, 0, -1, 1], [-1, 0, 0, 0], [2, 2, 1, -1]], "int64"),
        second=False,
    ),
    Case("cosine_similarity", functional("cosine_similarity"), X, X, dtypes=HALVES),
    Case("cosine_similarity of images", functional("cosine_similarity"), IMAGES, IMAGES),
    Case("cosine_similarity of all pairs", functional("cosine_similarity", -1), floats(4, 1, 5), floats(3, 5)),
    Case(
        "cosine_similarity of short vectors",
        functional("cosine_similarity", eps=0.5),
        exactly([[0.0, 0], [0.1, 0.2]]),
        floats(2, 2),
        second=False,
    ),
    Case("pairwise_distance", functional("pairwise_distance"), X, floats(19)),
    Case("pairwise_distance of pairs", functional("pairwise_distance", eps=0.1, keepdim=True), X, X),
    Case("pairwise_distance of none", lambda T, x: T.pairwise_distance(x, x.detach(), eps=0), X, second=False),
    Case("pairwise_distance options", functional("pairwise_distance", 3, 0.1, True), X, X),
    Case("pdist", functional("pdist", 1.5), floats(5, 3), second=False),
    Case("nll_loss of images", pixel_nll(ignore_index=2), IMAGES, PIXELS, CLASS_WEIGHTS, dtypes=HALVES),
    Case("nll_loss of each pixel", pixel_nll(reduction="none"), IMAGES, PIXELS),
    Case("nll_loss single", functional("nll_loss"), floats(4), exactly(2, "int64")),
    Case("smoothed", functional("cross_entropy", label_smoothing=0.1), floats(5, 37), ints(5, high=37), dtypes=HALVES),
    Case("wholly smoothed", functional("cross_entropy", label_smoothing=1), floats(5, 37), ints(5, high=37)),
    Case("many samples", functional("cross_entropy"), floats(300, 3), ints(300, high=3), dtypes=HALVES),
    Case(
        "many pixels",
        functional("cross_entropy", ignore_index=1, reduction="none", label_smoothing=0.2),
        floats(N, 4, 13, 23),
        ints(N, 13, 23, high=4),
        CLASS_WEIGHTS,
    ),
    Case("many pixels and classes", functional("cross_entropy"), floats(2, 50, 130), ints(2, 130, high=50)),
    Case("whole vectors of classes", functional("cross_entropy"), floats(2, 1024), ints(2, high=1024)),
    Case("mse in pieces", functional("mse_loss"), floats(3, 37, 99), floats(3, 37, 99)),
    Case("mse of two layouts", lambda T, x, y: T.nn.functional.mse_loss(x.mT, y), floats(2, 5, 3), floats(2, 3, 5)),
    Case("ctc", ctc([30, 25, 30, 9], [11, 8, 0, 3]), SPEECH, WORDS, second=False),
    Case(
        "ctc end to end",
        ctc([30, 25, 30, 9], [4, 1, 2, 3], blank=5, reduction="sum"),
        SPEECH,
        ints(10, high=5, dtype="int32"),
        second=False,
    ),
    Case(
        "ctc impossible",
        ctc([30, 5, 0, 0], [11, 8, 0, 3], reduction="none", zero_infinity=True),
        SPEECH,
        WORDS,
        second=False,
    ),
    Case("ctc single", ctc([7], [3], reduction="none"), floats(7, 20), exactly([4, 4, 19], "int64"), second=False),
    Case("ctc without labels", ctc([3, 2], [0, 0]), floats(3, 2, 4), exactly(np.zeros((2, 0)), "int64"), second=False),
    Error("mse shapes", functional("mse_loss"), floats(3), floats(4), says="3.*4"),
    Error("mse weights", keyword("mse_loss", "weight"), X, X, floats(19), says=r"\[19\]"),
    Error("beta", functional("smooth_l1_loss", beta=-1), X, X, says="-1"),
    Error("delta", functional("huber_loss", delta=0), X, X, says="delta"),
    Error("variance", functional("gaussian_nll_loss"), floats(2), floats(2), exactly([1.0, -2]), says="-2"),
    Error("variance size", functional("gaussian_nll_loss"), X, X, positive(19), says=r"\[19\]"),
    Error("bce input", functional("binary_cross_entropy"), exactly([0.5, 1.5]), chances(2), says="input.*1.5"),
    Error("bce nan", functional("binary_cross_entropy"), exactly([math.nan]), chances(1), says="input.*nan"),
    Error(
        "bce target", functional("binary_cross_entropy", reduction="none"), chances(1), exactly([-1.0]), says="target"
    ),
    Error("bce sizes", functional("binary_cross_entropy"), chances(3, 1), chances(3), says=r"\[3\].*\[3, 1\]"),
    Error("logits labels", functional("binary_cross_entropy_with_logits"), floats(3), ints(3, high=2), says="int64"),
    Error("ranking ranks", functional("margin_ranking_loss"), X, X, signs(19), says=r"target \[19\]"),
    Error("triplet margin", functional("triplet_margin_loss", 0), X, X, X, says="margin"),
    Error("multi_margin class", functional("multi_margin_loss"), floats(1, 3), exactly([3], "int64"), says="target 3"),
    Error("ctc input length", ctc([31, 1, 1, 1], [1] * 4), SPEECH, WORDS, says="30.*31"),
    Error("ctc target length", ctc([30] * 4, [12, 1, 1, 1]), SPEECH, WORDS, says="11.*12"),
    Error("ctc batch", ctc([30] * 3, [1] * 3), SPEECH, WORDS, says="4.*3"),
    Error("ctc targets", ctc([30] * 4, [1] * 4), SPEECH, ints(5, low=1, high=6), says=r"\[5\]"),
    Error("ctc blank", ctc([30] * 4, [1] * 4, blank=6), SPEECH, WORDS, says="blank"),
]
