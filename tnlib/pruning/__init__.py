"""Making trained models smaller."""

from tnlib.pruning.bonds import Prunable
from tnlib.pruning.iterative import RetrainResult, Round, prune_and_retrain
from tnlib.pruning.one_shot import PruneResult, prune
from tnlib.pruning.tensorizing import tensorize

__all__ = [
    "Prunable",
    "PruneResult",
    "RetrainResult",
    "Round",
    "prune",
    "prune_and_retrain",
    "tensorize",
]
