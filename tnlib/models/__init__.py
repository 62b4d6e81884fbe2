"""Ready-made tensor networks."""

from tnlib.models.mps import MPS
from tnlib.models.mps_layer import MPSLayer

__all__ = ["MPS", "MPSLayer"]
