"""The CPU back end of the layer norm."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tnlib.kernels.layer_norm import EPS, Features, compiled, n_features


@lru_cache(maxsize=256)
def _tables(features: Features) -> tuple[Any, ...]:
    """Return how often each block holds each factor, the factors' columns, and the two numbers."""
    sizes, blocks = features
    powers = np.array([np.bincount(block, minlength=len(sizes)) for block in blocks])
    return powers, np.cumsum([0, *sizes]), float(n_features(features)), EPS


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.contiguous().numpy(force=True)


def forward(features: Features, keep: bool, outputs: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the normalized outputs, and each sample's statistics."""
    raw = _array(outputs)
    result = np.empty((len(raw) - 1, raw.shape[1]), raw.dtype)
    stats = np.empty((len(result), 4, len(features[0])))
    compiled.forward(_tables(features), raw, _array(x), result, stats)
    return torch.from_numpy(result), torch.from_numpy(stats)


def backward(
    features: Features,
    tensors: Sequence[Tensor],
    saved: Sequence[Tensor],
    grad: Tensor,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """Return the gradients of the outputs and of the factors."""
    raw, x = map(_array, tensors)
    grads = np.zeros(raw.shape, raw.dtype), np.empty((len(x) * needs[1], x.shape[1]), x.dtype)
    compiled.backward(_tables(features), raw, x, saved[0].numpy(), _array(grad), *grads)
    return [torch.from_numpy(g) if need else None for g, need in zip(grads, needs, strict=True)]
