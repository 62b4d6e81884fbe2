"""Ready-made tensor networks."""

from tnlib.models.born import BornMachine
from tnlib.models.convolutional import (
    ConvMPS,
    ConvMPSLayer,
    Convolutional,
    ConvPEPS,
    ConvTree,
    ConvUMPS,
    ConvUMPSLayer,
    ConvUPEPS,
    ConvUTree,
)
from tnlib.models.ensemble import Ensemble
from tnlib.models.low_rank import LowRankConv2d, LowRankLinear
from tnlib.models.markov import HiddenMarkov
from tnlib.models.mpo import MPO, UMPO, MPSData
from tnlib.models.mpo_linear import MPOLinear
from tnlib.models.mps import MPS, UMPS
from tnlib.models.mps_layer import MPSLayer, UMPSLayer
from tnlib.models.peps import PEPS, UPEPS
from tnlib.models.tree import Tree, UTree

__all__ = [
    "MPO",
    "MPS",
    "PEPS",
    "UMPO",
    "UMPS",
    "UPEPS",
    "BornMachine",
    "ConvMPS",
    "ConvMPSLayer",
    "ConvPEPS",
    "ConvTree",
    "ConvUMPS",
    "ConvUMPSLayer",
    "ConvUPEPS",
    "ConvUTree",
    "Convolutional",
    "Ensemble",
    "HiddenMarkov",
    "LowRankConv2d",
    "LowRankLinear",
    "MPOLinear",
    "MPSData",
    "MPSLayer",
    "Tree",
    "UMPSLayer",
    "UTree",
]
