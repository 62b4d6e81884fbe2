"""Maps from each input to a small vector, as functions and as modules.

The functions take any shape, and put the new axis at ``axis``. The modules put it last, and are what
a model's ``embedding=`` takes: one for all inputs, or a list with one for each.
"""

from tnlib.embeddings.combined import Channels, PerInput
from tnlib.embeddings.fitted import Categories, FittedEmbedding, QuantileSpline
from tnlib.embeddings.fixed import AddOnes, Basis, Embedding, Fourier, Legendre, Poly, Unit
from tnlib.embeddings.functions import add_ones, basis, discretize, fourier, legendre, poly, unit

__all__ = [
    "AddOnes",
    "Basis",
    "Categories",
    "Channels",
    "Embedding",
    "FittedEmbedding",
    "Fourier",
    "Legendre",
    "PerInput",
    "Poly",
    "QuantileSpline",
    "Unit",
    "add_ones",
    "basis",
    "discretize",
    "fourier",
    "legendre",
    "poly",
    "unit",
]
