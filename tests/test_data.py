import random
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch

import distnn
from distnn.utils.data import DataLoader, Subset, TensorDataset, default_collate
from oracle import on_both

Pair = namedtuple("Pair", "name value")
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.mark.parametrize("drop_last", [False, True])
def test_shuffles_are_pytorchs(drop_last):
    def run(T):
        data = T.utils.data
        T.manual_seed(3)
        dataset = data.Subset(data.TensorDataset(T.rand(12, 2), T.arange(12)), range(1, 12))
        loaders = [
            data.DataLoader(dataset, 4, shuffle=True, drop_last=drop_last, generator=generator)
            for generator in (None, T.Generator().manual_seed(5))
        ]
        return [[len(loader), *loader, *loader] for loader in loaders], T.rand(1)

    on_both(run)


def test_collation():
    samples = [
        {"array": np.full(2, i, np.int16), "pair": Pair(str(i), i / 2), "nested": [i, (i > 0,)]} for i in range(3)
    ]
    on_both(lambda T: list(T.utils.data.DataLoader(samples, batch_size=2)))


def test_a_subclass_of_tensor_dataset_is_asked_for_each_sample():
    class Doubled(TensorDataset):
        def __getitem__(self, index):
            return 2 * self.tensors[0][index].item()

    assert next(iter(DataLoader(Doubled(distnn.arange(3)), 3))).tolist() == [0, 2, 4]


def test_a_subclass_of_subset_is_asked_for_each_sample():
    class Negated(Subset):
        def __getitem__(self, index):
            return -super().__getitem__(index)[0]

    assert next(iter(DataLoader(Negated(TensorDataset(distnn.arange(5)), [4, 1]), 2))).tolist() == [-4, -1]


def test_collation_keeps_the_types_of_containers():
    batch = default_collate([OrderedDict(pair=Pair("a", np.float32(1)), flipped=np.arange(3)[::-1])] * 2)
    assert type(batch) is OrderedDict and type(batch["pair"]) is Pair
    assert batch["pair"].value.dtype is distnn.float32 and batch["flipped"].tolist() == [[2, 1, 0]] * 2


def test_samplers_and_splits_are_pytorchs():
    def run(T):
        data, ten = T.utils.data, range(10)
        samplers = [
            data.RandomSampler(ten, True, 70),
            data.RandomSampler(ten, num_samples=23),
            data.SubsetRandomSampler([3, 5, 8, 13]),
            data.WeightedRandomSampler([0.1, 3, 0, 2], 20),
            data.WeightedRandomSampler(T.rand(9), 5, replacement=False),
        ]
        splits = [*data.random_split(ten, [3, 7]), *data.random_split(ten, [0.35, 0.35, 0.3])]
        return [(len(sampler), list(sampler)) for sampler in samplers], [split.indices for split in splits], T.rand(1)

    on_both(run)


@pytest.mark.parametrize("size", [0, 1, 8, 11])
@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"drop_last": True, "seed": 4}])
def test_distributed_sampler_is_pytorchs(size, options):
    def run(T):
        samplers = [T.utils.data.distributed.DistributedSampler(range(size), 4, rank, **options) for rank in range(4)]
        samplers[1].set_epoch(3)
        return [(len(sampler), list(sampler)) for sampler in samplers]

    on_both(run)


def counting(T, *lengths):
    """Worker i gives `lengths[i]` samples."""

    class Counting(T.utils.data.IterableDataset):
        def __iter__(self):
            worker = getattr(T.utils.data.get_worker_info(), "id", 0)
            return iter(range(100 * worker, 100 * worker + lengths[worker]))

        def __len__(self):
            return sum(lengths)

    return Counting()


def test_combined_datasets_and_unbatched_loading():
    def run(T):
        data = T.utils.data
        rows = data.TensorDataset(T.arange(4))
        joined = rows + data.Subset(rows, T.tensor([3, 0]))
        loaders = [
            data.DataLoader(joined, 4),
            data.DataLoader(joined.datasets[1], 2),
            data.DataLoader(data.StackDataset(rows, "abcd"), 3),
            data.DataLoader(data.StackDataset(x=rows, y=range(4)), batch_sampler=[[1, 2], [0]]),
            data.DataLoader(counting(T, 3) + counting(T, 2), 2),
            data.DataLoader(rows, None, sampler=[[0, 1], [3]]),
            data.DataLoader([{"x": np.ones(2), "y": (np.int8(1), "a", 2)}], None),
        ]
        return joined[-1], [[len(loader), loader.batch_size, *loader] for loader in loaders]

    on_both(run)


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_draw_pytorchs_numbers(persistent):
    def run(T):
        def collate(samples):
            info = T.utils.data.get_worker_info()
            return samples, info.id, info.seed, T.rand(2), random.random(), np.random.rand()

        options = {"num_workers": 2, "collate_fn": collate, "persistent_workers": persistent}
        loader = T.utils.data.DataLoader(range(11), 2, shuffle=True, **options)
        return list(loader), list(loader), T.rand(1)

    on_both(run)


@pytest.mark.parametrize("options", [{"batch_size": None}, {"batch_size": 2, "drop_last": True}, {"batch_size": 2}])
def test_unequal_streams_interleave_as_in_pytorch(options):
    def run(T):
        loader = T.utils.data.DataLoader(counting(T, 3, 0, 9), num_workers=3, persistent_workers=True, **options)
        return next(iter(loader)), list(loader), list(loader)

    on_both(run)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda T, data: data.DataLoader([1], num_workers=-1),
        lambda T, data: data.DataLoader([1], prefetch_factor=2),
        lambda T, data: data.DataLoader([1], persistent_workers=True),
        lambda T, data: data.DataLoader([1], num_workers=1, multiprocessing_context="thread"),
        lambda T, data: data.DataLoader([1], num_workers=1, multiprocessing_context=3),
        lambda T, data: data.DataLoader([1], 0),
        lambda T, data: data.DataLoader([1], None, drop_last=True),
        lambda T, data: data.DataLoader([1], shuffle=True, sampler=[0]),
        lambda T, data: data.DataLoader([1], 2, batch_sampler=[[0]]),
        lambda T, data: data.DataLoader([], shuffle=True),
        lambda T, data: data.DataLoader(counting(T, 1), shuffle=True),
        lambda T, data: setattr(data.DataLoader([1]), "batch_size", 2),
        lambda T, data: data.default_collate([None]),
        lambda T, data: data.default_collate([np.array(["a"])]),
        lambda T, data: data.default_collate([np.ones(1), np.ones(2)]),
        lambda T, data: data.default_collate([[1], [1, 2]]),
        lambda T, data: data.random_split(range(5), [2, 2]),
        lambda T, data: data.ConcatDataset([[1]])[1],
        lambda T, data: data.DistributedSampler([1], 2, 2),
        lambda T, data: data.WeightedRandomSampler([[1.0]], 1),
    ],
)
def test_mistakes_raise_pytorchs_errors(mistake):
    with pytest.raises(Exception) as expected:
        mistake(torch, torch.utils.data)
    with pytest.raises(expected.type):
        mistake(distnn, distnn.utils.data)
