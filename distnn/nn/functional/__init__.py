"""Layers as functions."""

from distnn.nn.functional.activations import *
from distnn.nn.functional.attention import *
from distnn.nn.functional.bilinear_form import *
from distnn.nn.functional.classification_losses import *
from distnn.nn.functional.convolutions import *
from distnn.nn.functional.ctc import *
from distnn.nn.functional.distances import *
from distnn.nn.functional.dropouts import *
from distnn.nn.functional.embedding_bags import *
from distnn.nn.functional.embeddings import *
from distnn.nn.functional.fractional_pools import *
from distnn.nn.functional.grids import *
from distnn.nn.functional.interpolation import *
from distnn.nn.functional.margin_losses import *
from distnn.nn.functional.multi_head import *
from distnn.nn.functional.normalizations import *
from distnn.nn.functional.paddings import *
from distnn.nn.functional.patches import *
from distnn.nn.functional.pools import *
from distnn.nn.functional.probability_losses import *
from distnn.nn.functional.recurrence import *
from distnn.nn.functional.regression_losses import *
from distnn.ops.matmul import linear
