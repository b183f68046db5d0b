"""Exponentials, logarithms and their kin."""

import math

from distnn.ops.elementwise import NUMERIC, unary_op
from distnn_kernels.formula import where

exp = unary_op("exp", lambda x: x.exp(), lambda grad, result: grad * result)
unary_op("expm1", lambda x: x.expm1(), lambda grad, result: grad * (result + 1))
log = unary_op("log", lambda x: x.log(), lambda grad, x: grad / x)
unary_op("log1p", lambda x: x.log1p(), lambda grad, x: grad / (x + 1))
unary_op("sin", lambda x: x.sin(), lambda grad, x: grad * x.cos())
unary_op("cos", lambda x: x.cos(), lambda grad, x: -grad * x.sin())
unary_op("erf", lambda x: x.erf(), lambda grad, x: grad * (2 / math.sqrt(math.pi)) * (-x * x).exp())
tanh = unary_op("tanh", lambda x: x.tanh(), lambda grad, result: grad * (1 - result * result))
sigmoid = unary_op("sigmoid", lambda x: 1 / (1 + (-x).exp()), lambda grad, result: grad * result * (1 - result))
relu = unary_op("relu", lambda x: where(x < 0, 0, x), lambda grad, result: where(result <= 0, 0, grad), domain=NUMERIC)
