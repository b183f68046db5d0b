"""Reverse-mode automatic differentiation."""

from distnn.autograd import attributes, functional
from distnn.autograd.anomaly import detect_anomaly, is_anomaly_enabled, set_detect_anomaly
from distnn.autograd.api import Variable, backward, grad
from distnn.autograd.finite_differences import GradcheckError, gradcheck, gradgradcheck
from distnn.autograd.function import Function
from distnn.autograd.modes import enable_grad, inference_mode, is_grad_enabled, no_grad, set_grad_enabled
