"""`distnn.summary`: a model's layers, shapes, parameters, multiply-adds and memory, in torchinfo's table."""

from distnn.utils.model_summary.api import summary
from distnn.utils.model_summary.table import ModelStatistics

__all__ = ["ModelStatistics", "summary"]
