"""The layer norm of features that are never formed."""

from functools import lru_cache, partial, reduce
from operator import add, mul

import numpy as np
import torch
from torch import Tensor

from tnlib.compiler import ops
from tnlib.kernels import bridge, implements, trial

EPS = 1e-5
_MODULES = {"numba": "compiled", "triton": "gpu"}


def _widest(device: torch.device) -> torch.dtype:
    """The variance is a difference, and high powers can overflow, so use doubles where they exist."""
    return torch.float32 if device.type == "mps" else torch.float64


def portable(op: ops.LayerNorm, outputs: Tensor, x: Tensor) -> Tensor:
    raw, of_ones = outputs.split_with_sizes([outputs.shape[0] - 1, 1])
    wide = x.to(_widest(outputs.device))
    factors = torch.stack([wide, wide * wide]).split_with_sizes(list(op.sizes), 2)
    sums = [factor.sum(2, keepdim=True) for factor in factors]
    totals = reduce(add, [reduce(mul, [sums[i] for i in block]) for block in op.blocks])
    mean, square = (totals / float(op.n_features)).unbind()
    scale = (square.addcmul(mean, mean, value=-1).relu() + EPS).rsqrt()
    return raw.addcmul(mean.to(raw.dtype), of_ones, value=-1) * scale.to(raw.dtype)


@lru_cache(maxsize=256)
def tables(op: ops.LayerNorm) -> tuple[np.ndarray, np.ndarray, float]:
    """Return how often each block holds each factor, the factors' columns, and the number of features."""
    powers = np.array([np.bincount(block, minlength=len(op.sizes)) for block in op.blocks])
    return powers, np.cumsum([0, *op.sizes]), float(op.n_features)


def _call(backend: str, op: ops.LayerNorm) -> bridge.Compiled:
    return bridge.imported(f"{__name__}.{_MODULES[backend]}").LayerNormCall(op)


def _trial(n_factors: int) -> trial.Trial:
    op = ops.LayerNorm((5,) * n_factors, (*zip(range(n_factors)), (0, 0)))
    return trial.Trial(partial(_call, "triton", op), [((9, 7), 0, 1), ((8, 5 * n_factors), 0, 1)])


def backend_for(op: ops.LayerNorm, tensors: bridge.Tensors) -> str:
    """Return the fastest back end that can take these operands."""
    if bridge.suits(tensors):
        return "numba"
    count = len(op.sizes)
    takes = trial.suits_triton(tensors)
    takes = takes and trial.is_proven("layer norms", count, tensors[0], partial(_trial, count))
    return "triton" if takes else "torch"


@implements(ops.LayerNorm)
def layer_norm(op: ops.LayerNorm, outputs: Tensor, x: Tensor) -> Tensor:
    if (backend := backend_for(op, [outputs, x])) == "torch":
        return portable(op, outputs, x)
    return bridge.run(_call(backend, op), [outputs, x])[0]
