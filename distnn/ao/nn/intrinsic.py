from distnn.nn.intrinsic import *  # noqa: F403
