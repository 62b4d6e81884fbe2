"""Fast tensor-network models for PyTorch."""

from tnlib import embeddings, models
from tnlib.errors import ShapeError, TraceError
from tnlib.graph import *  # noqa: F403
