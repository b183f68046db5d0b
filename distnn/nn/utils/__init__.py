"""Gradient clipping, reparametrised weights and packed sequences."""

from distnn.nn.utils import parametrizations, parametrize, rnn
from distnn.nn.utils.clip_grad import (
    clip_grad_norm,
    clip_grad_norm_,
    clip_grad_value_,
    clip_grads_with_norm_,
    get_total_norm,
)
from distnn.nn.utils.convert_parameters import parameters_to_vector, vector_to_parameters
from distnn.nn.utils.fusion import fuse_conv_bn_eval, fuse_conv_bn_weights, fuse_linear_bn_eval
from distnn.nn.utils.spectral_norm import remove_spectral_norm, spectral_norm
from distnn.nn.utils.weight_norm import remove_weight_norm, weight_norm
