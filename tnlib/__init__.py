"""Fast tensor-network models for PyTorch."""

from tnlib import datasets, embeddings, models, rpn
from tnlib.checkpoint import load, save
from tnlib.devices import best_device
from tnlib.errors import CheckpointError, ShapeError, TraceError, TrainingError
from tnlib.graph import *  # noqa: F403
from tnlib.training import RandomWarp, evaluate, fit
from tnlib.pruning import prune, prune_and_retrain
