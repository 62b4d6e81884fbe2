"""The CPU back end of ``measure``."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tnlib.kernels import jit
from tnlib.kernels.magnitudes import compiled
from tnlib.kernels.magnitudes.rule import Magnitudes

_LIKE = {torch.float32: np.empty(0, np.float32), torch.float64: np.empty(0, np.float64)}


def _in_memory_order(tensor: Tensor) -> Tensor:
    """Most results are permuted views, which need no copy since the order does not matter."""
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.detach().permute(order).contiguous()


def measure(tensors: Sequence[Tensor]) -> Magnitudes:
    dense = [tensor if tensor.is_contiguous() else _in_memory_order(tensor) for tensor in tensors]
    return Magnitudes(*compiled.measure(jit.places(dense), _LIKE[tensors[0].dtype]))
