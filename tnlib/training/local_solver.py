"""Minimizes a loss over one block of a chain, while all other cores stay fixed."""

from collections.abc import Callable

import torch
from torch import Tensor

_CHUNK = 4096  # Samples at a time, so that their products stay in cache.
_RIDGE = 1e-4


def whitening(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return ``W`` such that ``features @ W`` is about uncorrelated with variance 1, and its inverse."""
    values, vectors = torch.linalg.eigh((features.T @ features).double() / len(features))
    roots = (values.clamp(min=0) + _RIDGE * values[-1] + 1e-60).sqrt()
    return (vectors / roots).to(features.dtype), (vectors * roots).T.to(features.dtype)


def _outputs(left: Tensor, block: Tensor, right: Tensor) -> Tensor:
    """``(n, l)``, ``(l, c, r)`` and ``(n, r)`` give ``(n, c)``."""
    matrix, parts = block.flatten(1), zip(left.split(_CHUNK), right.split(_CHUNK), strict=True)
    return torch.cat(
        [(a @ matrix).unflatten(1, block.shape[1:]).mul_(b.unsqueeze(1)).sum(2) for a, b in parts]
    )


def _pull_back(left: Tensor, grad: Tensor, right: Tensor) -> Tensor:
    total = left.new_zeros(left.shape[1], grad.shape[1] * right.shape[1])
    for a, g, b in zip(left.split(_CHUNK), grad.split(_CHUNK), right.split(_CHUNK), strict=True):
        total.addmm_(a.T, (g.unsqueeze(2) * b.unsqueeze(1)).flatten(1))
    return total.unflatten(1, (grad.shape[1], -1))


def _step_length(loss: Callable[[Tensor], Tensor], outputs: Tensor, change: Tensor) -> float:
    """Return Newton's step along ``change``, halved until the loss falls."""
    length = outputs.new_zeros((), requires_grad=True)
    with torch.enable_grad():
        start = loss(outputs + length * change)
        (slope,) = torch.autograd.grad(start, length, create_graph=True)
        curvature = float(torch.autograd.grad(slope, length)[0]) if slope.requires_grad else 0.0
    step = -float(slope) / curvature if curvature > 0 else 1.0
    return next(
        (step / 2**i for i in range(12) if loss(outputs + step / 2**i * change) < start), 0.0
    )


def minimize(
    left: Tensor, block: Tensor, right: Tensor, loss: Callable[[Tensor], Tensor], n_steps: int
) -> Tensor:
    """Take conjugate-gradient steps. The outputs are linear in the block, so line searches are cheap."""
    outputs, last = _outputs(left, block, right), None
    for _ in range(n_steps):
        with torch.enable_grad():
            leaf = outputs.detach().requires_grad_()
            grad = _pull_back(left, torch.autograd.grad(loss(leaf), leaf)[0], right)
        direction = -grad
        if last is not None:
            carried = ((grad - last[0]) * grad).sum() / last[0].square().sum()
            direction += carried.clamp(min=0) * last[1]
        change = _outputs(left, direction, right)
        step = _step_length(loss, outputs, change)
        if not step:
            break
        block, outputs, last = block + step * direction, outputs + step * change, (grad, direction)
    return block
