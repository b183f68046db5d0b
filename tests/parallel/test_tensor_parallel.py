import copy
import itertools
from unittest import mock

import pytest

import distnn
from distnn import distributed as dist
from distnn import nn, parallel
from distnn.nn import functional as F
from distnn.parallel import Column, Row, Vocabulary
from distnn.parallel.slicing import spread
from distnn.parallel.splits import gather_whole
from distnn.utils.checkpoint import checkpoint
from ranks import assert_passed, checks_in
from serial_twin import assert_close, assert_same_state, from_all_ranks

PAIR = {"up": "column", "down": "row"}


class Between(nn.Module):
    """Any code between two layers."""

    def __init__(self, code, wide=20, narrow=20):
        super().__init__()
        self.up, self.down, self.code = nn.Linear(6, wide), nn.Linear(narrow, 6), code
        self.norm, self.head_norm = nn.LayerNorm(wide), nn.LayerNorm(5)
        self.gain, self.table = nn.Parameter(distnn.rand(())), nn.Parameter(distnn.rand(4, 3, 3))

    def forward(self, x):
        return self.down(self.code(self, self.up(x)))


def random(*shape):
    return distnn.randn(*shape, dtype=distnn.float64)


def counting_gathers():
    return mock.patch.object(spread, "gather_parts", wraps=spread.gather_parts)


def compare(serial, plan, call, *inputs):
    """Results and all gradients equal the serial model's. Returns how many tensors were gathered."""
    serial = copy.deepcopy(serial).double()
    model, outcomes = parallel.shard_tensors(copy.deepcopy(serial), plan), []
    with counting_gathers() as gathers:
        for net in (model, serial):
            own = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
            result = call(net, *own)
            (result * distnn.arange(result.numel()).view(result.shape).cos()).sum().backward()
            grads = [x.grad for x in (*own, *net.parameters())]
            placements = [getattr(x, "placement", ()) for x in (*own, *net.parameters())]
            outcomes.append([result, *[gather_whole(*pair) for pair in zip(grads, placements) if pair[0] is not None]])
    for number, pair in enumerate(zip(*outcomes, strict=True)):
        assert_close(*pair, f"tensor {number} of {call}")
    assert_same_state(model, serial)
    return gathers.call_count


def compare_between(code, plan=PAIR, **sizes):
    return compare(Between(code, **sizes), plan, nn.Module.__call__, random(2, 3, 6))


def attend(q, k, v, **options):
    return F.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2).contiguous().view(2, 3, 20)


def as_heads(x):
    return x.view(2, 3, -1, 5).transpose(1, 2)


def check_elementwise_code_gathers_nothing():
    for code in (
        lambda net, h: F.gelu(h),
        lambda net, h: F.relu(h, inplace=True).square(),
        lambda net, h: -h * h.sigmoid() - 1,
        lambda net, h: net.gain * F.silu(h) * net.norm.weight + net.table[0, :, :1],  # replicated parameters
        lambda net, h: F.dropout(h.double(), 0).reshape(-1, h.size(-1)),
    ):
        assert compare_between(code) == 0
    gated = {"up": Column(parts=2), "down": "row"}
    assert compare_between(lambda net, h: distnn.mul(*h.chunk(2, -1)), gated, wide=40) == 0


def check_written_out_attention_gathers_nothing():
    plan = {"up": Column(parts=3, unit=5), "down": Row(unit=5)}
    for code in (
        lambda net, h: attend(*map(as_heads, h.split(20, dim=2)), is_causal=True),
        lambda net, h: attend(*h.view(2, 3, 3, 4, 5).permute(2, 0, 3, 1, 4).unbind(), attn_mask=net.table),
        lambda net, h: attend(*map(as_heads, h.chunk(3, -1)), attn_mask=net.table[0]),
    ):
        assert compare_between(code, plan, wide=60) == 0


def check_grouped_queries_gather_nothing():
    def mixed(net, x):
        q, k = (net[name](x).unflatten(-1, (-1, 2)).transpose(0, 1) for name in "qk")
        return net.out(F.scaled_dot_product_attention(q, k, k, enable_gqa=True).transpose(0, 1).flatten(1))

    layers = nn.ModuleDict({"q": nn.Linear(6, 16), "k": nn.Linear(6, 8), "out": nn.Linear(16, 6)})
    assert compare(layers, {"q": Column(unit=4), "k": Column(unit=2), "out": Row(unit=4)}, mixed, random(3, 6)) == 0
    assert compare(layers, {"q": Column(unit=2), "out": "row"}, mixed, random(3, 6)) > 0


def write_through_a_view(net, h):
    pieces = h.view(2, 3, 4, 5).chunk(2, 1)
    h[:, 0] *= 2
    pieces[1].mul_(3)
    return h + distnn.cat(pieces, 1).flatten(2)


def check_any_other_code_gives_the_serial_answer():
    for code in (
        lambda net, h: net.norm(h),
        lambda net, h: h.softmax(-1) / h.detach().max(),
        lambda net, h: net.head_norm(h.view(2, 3, 4, 5)).flatten(2),
        lambda net, h: distnn.cat(h.chunk(2, -1)[::-1], -1),
        lambda net, h: attend(*[h.view(2, 3, 5, 4).transpose(1, 2)] * 3),  # the ranks' parts are not whole heads
        lambda net, h: F.scaled_dot_product_attention(h, h, h),
        lambda net, h: checkpoint(lambda: net.norm(h.tanh())) + checkpoint(distnn.sin, h),
        lambda net, h: h * net.up.weight[:, 0] + net.down.weight.sum(0),
        write_through_a_view,
    ):
        assert compare_between(code) > 0


def check_any_plan_gives_the_serial_answer():
    for first, second in itertools.product(["column", "row", "vocabulary", None], repeat=2):
        compare_between(lambda net, h: h.tanh(), {k: v for k, v in (("up", first), ("down", second)) if v})
    compare_between(lambda net, h: h.tanh(), {"up": Column(parts=2, unit=2), "down": Row(unit=4)})
    alone = parallel.shard_tensors(nn.Linear(3, 7), {"": "column"})
    assert type(alone(distnn.ones(3))) is distnn.Tensor and len(alone.weight) < 7 and isinstance(alone, nn.Linear)


def check_second_derivatives():
    def slope(net, x):
        return distnn.autograd.grad(net(x).square().sum(), x, create_graph=True)[0]

    for code in (lambda net, h: h.tanh() * net.norm.weight, lambda net, h: h.softmax(-1)):
        compare(Between(code), PAIR, slope, random(2, 3, 6))


def check_attention_by_heads():
    def joined(output, weights):
        return output if weights is None else distnn.cat([output.flatten(), weights.flatten()])

    x, memory, padding = random(3, 2, 8), random(5, 2, 8), distnn.arange(10).view(2, 5) % 4 == 3
    for settings, call, inputs in (
        ({}, lambda net, x: net(x, x, x, need_weights=False), [x]),
        ({"bias": False}, lambda net, x, mask: net(x, x, x, attn_mask=mask), [x[:, 0], random(3, 3)]),
        ({"batch_first": True}, lambda net, x, y: net(x, y, y, average_attn_weights=False), [x, random(3, 4, 8)]),
        (
            {"add_bias_kv": True, "add_zero_attn": True, "vdim": 3},
            lambda net, x, y, mask: net(x, y, y[..., :3], padding, attn_mask=mask),
            [x, memory, random(8, 3, 5)],
        ),
    ):
        layer = nn.MultiheadAttention(8, 4, **settings)
        for parameter in layer.parameters():
            nn.init.normal_(parameter, std=0.4)
        compare(layer, {"": "heads"}, lambda *args, call=call: joined(*call(*args)), *inputs)


def check_embedding_by_vocabulary():
    for settings in ({}, {"padding_idx": -2}, {"max_norm": 1.0, "scale_grad_by_freq": True}, {"sparse": True}):
        for tokens in ([[9, 1, 4], [10, 1, 5]], [1, 2], 7):
            compare(nn.Embedding(11, 4, **settings), {"": "vocabulary"}, nn.Module.__call__, distnn.tensor(tokens))
    with pytest.raises(IndexError, match="got 11"):
        parallel.shard_tensors(nn.Embedding(11, 4), {"": "vocabulary"})(distnn.tensor([0, 11]))


def check_cross_entropy_by_vocabulary():
    labels, plan = distnn.tensor([[0, 10, 3], [5, 3, 7]]), {"": Vocabulary(gather=False)}
    choices = {"reduction": ("mean", "sum", "none"), "label_smoothing": (0, 0.2), "weight": (None, random(11).abs())}
    for values in itertools.product(*choices.values()):
        options = dict(zip(choices, values), ignore_index=3)
        for loss in (
            lambda net, x, options=options: parallel.cross_entropy(net(x).view(-1, 11), labels.view(-1), **options),
            lambda net, x, options=options: parallel.cross_entropy(net(x).transpose(1, 2), labels, **options),
        ):
            assert compare(nn.Linear(4, 11), plan, loss, 500 * random(2, 3, 4)) == 0
    compare(nn.Linear(4, 11), plan, lambda net, x, y: parallel.cross_entropy(net(x), y), random(2, 4), random(2, 11))
    with pytest.raises(IndexError, match="got 11"):
        parallel.cross_entropy(parallel.shard_tensors(nn.Linear(4, 11), plan)(distnn.ones(1, 4)), distnn.tensor([11]))


def check_autocast():
    serial, x = Between(lambda net, h: attend(*[as_heads(F.gelu(h))] * 3)), distnn.randn(2, 3, 6)
    model = parallel.shard_tensors(copy.deepcopy(serial), {"up": Column(unit=5), "down": Row(unit=5)})
    with distnn.autocast("cpu"), counting_gathers() as gathers:
        ours, expected = model(x), serial(x)
    assert ours.dtype is expected.dtype is distnn.bfloat16 and not gathers.called
    assert_close(ours, expected, tolerance=0.02)


def check_ranks_take_the_first_ones_weights_and_seed():
    distnn.manual_seed(0)
    serial, draw = Between(None), distnn.rand(3).tolist()
    distnn.manual_seed(dist.get_rank())
    model = parallel.shard_tensors(Between(None), PAIR)
    assert_same_state(model, serial)
    assert distnn.rand(3).tolist() == draw
    parallel.load_full_state_dict(model, (other := Between(None)).state_dict())
    assert_same_state(copy.deepcopy(model), other)


def check_dropout_differs_between_shards_only_and_replays():
    masks = []

    def dropped(net, h):
        h = F.dropout(h * 0 + 1) * h
        masks.append(str((h.part != 0).tolist()))
        return h

    model = parallel.shard_tensors(
        nn.Sequential(Between(dropped, 60, 60), nn.Dropout()), {"0.up": "column", "0.down": "row"}
    )
    x, outcomes = distnn.randn(9, 6), []
    for call in (model, lambda x: checkpoint(model, x)):
        distnn.manual_seed(5)
        result = call(x)
        outcomes.append([result.tolist(), distnn.autograd.grad(result.sum(), model[0].up.weight)[0].tolist()])
    assert outcomes[0] == outcomes[1] and len(masks) == 3 and len(set(masks)) == 1
    assert len(set(from_all_ranks(masks[0]))) == dist.get_world_size()
    assert all(result == outcomes[0][0] for result in from_all_ranks(outcomes[0][0]))

    layer, x = parallel.shard_tensors(nn.MultiheadAttention(12, 6, 0.5), {"": "heads"}), distnn.randn(8, 12)
    kept = layer(x, x, x, average_attn_weights=False)[1] != 0
    assert len({str(head) for head in kept.tolist()}) == 6


def check_impossible_plans_fail_at_once():
    model = nn.ModuleDict(
        {
            "embed": nn.Embedding(9, 4),
            "mix": nn.MultiheadAttention(4, 1),
            "head": nn.Linear(4, 9),
            "normed": nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
            "last": nn.Linear(8, 8),
        }
    )
    model.head.weight = model.embed.weight
    for plan, reason in (
        ({"last": "row", "*.up": "column"}, r"'\*.up' matches no module.*'head'"),
        ({"embed": "column"}, "`embed` is a Embedding"),
        ({"last": "rows"}, "a style is one of"),
        ({"last": "row", "la*": "column"}, "two styles"),
        ({"last": Column(parts=3)}, "not 3 equal parts"),
        ({"mix": "heads"}, "1 heads to share out"),
        ({"*.out_proj": "row"}, "part of an attention layer"),
        ({"embed": "vocabulary"}, "`embed.weight` and `head.weight` are tied"),
        ({"normed": "row"}, "computes its weight"),
        ({"last": "row" if dist.get_rank() else "column"}, "different plans"),
    ):
        with pytest.raises(ValueError, match=reason):
            parallel.shard_tensors(model, plan)
    parallel.shard_tensors(model, {"last": "column"})
    with pytest.raises(ValueError, match="parallel already"):
        parallel.shard_tensors(model, {"last": "column"})
    with pytest.raises(RuntimeError, match="gave `last` different inputs"):
        model.last(distnn.full((8,), 1.0 + dist.get_rank()))


@pytest.mark.parametrize("check", checks_in(__file__))
@pytest.mark.parametrize(
    "job",
    [
        pytest.param({"ranks": 3}, id="zmq", marks=pytest.mark.xdist_group("tensors on zmq")),
        pytest.param({"ranks": 2, "backend": "mpi"}, id="mpi", marks=pytest.mark.xdist_group("tensors on mpi")),
    ],
)
def test_tensor_parallel(job, check):
    assert_passed(__file__, check, **job)
