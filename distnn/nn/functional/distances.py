"""Distances between pairs of vectors."""

from distnn.ops.pair_distances import cosine_similarity, pairwise_distance, pdist

__all__ = ["cosine_similarity", "pairwise_distance", "pdist"]
