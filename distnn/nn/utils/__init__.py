"""Gradient clipping, reparametrised weights and packed sequences."""

from distnn.nn.utils.convert_parameters import parameters_to_vector, vector_to_parameters
