"""Around the model: data and checkpoints."""

from distnn.utils import checkpoint, data
