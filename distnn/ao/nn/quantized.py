from distnn.nn.quantized import *  # noqa: F403
