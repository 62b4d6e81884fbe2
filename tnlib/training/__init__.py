"""Training and evaluating any module."""

from tnlib.training.augment import RandomMissing, RandomWarp
from tnlib.training.dmrg import fit_sweeps
from tnlib.training.evaluation import Evaluation, evaluate, predict
from tnlib.training.hints import TrainingHints
from tnlib.training.history import History
from tnlib.training.trainer import fit

__all__ = [
    "Evaluation",
    "History",
    "RandomMissing",
    "RandomWarp",
    "TrainingHints",
    "evaluate",
    "fit",
    "fit_sweeps",
    "predict",
]
