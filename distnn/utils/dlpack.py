"""DLPack under the names that PyTorch gives it here."""

from distnn.ops.namespace import from_dlpack, to_dlpack

__all__ = ["from_dlpack", "to_dlpack"]
