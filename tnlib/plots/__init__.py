"""Pictures of networks, training, pruning and explanations. They need the ``plots`` extra.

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
from tnlib.plots.explanations import (
    entropy_profile,
    importances,
    interactions,
    mutual_information,
    partial_dependence,
    shapley_values,
)

__all__ = [
    "accuracy_vs_size",
    "bond_sizes",
    "draw",
    "entropy_profile",
    "images",
    "importances",
    "interactions",
    "kept_inputs",
    "mutual_information",
    "partial_dependence",
    "shapley_values",
    "spectra",
    "training_curves",
]
