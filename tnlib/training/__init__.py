"""Training and evaluating any module."""

from tnlib.training.augment import RandomWarp
from tnlib.training.dmrg import fit_sweeps
from tnlib.training.evaluation import Evaluation, History, evaluate
from tnlib.training.hints import TrainingHints
from tnlib.training.trainer import fit

__all__ = ["Evaluation", "History", "RandomWarp", "TrainingHints", "evaluate", "fit", "fit_sweeps"]
