from oracle import Case, Error, N, exactly, floats

X = floats(N, 4, 5)
FULL = floats(3, 4, 5)
IMAGES = floats(2, 3, 4, 5)


def reshaped_in_place(T, x):
    y = x * 1
    earlier = y[0]
    y.unsqueeze_(1).transpose_(0, 2).squeeze_(1).mul_(2)
    row = y[1]
    return y, earlier, row.t_().add_(1)


def strided_views(T, x):
    y = x.contiguous()[1:]
    return y.as_strided((3, 4), (2, 1)), T.as_strided(y, (2, 2), (0, 7), 25), y.storage_offset() * T.ones(1)


def written_through_diagonal(T, x):
    y = x * 1
    y.diagonal(1, 2, 1).mul_(3)
    y[0].fill_diagonal_(2)
    return y.triu_(-1)


def formats(T, x):
    last = x.contiguous(memory_format=T.channels_last)
    results = [last, last.clone(), last.double(), last.to(memory_format=T.contiguous_format), T.zeros_like(last)]
    results += [x.to(T.float64, memory_format=T.channels_last), T.ones_like(last, memory_format=T.contiguous_format)]
    return results, [(y.stride(), y.is_contiguous(), y.is_contiguous(memory_format=T.channels_last)) for y in results]


CASES = [
    Case("repeat", lambda T, x: (x.repeat(2, 1, 3), x.repeat(2, 1, 0, 1), x.tile(2), T.tile(x, (2, 1))), X),
    Case(
        "repeat_interleave",
        lambda T, x, n: (
            x.repeat_interleave(2),
            x.repeat_interleave(3, 1),
            x.repeat_interleave(n, 1),
            T.repeat_interleave(n),
        ),
        X,
        exactly([2, 0, 1, 3], "int64"),
    ),
    Case(
        "flip", lambda T, x: (x.flip(0, 2), T.flip(x, [1]), x.fliplr(), x.flipud(), reversed(x)), X, dtypes=("uint8",)
    ),
    Case("flip long rows", lambda T, x: (x.flip(1), x.t().flip(0)), floats(20, 37)),
    Case("flip short rows", lambda T, x: (x.flip(1), x.flip(2), x.flip(0, 1, 2)), floats(N, 37, 2)),
    Case("repeat long runs", lambda T, x: (x.repeat_interleave(7, 1), x.repeat_interleave(30, 2)), X),
    Case("rot90", lambda T, x: [x.rot90(k, (2, 1)) for k in range(-1, 3)], X),
    Case("roll", lambda T, x: (x.roll(7), x.roll(-1, 0), x.roll((1, -7, 2), (1, 2, 1))), X),
    Case("triangles", lambda T, x: [f(x, k) for f in (T.tril, T.triu) for k in (-9, -1, 0, 2, 9)], X, dtypes=("bool",)),
    Case("large triangle", lambda T, x: (x.tril(-3), x.t().triu(5)), floats(40, 70)),
    Case("diagonal", lambda T, x: (x.diagonal(), x.diagonal(-1, 2, 1), x.diagonal(7), x.sum(0).diag(1)), X),
    Case(
        "diag_embed",
        lambda T, x: (x.diag_embed(), x.diag_embed(-1, 0, 2), x.sum(0).diag(2), x.diagflat()),
        floats(N, 2),
    ),
    Case("write through a diagonal", written_through_diagonal, FULL),
    Case("wrapped diagonal", lambda T: T.zeros(8, 3).fill_diagonal_(1, wrap=True)),
    Case("block_diag", lambda T, a, b: T.block_diag(a, b, a), floats(2, 3), floats(2)),
    Case("unfold", lambda T, x: (x.unfold(1, 2, 1), x.unfold(-1, 2, 3), x.unfold(2, 5, 1)), X),
    Case(
        "unflatten", lambda T, x: (x.unflatten(1, (2, -1)), x.ravel(), T.atleast_3d(x.sum(0)), T.atleast_2d(x.sum())), X
    ),
    Case(
        "broadcast",
        lambda T, a, b: (T.broadcast_tensors(a, b), b.broadcast_to(a.shape), a.sum_to_size(4, 1)),
        X,
        floats(4, 1),
    ),
    Case(
        "stacks",
        lambda T, a, b: [f([a, b]) for f in (T.hstack, T.vstack, T.dstack, T.column_stack)],
        floats(4),
        floats(4),
    ),
    Case("large joins", lambda T, a, b: (T.cat([a, b], 1), T.stack([a, b], 1)), floats(3, 40, 70), floats(3, 40, 70)),
    Case("many parts", lambda T, x: (T.stack(x.unbind(1), -1), T.cat(x.split(2, 1)[::-1], 1)), floats(N, 61, 2)),
    Case("stack scalars", lambda T, a, b: (T.stack([a, b]), T.stack([a, b.double()])), floats(), floats()),
    Case(
        "tensor_split",
        lambda T, x: (x.tensor_split(sections=3, dim=2), x.tensor_split([3, 1, 9], 1), x.hsplit(2), x.dsplit([2])),
        X,
    ),
    Case("split a permuted tensor", lambda T, x: x.permute(2, 0, 1).unbind()[1:], X),
    Case("in-place views", reshaped_in_place, FULL),
    Case("as_strided", strided_views, FULL),
    Case(
        "view as dtype", lambda T, x: [x.contiguous().view(t) for t in (T.int32, T.uint8)], floats(3, 4, tracked=False)
    ),
    Case("memory formats", formats, IMAGES),
    Case("eye", lambda T: (T.eye(3), T.eye(2, 4, dtype=T.bool), T.eye(5, 2), T.eye(0), T.eye(2, requires_grad=True))),
    Case(
        "linspace",
        lambda T: (
            T.linspace(-1, 3, 8),
            T.linspace(2, 5, 1),
            T.linspace(0, 9, 4, dtype=T.int64),
            T.logspace(0, 2, 5, 2),
        ),
    ),
    Case(
        "meshgrid", lambda T, a, b: (T.meshgrid(a, b, a, indexing="xy"), T.cartesian_prod(a, b)), floats(2), floats(3)
    ),
    Case("triangle indices", lambda T: (T.tril_indices(3, 4, 1), T.triu_indices(4, 3, -1, dtype=T.int32))),
    Error("late misfit", lambda T, x: T.stack([x] * 24 + [x[:2]]), FULL, says="entry 24"),
    Error("number as data", lambda T: T.FloatTensor(3.0), says="3.0"),
    Error("repeat count", lambda T, x: x.repeat(2), FULL, says=r"\[3, 4, 5\].*\[2\]"),
    Error("negative repeats", lambda T, x: x.repeat_interleave(T.tensor([1, -2, 1]), 0), FULL, says="-2"),
    Error("roll lengths", lambda T, x: x.roll((1, 2), 0), FULL, says=r"\[1, 2\].*\[0\]"),
    Error("triangle of a vector", lambda T, x: x.tril(), floats(3), says=r"\[3\]"),
    Error("window size", lambda T, x: x.unfold(1, 5, 1), FULL, says="size 4 with size 5"),
    Error("strided bounds", lambda T, x: x.as_strided((7, 9), (9, 1)), FULL, says="63 elements.*60"),
    Error("negative stride", lambda T, x: x.as_strided((2,), (-1,), 5), FULL, says=r"\[-1\]"),
    Error("view as a wider dtype", lambda T, x: x.view(T.float64), FULL, says="whole new element"),
    Error("channels_last rank", lambda T, x: x.contiguous(memory_format=T.channels_last), FULL, says="rank 4"),
    Error("leaf reshaped in place", lambda T, x: x.unsqueeze_(0), FULL, says="leaf"),
]
