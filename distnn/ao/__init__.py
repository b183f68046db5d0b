"""Quantization under PyTorch's newer names."""

from distnn.ao import nn, quantization
