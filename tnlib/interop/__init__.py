"""Reads the weights of TensorKrowch and tinyBIG, and tinyBIG's configuration files."""

from tnlib.interop.tensorkrowch import from_tensorkrowch
from tnlib.interop.tinybig_config import from_tinybig_config
from tnlib.interop.tinybig_weights import load_tinybig

__all__ = ["from_tensorkrowch", "from_tinybig_config", "load_tinybig"]
