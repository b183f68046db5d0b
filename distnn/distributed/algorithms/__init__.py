"""PyTorch's place for the options of data parallelism."""

from distnn.distributed.algorithms.join import Join

__all__ = ["Join"]
