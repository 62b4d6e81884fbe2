"""Connects the chain kernel's back ends to autograd."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tnlib.kernels.chain import portable
from tnlib.kernels.chain.backends import backend_for
from tnlib.kernels.fusing import needs_portable_backward
from tnlib.kernels.magnitudes import Report
from tnlib.planning.layout import ChainLayout, Spare


def spare_of(tensors: Sequence[Tensor], spare: Spare) -> Tensor:
    """Return the view of ``tensors`` that ``spare`` stands for."""
    flat = tensors[spare.weight].view(-1)
    return flat[spare.offset : spare.offset + math.prod(spare.shape)].view(spare.shape)


class FusedSweep(torch.autograd.Function):
    """One autograd node for a whole chain. Returns the ends, the exponents and the spares."""

    @staticmethod
    def forward(
        ctx: Any, reports: list[Report], layout: ChainLayout, x: Tensor, *weights: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.layout, ctx.backend = layout, backend_for(layout, x)
        ends, exponents, states = ctx.backend.forward(reports, layout, x, weights, True)
        ctx.save_for_backward(states, exponents, x, *weights)
        ctx.mark_non_differentiable(exponents)
        return ends, exponents, *[spare_of(weights, spare).clone() for spare in layout.spares]

    @staticmethod
    def backward(ctx: Any, grad_ends: Tensor, _: Tensor, *grad_spares: Tensor) -> Any:
        states, exponents, x, *weights = ctx.saved_tensors
        layout, needs = ctx.layout, ctx.needs_input_grad[2:]
        if needs_portable_backward(grad_ends):
            grads = _differentiable(layout, exponents, (x, *weights), (grad_ends, *grad_spares))
        else:
            wanted = (needs[0], any(needs[1:]))
            grads = ctx.backend.backward(layout, x, weights, states, grad_ends, *wanted)
            for spare, grad in zip(layout.spares if wanted[1] else (), grad_spares, strict=False):
                spare_of(grads[1:], spare).add_(grad)
        return (
            None,
            None,
            *[grad if need else None for grad, need in zip(grads, needs, strict=True)],
        )


def _differentiable(
    layout: ChainLayout, exponents: Tensor, inputs: tuple[Tensor, ...], grads: tuple[Tensor, ...]
) -> Sequence[Tensor]:
    """Return the gradients through the portable path, for double backward and batched grads."""

    def outputs(x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ends, own = portable.products([], layout, x, weights)
        widths = [arm.width for arm in layout.arms for _ in range(arm.rows)]
        shifts = (own - exponents).clamp(max=120).exp2().split(1, dim=1)
        rows = [row * shift for row, shift in zip(ends.split(widths, 1), shifts, strict=True)]
        return torch.cat(rows, 1), *[spare_of(weights, spare) for spare in layout.spares]

    return torch.func.vjp(outputs, *inputs)[1](grads)
