"""Layers as modules, a family a file."""

from distnn.nn.modules.activation import *
from distnn.nn.modules.attention import *
from distnn.nn.modules.batchnorm import *
from distnn.nn.modules.container import *
from distnn.nn.modules.conv import *
from distnn.nn.modules.distance import *
from distnn.nn.modules.dropout import *
from distnn.nn.modules.embedding import *
from distnn.nn.modules.flatten import *
from distnn.nn.modules.instancenorm import *
from distnn.nn.modules.linear import *
from distnn.nn.modules.loss import *
from distnn.nn.modules.module import *
from distnn.nn.modules.normalization import *
from distnn.nn.modules.padding import *
from distnn.nn.modules.patches import *
from distnn.nn.modules.pooling import *
from distnn.nn.modules.rnn import *
from distnn.nn.modules.transformer import *
from distnn.nn.modules.transformer_layers import *
from distnn.nn.modules.upsampling import *
