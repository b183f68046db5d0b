"""PyTorch's place for `ZeroRedundancyOptimizer`."""

from distnn.parallel.zero import ZeroRedundancyOptimizer

__all__ = ["ZeroRedundancyOptimizer"]
