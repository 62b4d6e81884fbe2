"""Turning arrays and functions into the cores of a chain."""

from tnlib.decompositions.dense import mat_to_mpo, vec_to_mps
from tnlib.decompositions.sketching import tt_rss

__all__ = ["mat_to_mpo", "tt_rss", "vec_to_mps"]
