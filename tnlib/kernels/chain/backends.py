"""Chooses the back end of the chain kernel.

Beside the portable path, a back end is a module with two functions, for contiguous tensors of one
dtype and device:

- ``forward(reports, layout, x, weights, keep)`` returns ``ends`` of shape ``(batch, n_ends)``, an
  exponent for each row of each arm, ``(batch, n_rows)``, and flat states, which are empty unless
  ``keep``. It appends what it finds about their range to ``reports``.
- ``backward(layout, x, weights, states, grad_ends, needs_x, needs_weights)`` returns the
  gradients of ``x`` and of each weight.
"""

import os
from types import ModuleType

import torch
from torch import Tensor

from tnlib.kernels.chain import portable
from tnlib.kernels.fusing import imported
from tnlib.planning.layout import ChainLayout

_WIDEST_FOR_TRITON = 128  # Wider cores do not fit a program's shared memory.


def backend_for(layout: ChainLayout, x: Tensor) -> ModuleType:
    """Return the fastest back end for the device and dtype of ``x``."""
    if x.is_cpu and x.dtype in (torch.float32, torch.float64):
        return imported("tnlib.kernels.chain.cpu")
    # Triton is opt-in until it has passed the tests on a real GPU.
    is_wanted = x.is_cuda and x.dtype == torch.float32 and os.environ.get("TNLIB_TRITON") == "1"
    if is_wanted and layout.n_rows == len(layout.arms) and layout.widest <= _WIDEST_FOR_TRITON:
        from tnlib.kernels.chain import gpu

        return gpu
    return portable
