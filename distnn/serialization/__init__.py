"""Files of tensors: PyTorch's format, in both directions, and safetensors. Loading never runs code from a file."""

from distnn.serialization.admission import add_safe_globals, clear_safe_globals, get_safe_globals, safe_globals
from distnn.serialization.api import load, load_pickle, save
from distnn.serialization.errors import UnreadableFileError
