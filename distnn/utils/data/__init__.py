"""Datasets, samplers and loaders."""

from distnn.utils.data.collate import default_collate, default_convert
from distnn.utils.data.dataloader import DataLoader
from distnn.utils.data.dataset import (
    ChainDataset,
    ConcatDataset,
    Dataset,
    IterableDataset,
    StackDataset,
    Subset,
    TensorDataset,
    random_split,
)
from distnn.utils.data.distributed import DistributedSampler
from distnn.utils.data.distributed_loader import DistributedLoader
from distnn.utils.data.sampler import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from distnn.utils.data.worker import get_worker_info
