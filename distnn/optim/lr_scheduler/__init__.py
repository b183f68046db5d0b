"""Learning-rate schedules. Their attributes have PyTorch's names, since they are the keys of `state_dict`."""

from distnn.optim.lr_scheduler.base import LRScheduler
from distnn.optim.lr_scheduler.combined import ChainedScheduler, SequentialLR
from distnn.optim.lr_scheduler.cycles import CosineAnnealingWarmRestarts, CyclicLR, OneCycleLR
from distnn.optim.lr_scheduler.decays import (
    ConstantLR,
    CosineAnnealingLR,
    ExponentialLR,
    LambdaLR,
    LinearLR,
    MultiplicativeLR,
    MultiStepLR,
    PolynomialLR,
    StepLR,
)
from distnn.optim.lr_scheduler.plateau import ReduceLROnPlateau

_LRScheduler = LRScheduler  # the name that older subclasses use
