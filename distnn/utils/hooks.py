"""The handle that registering a hook returns."""

from distnn.autograd.hooks import RemovableHandle

__all__ = ["RemovableHandle"]
