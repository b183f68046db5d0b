"""Optimizers."""

from distnn.optim.adam import Adam, AdamW
from distnn.optim.optimizer import Optimizer
from distnn.optim.sgd import SGD
