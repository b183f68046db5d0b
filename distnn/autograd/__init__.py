"""Reverse-mode automatic differentiation."""

from distnn.autograd import attributes
from distnn.autograd.api import backward, grad
from distnn.autograd.function import Function
from distnn.autograd.modes import enable_grad, inference_mode, is_grad_enabled, no_grad, set_grad_enabled
