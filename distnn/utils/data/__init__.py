"""Datasets, samplers and loaders."""

from distnn.utils.data.collate import default_collate
from distnn.utils.data.dataloader import DataLoader
from distnn.utils.data.dataset import Dataset, Subset, TensorDataset
from distnn.utils.data.distributed_loader import DistributedLoader
from distnn.utils.data.sampler import BatchSampler, RandomSampler, Sampler, SequentialSampler
