"""Checkpoints of a whole training run, which restore on any number of ranks. docs/checkpoints.md gives the format."""

from distnn.checkpointing.checkpointer import Checkpointer
from distnn.checkpointing.folder import FORMAT_VERSION
