"""The base of `Tensor`. Its stub, written by tools/write_stubs.py, tells editors of the methods that ops bind."""


class TensorMethods:
    __slots__ = ()
