"""Pictures of networks, training and pruning. They need the ``plots`` extra.

Each function draws on ``ax``, or on a new figure, and returns the axes.
"""

from tnlib.plots.charts import (
    accuracy_vs_size,
    bond_sizes,
    images,
    kept_inputs,
    spectra,
    training_curves,
)
from tnlib.plots.diagram import draw

__all__ = [
    "accuracy_vs_size",
    "bond_sizes",
    "draw",
    "images",
    "kept_inputs",
    "spectra",
    "training_curves",
]
