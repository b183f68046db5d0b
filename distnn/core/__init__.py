"""Tensors, dtypes, devices and random generators. Ops and autograd add to `Tensor` from above."""
