"""`distnn.summary`, and the multiply-adds that it shares with the pipeline's balancer."""

import random

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import distnn
from distnn import nn

TABLE = """\
==========================================================================================
Layer (type:depth-idx)                   Output Shape              Param #
==========================================================================================
Sequential                               [16, 10]                  --
├─Sequential: 1-1                        [16, 8, 26, 26]           --
│    └─Conv2d: 2-1                       [16, 8, 26, 26]           (80)
│    └─BatchNorm2d: 2-2                  [16, 8, 26, 26]           16
├─Flatten: 1-2                           [16, 5408]                --
├─Linear: 1-3                            [16, 10]                  54,090
==========================================================================================
Total params: 54,186
Trainable params: 54,106
Non-trainable params: 80
Total mult-adds (M): 1.73
==========================================================================================
Input size (MB): 0.05
Forward/backward pass size (MB): 1.39
Params size (MB): 0.22
Estimated Total Size (MB): 1.65
==========================================================================================
"""


def classifier():
    features = nn.Sequential(nn.Conv2d(1, 8, 3).requires_grad_(False), nn.BatchNorm2d(8))
    return nn.Sequential(features, nn.Flatten(), nn.Linear(5408, 10))


def rows(statistics):
    return [" ".join(line.split()) for line in str(statistics).split("=\n")[2].splitlines()[:-1]]


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.position = nn.Parameter(distnn.zeros(5, 4))
        self.embedding, self.head, self.spare = nn.Embedding(7, 4), nn.Linear(4, 7, bias=False), nn.Linear(1, 1)
        self.head.weight = self.embedding.weight
        self.blocks = nn.ModuleList([nn.Linear(4, 4)] * 2)

    def forward(self, tokens, scale=1):
        x = self.embedding(tokens) + self.position
        for block in self.blocks:
            x = block(x)
        return {"logits": self.head(x) * scale}


def test_the_table_is_torchinfos(capsys):
    statistics = distnn.summary(classifier(), (16, 1, 28, 28))
    assert capsys.readouterr().out == TABLE
    assert (statistics.total_mult_adds, statistics.total_output_bytes) == (1730976, 1385728)
    assert str(distnn.summary(classifier(), (1, 28, 28), batch_dim=0, verbose=0)).count("[1, 10]") == 2
    assert not capsys.readouterr().out


def test_depth_columns_and_row_settings():
    options = {"col_names": ["num_params", "mult_adds", "trainable"], "row_settings": ["var_names", "ascii_only"]}
    assert rows(distnn.summary(classifier(), (1, 1, 28, 28), depth=1, **options))[:2] == [
        "Sequential (Sequential) -- -- Partial",
        "+ Sequential (0) 96 54,096 Partial",
    ]
    listed = distnn.summary(nn.Conv1d(2, 3, 5), col_names=["kernel_size", "params_percent"], verbose=2)
    assert rows(listed) == ["Conv1d [5] 100.00%", "├─weight [3, 2, 5]", "├─bias [3]"] and "MB" not in str(listed)


def test_shared_repeated_and_unused_layers():
    statistics = distnn.summary(Tied(), (2, 5), dtypes=[distnn.long], scale=2)
    assert rows(statistics) == [
        "Tied [2, 5, 7] 20",
        "├─Embedding: 1-1 [2, 5, 4] 28",
        "├─ModuleList: 1-2 -- --",
        "│ └─Linear: 2-1 [2, 5, 4] 20",
        "│ └─Linear: 2-2 [2, 5, 4] (recursive)",
        "├─Linear: 1-3 [2, 5, 7] (recursive)",
        "├─Linear: 1-4 -- 2",
    ]
    assert (statistics.total_params, statistics.total_mult_adds) == (70, 10 * (20 + 20 + 28))
    assert str(distnn.summary(Tied(), input_data={"tokens": distnn.zeros(2, 5).long()})) == str(statistics)


@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        (lambda nn: nn.Linear(4, 6, bias=False).double(), [(2, 5, 4)]),
        (lambda nn: nn.utils.parametrizations.weight_norm(nn.Linear(4, 6, bias=False)), [(2, 4)]),
        (lambda nn: nn.Conv2d(4, 6, 3, 2, groups=2, bias=False), [(4, 9, 7)]),
        (lambda nn: nn.ConvTranspose1d(4, 6, 3, 2, bias=False), [(2, 4, 7)]),
        (lambda nn: nn.GRU(4, 6, 2, bias=False, bidirectional=True), [(5, 2, 4)]),
        (lambda nn: nn.MultiheadAttention(8, 2, bias=False, kdim=3, vdim=4), [(5, 2, 8), (7, 2, 3), (7, 2, 4)]),
    ],
)
def test_multiply_adds_agree_with_pytorchs_counter(make, shapes):
    with FlopCounterMode(display=False) as counter:
        make(torch.nn).float()(*map(torch.ones, shapes))
    assert 2 * distnn.summary(make(nn), shapes).total_mult_adds == counter.get_total_flops()


class Restless(nn.Module):
    length = 0

    def forward(self, x):
        self.length = len(x)
        self.register_buffer("table", distnn.rand(len(x)) + random.random())
        return x


@pytest.mark.parametrize("fails", [False, True])
def test_model_input_and_generators_stay_as_they_were(fails):
    last = nn.Linear(9 if fails else 3, 1)
    model = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(3), nn.Dropout().eval(), Restless(), last)
    x, mean = -distnn.rand(4, 3), model[1].running_mean
    before = distnn.get_rng_state(), random.getstate()
    if fails:
        with pytest.raises(RuntimeError, match=r"in Linear, on inputs of shape \[\[4, 3\]\]"):
            distnn.summary(model, input_data=x, mode="train")
    else:
        distnn.summary(model, input_data=x, mode="train")
        distnn.summary(model, (4, 3))
    assert distnn.equal(before[0], distnn.get_rng_state()) and before[1] == random.getstate() and (x < 0).all()
    assert [layer.training for layer in model] == [True, True, False, True, True]
    assert model[1].running_mean is mean and not mean.any() and model[1].num_batches_tracked == 0
    assert model[3].length == 0 and not model[3].state_dict()
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in model.modules())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_size": (-1, 3)}, "positive sizes"),
        ({"input_size": (1, 3), "dtypes": []}, "0 dtypes for 1"),
        ({"col_names": ["flops"]}, "'flops'"),
        ({"col_names": ["mult_adds"]}, "need input_size"),
        ({"mode": "test"}, "'test'"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        distnn.summary(nn.Linear(3, 3), **options)
