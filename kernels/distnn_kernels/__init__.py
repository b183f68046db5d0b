"""Kernels: arrays in, arrays out. Each sub-package serves one kind of device."""
