"""Training and evaluating any module."""

from tnlib.training.augment import RandomWarp
from tnlib.training.evaluation import Evaluation, evaluate
from tnlib.training.hints import TrainingHints
from tnlib.training.history import History
from tnlib.training.loop import fit
from tnlib.training.sweeps import fit_sweeps

__all__ = ["Evaluation", "History", "RandomWarp", "TrainingHints", "evaluate", "fit", "fit_sweeps"]
