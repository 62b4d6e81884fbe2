"""Layer norm of features that are never formed.

For a linear map ``f``, ``f(layer_norm(κ)) = (f(κ) - mean * f(1)) / std``. Where ``κ`` is made of outer
products, factors that are all ones give features that are all ones, so ``f(1)`` is one more sample.
The sum over an outer product is the product of the factors' sums, and likewise for squares.
"""

from collections.abc import Sequence
from functools import reduce
from operator import add, mul
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tnlib.kernels import fusing

EPS = 1e-5
Blocks = tuple[tuple[int, ...], ...]
Settings = tuple[Blocks, float]


def _widest(device: torch.device) -> torch.dtype:
    """The variance is a difference, and high powers can overflow, so use doubles where they exist."""
    return torch.float32 if device.type == "mps" else torch.float64


def _statistics(settings: Settings, sums: Sequence[Any]) -> tuple[Any, Any]:
    """Return the mean and ``1 / std``, from each factor's sums and sums of squares, stacked."""
    blocks, size = settings
    mean, square = reduce(add, [reduce(mul, [sums[i] for i in block]) for block in blocks]) / size
    return mean, (abs(square - mean * mean) + EPS) ** -0.5


def _portable(settings: Settings, outputs: Tensor, *factors: Tensor) -> Tensor:
    wide = [factor[:-1].to(_widest(factor.device)) for factor in factors]
    mean, scale = _statistics(
        settings, [torch.stack([x, x * x]).sum(2, keepdim=True) for x in wide]
    )
    return (outputs[:-1] - mean.to(outputs.dtype) * outputs[-1]) * scale.to(outputs.dtype)


@np.errstate(all="ignore")
def _forward(
    settings: Settings, keep: bool, outputs: Tensor, *factors: Tensor
) -> tuple[Tensor, Tensor]:
    """NumPy takes a quarter of torch's time for each of these small steps."""
    y = outputs.numpy(force=True)
    state = np.empty((1 + len(factors), 2, len(y) - 1, 1))
    for sums, factor in zip(state[1:], factors, strict=True):
        x = factor.numpy(force=True)[:-1].astype(np.float64)
        np.einsum("bi->b", x, out=sums[0, :, 0])
        np.einsum("bi,bi->b", x, x, out=sums[1, :, 0])
    state[0] = _statistics(settings, state[1:])  # type: ignore[arg-type]
    mean, scale = state[0].astype(y.dtype)
    return torch.from_numpy(
        np.ascontiguousarray((y[:-1] - mean * y[-1]) * scale)
    ), torch.from_numpy(state)


@np.errstate(all="ignore")
def _backward(
    settings: Settings,
    tensors: Sequence[Tensor],
    saved: Sequence[Tensor],
    grad: Tensor,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    (blocks, size), state, y = settings, saved[0].numpy(), tensors[0].numpy(force=True)
    (mean, scale), sums, grad_y = state[0], state[1:], np.empty(y.shape, y.dtype)
    scaled = np.multiply(grad.numpy(force=True), scale.astype(y.dtype), out=grad_y[:-1])
    grad_y[-1] = np.einsum("b,bn->n", -mean[:, 0].astype(y.dtype), scaled)
    grads: list[Tensor | None] = [torch.from_numpy(grad_y), *[None] * len(sums)]
    if not any(needs[1:]):
        return grads

    along_ones = np.einsum("bn,n->b", scaled, y[-1])[:, None]
    along_outputs = np.einsum("bn,bn->b", scaled, y[:-1])[:, None]
    of_variance = (along_outputs - mean * along_ones) * scale * scale * -0.5
    of_totals = np.array([-along_ones - 2 * mean * of_variance, of_variance]) / size
    of_sums = np.zeros(sums.shape)
    for block in blocks:
        for position, i in enumerate(block):
            of_sums[i] += reduce(
                mul, [sums[j] for j in block[:position] + block[position + 1 :]], of_totals
            )
    for i, (linear, square) in enumerate(of_sums.astype(y.dtype), 1):
        x = tensors[i].numpy(force=True)
        grad_x = np.zeros(x.shape, x.dtype)
        np.add(x[:-1] * (2 * square), linear, out=grad_x[:-1])
        grads[i] = torch.from_numpy(grad_x)
    return grads


_KERNEL = fusing.Fusable(_portable, _forward, _backward)


def with_ones(factor: Tensor) -> Tensor:
    """Append the sample that is all ones."""
    return torch.cat([factor, factor.new_ones(1, factor.shape[1])])


def normalized(blocks: Blocks, size: int, outputs: Tensor, *factors: Tensor) -> Tensor:
    """Return what a linear map would give for normalized features.

    Args:
        blocks: For each block of the features, the factors of its outer product.
        size: The number of features.
        outputs: The map of the features of ``factors``, ``(batch + 1, n)``.
        factors: Each from ``with_ones``.
    """
    return fusing.call(_KERNEL, (blocks, float(size)), outputs, *factors)
