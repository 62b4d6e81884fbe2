"""Layer norm of features that are never formed.

For a linear map ``f``, ``f(layer_norm(κ)) = (f(κ) - mean * f(1)) / std``. Where ``κ`` is made of outer
products, factors that are all ones give features that are all ones, so ``f(1)`` is one more sample.
The sum over an outer product is the product of the factors' sums, and likewise for squares.
"""

from functools import reduce
from operator import add, mul

import torch
from torch import Tensor

EPS = 1e-5
Blocks = tuple[tuple[int, ...], ...]


def _widest(device: torch.device) -> torch.dtype:
    """The variance is a difference, and high powers can overflow, so use doubles where they exist."""
    return torch.float32 if device.type == "mps" else torch.float64


def with_ones(factor: Tensor) -> Tensor:
    """Append the sample that is all ones."""
    return torch.cat([factor, factor.new_ones(1, factor.shape[1])])


def normalized(blocks: Blocks, size: int, outputs: Tensor, *factors: Tensor) -> Tensor:
    """Return what a linear map would give for normalized features.

    Args:
        blocks: For each block of the features, the factors of its outer product.
        size: The number of features.
        outputs: The map of the features of ``with_ones`` of the factors, ``(batch + 1, n)``.
        factors: Each ``(batch, size)``.
    """
    raw, of_ones = outputs.split_with_sizes([outputs.shape[0] - 1, 1])
    wide = _widest(outputs.device)
    sums = [torch.stack([x, x * x]).sum(2, keepdim=True, dtype=wide) for x in factors]
    totals = reduce(add, [reduce(mul, [sums[i] for i in block]) for block in blocks])
    mean, square = (totals / float(size)).unbind()
    scale = (square.addcmul(mean, mean, value=-1).relu() + EPS).rsqrt()
    return raw.addcmul(mean.to(raw.dtype), of_ones, value=-1) * scale.to(raw.dtype)
