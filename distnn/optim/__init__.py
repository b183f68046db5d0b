"""Optimizers, learning-rate schedules and weight averaging."""

from distnn.optim import lr_scheduler, swa_utils
from distnn.optim.adam import Adam, Adamax, AdamW, NAdam, RAdam
from distnn.optim.adaptive import Adadelta, Adagrad, RMSprop, Rprop
from distnn.optim.lbfgs import LBFGS
from distnn.optim.matrix_wise import Adafactor, Muon
from distnn.optim.optimizer import Optimizer
from distnn.optim.sgd import ASGD, SGD
from distnn.optim.sparse_adam import SparseAdam
