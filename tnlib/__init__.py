"""Fast tensor-network models for PyTorch: train, prune and retrain."""

from importlib import import_module
from typing import TYPE_CHECKING

from tnlib import baselines, datasets, decompositions, embeddings, graph, interop, models, rpn
from tnlib.devices import best_device
from tnlib.errors import CheckpointError, ShapeError, TraceError, TrainingError
from tnlib.graph import *  # noqa: F403
from tnlib.pruning import prune, prune_and_retrain, tensorize
from tnlib.saving import load, save
from tnlib.training import RandomMissing, RandomWarp, evaluate, fit, fit_sweeps, predict

if TYPE_CHECKING:
    from tnlib import interpret, plots
    from tnlib.estimators import MPSClassifier, MPSDensity, MPSRegressor
    from tnlib.plots import draw

__version__ = "0.2.0"
__all__ = ["baselines", "datasets", "decompositions", "embeddings", "interop", "models", "rpn"]
__all__ += graph.__all__
__all__ += ["RandomMissing", "RandomWarp", "evaluate", "fit", "fit_sweeps", "predict"]
__all__ += ["best_device", "load", "save"]
__all__ += ["prune", "prune_and_retrain", "tensorize"]
__all__ += ["CheckpointError", "ShapeError", "TraceError", "TrainingError"]
# These are imported on first use.
__all__ += ["MPSClassifier", "MPSDensity", "MPSRegressor", "draw", "interpret", "plots"]


def __getattr__(name: str) -> object:
    """Import on first use what needs a library that is optional or slow to import."""
    if name in ("MPSClassifier", "MPSDensity", "MPSRegressor"):
        return getattr(import_module("tnlib.estimators"), name)
    if name in ("interpret", "plots"):
        return import_module(f"tnlib.{name}")
    if name == "draw":
        return import_module("tnlib.plots").draw
    raise AttributeError(f"module 'tnlib' has no attribute {name!r}")
