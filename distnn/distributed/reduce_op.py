"""The reductions."""

import enum

from distnn_kernels.cpu import combining


class ReduceOp(enum.Enum):
    SUM = combining.SUM
    AVG = combining.AVERAGE
    PRODUCT = combining.PRODUCT
    MIN = combining.MINIMUM
    MAX = combining.MAXIMUM
    BAND = combining.AND
    BOR = combining.OR
    BXOR = combining.XOR

    __hash__ = object.__hash__  # Enum's own is written in Python, and every reduction looks its op up
