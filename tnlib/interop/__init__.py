"""Weights from other libraries."""

from tnlib.interop.tensorkrowch import from_tensorkrowch
from tnlib.interop.tinybig import load_tinybig

__all__ = ["from_tensorkrowch", "load_tinybig"]
