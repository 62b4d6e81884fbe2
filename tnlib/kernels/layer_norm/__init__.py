"""Layer norm of features that are never formed.

For a linear map ``f``, ``f(layer_norm(κ)) = (f(κ) - mean * f(1)) / std``. Where ``κ`` is made of outer
products, factors that are all ones give features that are all ones, so ``f(1)`` is one more sample.
The sum over an outer product is the product of the factors' sums, and likewise for squares.
"""

import math
from collections.abc import Sequence
from functools import reduce
from operator import add, mul

import torch
from torch import Tensor

from tnlib.kernels import fusing

EPS = 1e-5
Features = tuple[tuple[int, ...], tuple[tuple[int, ...], ...]]


def _widest(device: torch.device) -> torch.dtype:
    """The variance is a difference, and high powers can overflow, so use doubles where they exist."""
    return torch.float32 if device.type == "mps" else torch.float64


def n_features(features: Features) -> int:
    sizes, blocks = features
    return sum([math.prod([sizes[i] for i in block]) for block in blocks])


def with_ones(factor: Tensor) -> Tensor:
    """Append the sample that is all ones."""
    return torch.cat([factor, factor.new_ones(1, factor.shape[1])])


def _portable(features: Features, outputs: Tensor, x: Tensor) -> Tensor:
    sizes, blocks = features
    raw, of_ones = outputs.split_with_sizes([outputs.shape[0] - 1, 1])
    wide, size = _widest(outputs.device), n_features(features)
    factors = torch.stack([x, x * x]).split_with_sizes(list(sizes), 2)
    sums = [factor.sum(2, keepdim=True, dtype=wide) for factor in factors]
    totals = reduce(add, [reduce(mul, [sums[i] for i in block]) for block in blocks])
    mean, square = (totals / float(size)).unbind()
    scale = (square.addcmul(mean, mean, value=-1).relu() + EPS).rsqrt()
    return raw.addcmul(mean.to(raw.dtype), of_ones, value=-1) * scale.to(raw.dtype)


_KERNEL = fusing.Fusable(
    _portable,
    lambda *arguments: fusing.imported(f"{__name__}.cpu").forward(*arguments),
    lambda *arguments: fusing.imported(f"{__name__}.cpu").backward(*arguments),
)


def normalized(features: Features, outputs: Tensor, factors: Sequence[Tensor]) -> Tensor:
    """Return what a linear map would give for normalized features.

    Args:
        features: The size of each factor, and for each block the factors of its outer product.
        outputs: The map of the features of ``with_ones`` of the factors, ``(batch + 1, n)``.
        factors: Each ``(batch, size)``.
    """
    x = factors[0] if len(factors) == 1 else torch.cat(list(factors), 1)
    return fusing.call(_KERNEL, features, outputs, x)
