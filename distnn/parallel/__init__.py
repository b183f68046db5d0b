"""Ways to spread the training of a serial model over ranks."""

from distnn.parallel.data_parallel import *
from distnn.parallel.fully_sharded import *
from distnn.parallel.pipeline import *
from distnn.parallel.shares import *
from distnn.parallel.state import *
from distnn.parallel.sync_batch_norm import *
from distnn.parallel.tensor_parallel import *
from distnn.parallel.vocabulary_loss import *
from distnn.parallel.wrapper import *
from distnn.parallel.zero import *
