"""The layer norm of features that are never formed."""

from functools import reduce
from operator import add, mul

import torch
from torch import Tensor

from tnlib.compiler import ops
from tnlib.kernels import bridge, implements

EPS = 1e-5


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


@implements(ops.LayerNorm)
def layer_norm(op: ops.LayerNorm, outputs: Tensor, x: Tensor) -> Tensor:
    if not bridge.suits([outputs, x]):
        return portable(op, outputs, x)
    return bridge.run(bridge.imported(f"{__name__}.compiled").LayerNormCall(op), [outputs, x])[0]
