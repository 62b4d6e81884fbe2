"""Exact answers about a model: which inputs matter, how, and together with which others.

They are of a model's outputs: logits for a classifier, and for ``MPSRegressor`` the targets. Models
give tensors on the CPU, and estimators give results under their columns' names.
"""

from tnlib.interpret.effects import (
    baseline,
    importances,
    interactions,
    partial_dependence,
    shapley_values,
)
from tnlib.interpret.results import Dependence, ShapleyValues
from tnlib.interpret.states import entropy_profile, mutual_information

__all__ = [
    "Dependence",
    "ShapleyValues",
    "baseline",
    "entropy_profile",
    "importances",
    "interactions",
    "mutual_information",
    "partial_dependence",
    "shapley_values",
]
