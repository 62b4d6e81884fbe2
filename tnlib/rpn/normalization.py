"""Layer norm of features that are never formed."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import mul

import torch
from torch import Tensor

from tnlib.rpn.expansions.base import Structure
from tnlib.rpn.processing import LAYER_NORM_EPS


def _widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def of_normalized(
    product: Callable[[list[Tensor]], Tensor], factors: Sequence[Tensor], features: Structure
) -> Tensor:
    """Return ``product(layer_norm(κ))`` for a linear ``product`` that takes the factors of ``κ``.

    That is ``(product(κ) - mean * product(1)) / std``. Factors that are all ones give features that
    are all ones, so ``product(1)`` is one more sample. The sum over an outer product is the product
    of the factors' sums, and likewise for squares.
    """
    outputs = product(
        [torch.nn.functional.pad(factor, (0, 0, 0, 1), value=1.0) for factor in factors]
    )
    raw, of_ones = outputs.split_with_sizes([outputs.shape[0] - 1, 1])
    wide = _widest(outputs.device)  # The variance is a difference, and high powers can overflow.
    sums = [
        torch.stack([factor, factor * factor]).sum(2, keepdim=True, dtype=wide)
        for factor in factors
    ]
    first, *others = [reduce(mul, [sums[i] for i in block]) for block in features.blocks]
    mean, square = (sum(others, first) / float(features.size)).unbind()
    scale = (square.addcmul(mean, mean, value=-1).relu() + LAYER_NORM_EPS).rsqrt()
    return raw.addcmul(mean.to(raw.dtype), of_ones, value=-1) * scale.to(raw.dtype)
