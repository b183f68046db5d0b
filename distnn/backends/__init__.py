"""Settings of libraries that PyTorch calls and distnn does not. Scripts may set them; no result depends on them."""

from distnn.backends import cuda, cudnn, mps, quantized
