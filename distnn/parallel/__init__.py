"""Ways to spread the training of a serial model over ranks."""

from distnn.parallel.data_parallel import DistributedDataParallel
