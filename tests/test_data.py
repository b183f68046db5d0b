from collections import namedtuple

import numpy as np
import pytest

import distnn
from distnn.utils.data import DataLoader, TensorDataset
from oracle import on_both

Pair = namedtuple("Pair", "name value")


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
