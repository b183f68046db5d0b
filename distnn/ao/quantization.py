from distnn.quantization import *  # noqa: F403
