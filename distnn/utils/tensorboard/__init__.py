"""Event files for TensorBoard."""

from distnn.utils.tensorboard.writer import SummaryWriter

__all__ = ["SummaryWriter"]
